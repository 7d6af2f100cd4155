"""The shapes, the device's measured limits, and timing."""

import time
from importlib.util import find_spec
from typing import NamedTuple

import cases
import published
import tiny

STREAMS, PROMPT, REPLY, PREFILL = (1, 32, 256), 16, 256, 2048
TINY_REPLY = 8


def config_of(shape, is_tiny):
    if not is_tiny:
        return {"llama": published.LLAMA_8B, "qwen": published.OTHERS["Qwen3-30B-A3B"]}[shape]
    config = {"llama": tiny.LLAMA, "qwen": cases.FAMILIES["qwen3_moe"]}[shape]
    return config | {"max_position_embeddings": 2 * PREFILL}


def open_device(is_tiny):
    import jax

    from jaxinfer.platform import devices

    devices.configure_jax(0.9)
    devices.refuse_idle_accelerator()
    if jax.default_backend() == "cpu" and not is_tiny:
        raise SystemExit("JAX finds no GPU or TPU. To try this on the CPU: ARGS=--tiny")
    return jax.devices()[0]


def torch_device(is_tiny):
    """Where transformers runs, or None if it cannot."""
    if not all(map(find_spec, ("torch", "transformers"))):
        print("Skipped: torch or transformers is not installed.")
        return None
    import torch

    if not (torch.cuda.is_available() or is_tiny):
        print("Skipped: torch finds no GPU.")
        return None
    return "cuda" if torch.cuda.is_available() else "cpu"


class Limits(NamedTuple):
    """What one device reaches on a plain read and on a large bfloat16 product."""

    bandwidth: float
    flops: float
    devices: int
    has_fp8: bool


def measure_limits(is_tiny):
    import jax
    import jax.numpy as jnp

    from jaxinfer.config.resolved import KernelConfig
    from jaxinfer.kernels.selection import select_backends

    def seconds(function, *arrays):
        compiled = jax.jit(function)
        return (
            best_seconds(lambda: jax.block_until_ready([compiled(*arrays) for _ in range(10)])) / 10
        )

    device, side = open_device(is_tiny), 256 if is_tiny else 8192
    data = jnp.ones((8 * side, side), jnp.float32)
    matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
    backends = select_backends(KernelConfig("auto", "bfloat16", 128), device)
    limits = Limits(
        bandwidth=data.nbytes / seconds(jnp.sum, data),
        flops=2 * side**3 / seconds(jnp.matmul, matrix, matrix),
        devices=jax.device_count(),
        has_fp8="fp8" in backends.matmul.w8a8_formats,
    )
    print(
        f"{limits.devices} x {device.device_kind}, jax {jax.__version__}: "
        f"{limits.bandwidth / 1e9:.0f} GB/s and {limits.flops / 1e12:.3g} TFLOP/s each",
        flush=True,
    )
    return limits


def best_seconds(work, repeats=5):
    def once():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    work()
    return min(once() for _ in range(repeats))
