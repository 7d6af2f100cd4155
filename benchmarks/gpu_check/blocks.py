"""Block-quantized matrices alone: against NumPy, and then against the clock."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from block_formats import FORMATS
from gpu_check.common import measure_limits, open_device
from gpu_check.kernels import backends_on, normal, seconds
from jaxinfer.kernels import self_check
from jaxinfer.kernels.blocks_check import blocks_to_check
from jaxinfer.kernels.interfaces import Routing
from jaxinfer.kernels.weight import Weight

TIMED = "Q4_K", "Q6_K", "Q8_0", "AWQ", "NVFP4"
ACTIVE = 8


def check(is_tiny, *names):
    device = open_device(is_tiny)
    backends = backends_on(device)
    for name in names[:1] if is_tiny else names:
        like = Weight(None, None, "blocks", 0, 0, blocks=FORMATS[name])
        self_check.check_dense(backends.matmul, like, device)
        self_check.check_experts(backends.experts, like, device)
        print(f"{name} agrees with NumPy in a dense layer, an embedding and experts")


def random_weight(backend, fmt, *shape):
    """Every expert has its own copy of one matrix."""
    *experts, outputs, inputs = shape
    data = jax.jit(partial(backend.pack_blocks, fmt=fmt))(blocks_to_check(fmt, outputs, inputs))
    data = jax.tree.map(lambda part: jnp.broadcast_to(part, (*experts, *part.shape)), data)
    return Weight(data, None, "blocks", inputs, outputs, blocks=fmt)


def time_products(is_tiny):
    """The gate and up projections of Llama-3.1-8B, and of Qwen3-30B-A3B with even routing."""
    limits, backends = measure_limits(is_tiny), backends_on(jax.devices()[0])
    dense_shape = (256, 256) if is_tiny else (28672, 4096)
    experts, *expert_shape = (16, 256, 256) if is_tiny else (128, 1536, 2048)

    def dense(x, weight):
        return backends.matmul.matmul(x, weight, jnp.int32(len(x)))

    def grouped(x, weight, picked, sizes):
        return backends.experts.grouped_matmul(x, weight, Routing(picked, sizes, len(x) / experts))

    def report(name, multiply, rows, share_read, weight, *routing):
        def step(x, *others):
            return x.at[0, 0].set(jnp.tanh(multiply(x, *others)[0, 0]))

        taken = seconds(step, normal((rows, weight.inputs)), weight, *routing)
        size = sum(part.nbytes for part in jax.tree.leaves(weight))
        read = size * share_read / taken / limits.bandwidth
        done = 2 * rows * weight.inputs * weight.outputs / taken / limits.flops
        print(f"{name:<28}{taken * 1e6:>7.0f} us{read:>11.0%}{done:>8.0%}", flush=True)

    print(f"{'block formats, a product':<28}{'time':>10}{'bandwidth':>11}{'FLOPs':>8}")
    for name in TIMED[:1] if is_tiny else TIMED:
        one = random_weight(backends.matmul, FORMATS[name], *dense_shape)
        many = random_weight(backends.experts, FORMATS[name], experts, *expert_shape)
        for tokens in (1,) if is_tiny else (1, 32, 2048):
            report(f"{name}, {tokens} tokens", dense, tokens, 1, one)
            rows = tokens * ACTIVE
            picked = np.sort(np.arange(rows, dtype=np.int32) % experts)
            routing = jax.device_put((picked, np.int32(np.bincount(picked, minlength=experts))))
            report("  in experts", grouped, rows, min(rows / experts, 1), many, *routing)
