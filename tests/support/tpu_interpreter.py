"""The TPU's recurrence kernels with no libtpu: in Pallas's interpreter, or only lowered."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp

from jaxinfer.platform import private

DEVICE_KINDS = {5: "TPU v5 lite", 6: "TPU v6 lite", 7: "TPU7x"}


@contextmanager
def described_chip(generation):
    """Kernels size their blocks from this description."""
    import tokamax

    device = jax.sharding.AbstractDevice(DEVICE_KINDS[generation], num_cores=1, platform="tpu")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh), tokamax.config.cross_compile(True):
        yield


class _Unpacked:
    """jax.numpy, for code that would hold float32 states as raw bits."""

    uint32 = jnp.float32

    def __getattr__(self, name):
        return getattr(jnp, name)


def model_views(monkeypatch):
    """The interpreter cannot reshape or bitcast a reference, which tokamax's delta rule does for
    the sake of layouts. These read the same values. Its copies and arithmetic run as they are."""
    from tokamax._src.ops.causal_conv1d_gated_delta_rule import memory_ref, vmem_ldst, wrapper

    def by_head(qkv, config):
        edges = config.kq_dim_size, 2 * config.kq_dim_size
        parts = jnp.split(qkv[...][:, 0], edges, axis=1)
        sizes = config.kq_head_dim, config.kq_head_dim, config.v_head_dim
        return [a.reshape(len(a), -1, n).swapaxes(0, 1) for a, n in zip(parts, sizes, strict=True)]

    monkeypatch.setattr(memory_ref, "granule_view", lambda ref, _: ref)
    monkeypatch.setattr(vmem_ldst, "load_as_qkv_large", by_head)
    monkeypatch.setattr(vmem_ldst, "load_compact_to_large", lambda ref: ref[...][..., 0, :])
    for module in (memory_ref, wrapper):
        monkeypatch.setattr(module, "jnp", _Unpacked())


@contextmanager
def interpreted(generation, monkeypatch):
    """An access out of bounds raises, and memory starts as NaN."""
    from jax.experimental.pallas import tpu as pltpu

    convolve = private.tpu_causal_convolution

    def in_small_tiles(*arrays, **options):
        return convolve(*arrays, **options | {"interpret": True, "tile_size": 8})

    monkeypatch.setattr(private, "tpu_causal_convolution", in_small_tiles)
    model_views(monkeypatch)
    params = pltpu.InterpretParams(dma_execution_mode="eager")
    try:
        with described_chip(generation), pltpu.force_tpu_interpret_mode(params):
            yield
    finally:
        jax.clear_caches()  # of traces that hold the models
