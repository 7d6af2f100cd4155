"""The adapter, over tokamax's reference implementation: the kernel itself has no interpreter."""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from attention_oracle import dense_attention, paged_attention, random_sequences
from jaxinfer.kernels.interfaces import AttentionParams, Routing
from jaxinfer.kernels.weight import Weight

pytestmark = pytest.mark.accelerators


def reference_kernels(dtype, page_size):
    from jaxinfer.kernels.tpu.attention import TpuAttention

    is_fp8 = dtype.startswith("float8")
    wide = np.dtype("bfloat16" if is_fp8 else dtype)
    kernels = TpuAttention(wide, page_size, implementation="reference", fp8_cache=is_fp8)

    def attend(queries, keys, values, cache, batch, scoring):
        """The driver fills the pool with NaN. The adapter never lets one into the values."""
        return kernels.attend(queries, keys, values, jnp.nan_to_num(cache), batch, scoring)

    return SimpleNamespace(
        page_size=page_size,
        layer_cache=kernels.layer_cache,
        cache_shape=kernels.cache_shape,
        attend=attend,
    )


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "page_size", "scoring"),
    [
        ("bfloat16", 9, 3, 64, 128, AttentionParams(0.125)),
        ("bfloat16", 2, 1, 256, 16, AttentionParams(0.06, soft_cap=2.0, window=100)),
        ("float8_e4m3fn", 6, 3, 64, 32, AttentionParams(0.125)),
        ("float32", 2, 2, 96, 32, AttentionParams(0.1, window=7)),
    ],
)
def test_attention(dtype, heads, kv_heads, head_dim, page_size, scoring):
    sequences = random_sequences(dtype, heads, kv_heads, head_dim)
    results = paged_attention(reference_kernels(dtype, page_size), sequences, 0, scoring)
    for sequence, out in zip(sequences, results, strict=True):
        tolerance = 1e-5 if dtype == "float32" else 2e-2
        np.testing.assert_allclose(
            np.float32(out), dense_attention(*sequence, scoring), atol=tolerance
        )


def test_grouped_matmul():
    from jaxinfer.kernels.tpu.experts import TpuExperts

    backend, draw = TpuExperts(np.dtype("float32"), ("int8", "fp8")), np.random.RandomState(0)
    x, w, sizes = draw.randn(9, 5), draw.randn(3, 5, 4), np.int32([2, 0, 6])
    packed = jnp.stack([backend.pack(jnp.asarray(matrix), "float32") for matrix in w])
    assert packed.shape[1:] == backend.packed_shape(5, 4, "float32").shape
    routing = Routing(np.repeat(range(4), [*sizes, 1]), sizes)
    out = backend.grouped_matmul(jnp.asarray(x), Weight(packed, None, "float32", 5, 4), routing)
    np.testing.assert_allclose(
        out[:8], np.einsum("ri,rio->ro", x[:8], w.repeat(sizes, 0)), atol=1e-5
    )
