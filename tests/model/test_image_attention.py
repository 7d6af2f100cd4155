"""A whole image's attention through each platform's causal kernel, against a plain softmax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpu_interpreter
from jaxinfer.config.resolved import KernelConfig
from jaxinfer.kernels.selection import select_backends
from jaxinfer.model.vision.attention import ImageAttention, image_attention_shape

BFLOAT16 = np.dtype(jnp.bfloat16)
PAGE = BLOCK = 128
PATCHES = 148  # the second block is mostly padding


def check(backend, head_dim):
    draw = np.random.RandomState(0)
    inputs = draw.standard_normal((3, 2 * BLOCK, 1, head_dim))
    # Every score is about -100, and must still outweigh those of the hidden keys.
    inputs[0, ..., 0], inputs[1, ..., 0] = 32, -28
    inputs[:, PATCHES:] = np.nan
    inputs = inputs.astype(BFLOAT16).astype(np.float32)
    attention = ImageAttention(backend, image_attention_shape(1, head_dim))

    @jax.jit
    def both_passes(queries, keys, values):
        pool = [jnp.zeros(like.shape, like.dtype) for like in attention.pool_shapes(4)]
        pages, results = jnp.array([3, 0, 2]), []
        blocks = [(start, jnp.int32(min(PATCHES - start, BLOCK))) for start in (0, BLOCK)]
        for start, count in blocks:
            own = slice(start, start + BLOCK)
            pool = attention.store(keys[own], values[own], jnp.int32(start), count, pool, pages)
        for start, count in blocks:
            own = queries[start : start + BLOCK]
            mixed, pool = attention.attend(own, jnp.int32(PATCHES), count, pool, pages)
            results.append(mixed)
        return jnp.concatenate(results)[:PATCHES, 0]

    queries, keys, values = inputs[:, :PATCHES, 0]
    expected = jax.nn.softmax(queries @ keys.T * head_dim**-0.5) @ values
    np.testing.assert_allclose(both_passes(*inputs), expected, atol=2e-2)


def test_on_a_cpu():
    backends = select_backends(KernelConfig("cpu", "bfloat16", PAGE), jax.devices()[0])
    check(backends.vision_attention, head_dim=64)


@pytest.mark.accelerators
def test_in_the_gpu_interpreter(monkeypatch):
    from jaxinfer.kernels.gpu.attention import GpuAttention

    monkeypatch.setattr("jaxinfer.kernels.gpu.attention.THREAD_BLOCKS", 1)
    with gpu_interpreter.interpreted(gpu_interpreter.H100, monkeypatch):
        check(GpuAttention(BFLOAT16, PAGE), head_dim=72)


@pytest.mark.accelerators
def test_with_the_reference_of_the_tpu_kernel(monkeypatch):
    import tokamax

    from jaxinfer.kernels.tpu.attention import TpuAttention

    kernel = tokamax.ops.ragged_paged_attention

    def reference(*arrays, decode_block_sizes, prefill_block_sizes, **options):
        return kernel(*arrays, **options | {"implementation": "reference"})

    monkeypatch.setattr(tokamax.ops, "ragged_paged_attention", reference)
    with jax.disable_jit():  # the reference loops over the lengths in Python
        check(TpuAttention(BFLOAT16, PAGE), head_dim=72)
