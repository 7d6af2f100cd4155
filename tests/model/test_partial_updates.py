"""Replacing some parameters of a fused weight, in every backend's layout and every format."""

from types import SimpleNamespace

import jax
import msgspec
import numpy as np
import pytest

import cases
import published
from block_formats import FORMATS
from jaxinfer.config.resolved import KernelConfig
from jaxinfer.kernels.selection import select_backends
from jaxinfer.model.block_source import BlockSource
from jaxinfer.model.loader import as_served
from jaxinfer.model.sharding import with_expert_sharding
from jaxinfer.model.sources import FourBitSource, MatrixSource
from jaxinfer.model.updater import merged
from jaxinfer_convert.spec import QuantizationSpec, leaves_of

SIZES = {"hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 1}
UNIT, PATHS = "layers/0", ("experts/gate/kernel", "experts/up/kernel")
KINDS = "bfloat16", "float16", "float32", "int8", "fp8", "mxfp4", *FORMATS
QUICK = ("cpu", "float16"), ("cpu", "Q5_K"), ("xla", "mxfp4"), ("gpu", "Q6_K"), ("tpu", "Q5_1")


def backend_of(name):
    if name == "tpu":
        from jaxinfer.kernels.tpu.experts import TpuExperts

        return TpuExperts(np.dtype("bfloat16"), converts_fp4=True)
    gpu = SimpleNamespace(platform="gpu", compute_capability="9.0")
    device = gpu if name == "gpu" else jax.devices()[0]
    return select_backends(KernelConfig(name, "bfloat16", 64), device).experts


def source_of(backend, kind, expert_parallel):
    """And the stored leaves that it reads."""
    spec, paths = (
        published.spec_of(cases.FAMILIES["mixtral"] | SIZES),
        [f"{UNIT}/{p}" for p in PATHS],
    )
    source, fmt, block = MatrixSource, kind, 0
    if kind in FORMATS:
        spec = msgspec.structs.replace(spec, blocks=dict.fromkeys(paths, FORMATS[kind]))
        source, fmt = BlockSource, "blocks"
    elif kind in ("fp8", "mxfp4"):
        block, source = 32, FourBitSource if kind == "mxfp4" else MatrixSource
        spec = msgspec.structs.replace(spec, quantization=QuantizationSpec(kind, paths, block))
    stored = with_expert_sharding(spec.parameters(), expert_parallel)
    parameters = tuple((own, stored[path]) for own, path in zip(PATHS, paths, strict=True))
    leaves = {
        leaf.removeprefix(f"{UNIT}/"): stored[leaf] for p in paths for leaf in leaves_of(p, stored)
    }
    return source(UNIT, parameters, 2, fmt, backend, block, False), leaves


def random_leaves(leaves, seed):
    draw = np.random.default_rng(seed)
    return {
        path: draw.integers(1, 250, leaf.shape).astype(leaf.dtype)
        if np.dtype(leaf.dtype).kind in "iu"
        else draw.normal(size=leaf.shape).astype(leaf.dtype)
        for path, leaf in leaves.items()
    }


def case(backend, kind):
    marks = [pytest.mark.accelerators] if backend in ("gpu", "tpu") else []
    return pytest.param(
        backend, kind, marks=marks + [pytest.mark.slow] * ((backend, kind) not in QUICK)
    )


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        case(backend, kind)
        for backend in ("cpu", "xla", "gpu", "tpu")
        for kind in KINDS
        if (backend, kind) != ("cpu", "fp8")  # which is never served
    ],
)
def test_a_merge_has_the_bits_of_a_load(backend, kind):
    source, leaves = source_of(backend_of(backend), kind, KINDS.index(kind) % 2)
    old, new = random_leaves(leaves, 0), random_leaves(leaves, 1)
    is_new = {"gate": np.array([True, False, True]), "up": np.array(False)}
    mixed = {
        path: np.where(is_new[path.split("/")[1]].reshape(-1, 1, 1), new[path], old[path])
        for path in leaves
    }
    load = jax.jit(lambda stored: as_served(source.build(stored)))
    found = jax.jit(lambda *own: merged(source, *own, list(is_new.values())))(new, load(old))
    as_bytes = (
        [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(weight)]
        for weight in (found, load(mixed), load(old))
    )
    assert next(as_bytes) == (expected := next(as_bytes))
    assert expected != next(as_bytes)
