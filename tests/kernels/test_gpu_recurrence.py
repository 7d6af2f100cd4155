"""The GPU's recurrences without a GPU: in Mosaic's interpreter, and through the real compiler."""

import re

import jax
import numpy as np
import pytest

import gpu_interpreter
from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.recurrence import ConvShape, DeltaShape, MambaShape
from jaxinfer.kernels.recurrence_check import operation, random_inputs, random_weights
from jaxinfer.platform.targets import Target
from recurrence_oracle import assert_matches
from serving import in_new_process

pytestmark = pytest.mark.accelerators

QWEN = DeltaShape(key_heads=16, value_heads=48, key_dim=128, value_dim=128, width=4)
NEMOTRON = MambaShape(groups=8, heads=128, state_size=128, head_dim=80, width=4)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def gpu_kernels():
    from jaxinfer.kernels.gpu.recurrence import GpuRecurrence

    return GpuRecurrence()


@pytest.mark.parametrize(
    ("shape", "bucket"),
    [
        (DeltaShape(key_heads=1, value_heads=1, key_dim=32, value_dim=64, width=4), 24),
        slow(DeltaShape(key_heads=2, value_heads=4, key_dim=128, value_dim=32, width=4), 32),
        slow(MambaShape(groups=2, heads=4, state_size=64, head_dim=16, width=4), 24),
        slow(MambaShape(groups=1, heads=1, state_size=128, head_dim=80, width=4), 4),
        slow(DeltaShape(key_heads=1, value_heads=1, key_dim=32, value_dim=16, width=4), 1),
    ],
)
def test_ragged_steps_match_the_plain_recurrence(shape, bucket, monkeypatch):
    # So that a warpgroup takes several prefills in turn.
    monkeypatch.setattr("jaxinfer.kernels.gpu.recurrence_kernel.PREFILL_WARPGROUPS", 4)
    sizes = {"bucket": bucket, "max_sequences": min(bucket, 4)}
    with gpu_interpreter.interpreted(gpu_interpreter.H100, monkeypatch):
        assert_matches(gpu_kernels(), shape, lengths=(2, 5, bucket + 6), **sizes)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (DeltaShape(2, 2, key_dim=48, value_dim=32, width=4), "keys .* not 48"),
        (MambaShape(2, 2, state_size=512, head_dim=64, width=4), "keys .* not 512"),
        (MambaShape(2, 2, state_size=128, head_dim=24, width=4), "values .* not 24"),
    ],
)
def test_refusals(shape, reason):
    assert re.search(reason, gpu_kernels().unsupported(shape))


def compile_two_layers(card, shape, tokens):
    """The bytes of a state of some 20 GB, of what is updated in place, and of scratch memory."""
    kernels, draw = gpu_kernels(), np.random.default_rng(0)
    shapes = kernels.state_shapes(shape)
    rows = 5 * 10**9 // sum(map(np.prod, shapes))
    state = [jax.ShapeDtypeStruct((rows, *each), np.float32) for each in shapes]
    metadata = StateMetadata(np.int32(0), *np.zeros((3, min(tokens, 64)), np.int32))

    def two_layers(state, inputs, weights, metadata):
        first, state = operation(kernels, shape)(*inputs, weights, state, metadata)
        inputs = [array + first.mean() for array in inputs]
        later = metadata._replace(rows=metadata.rows + 1)
        return operation(kernels, shape)(*inputs, weights, state, later)

    with Target(card, 1).devices() as devices:
        mesh = jax.sharding.Mesh(devices, "model")
        arguments = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(
                a.shape, a.dtype, sharding=jax.NamedSharding(mesh, jax.P())
            ),
            (state, random_inputs(shape, tokens, draw), random_weights(shape, draw), metadata),
        )
        step = jax.shard_map(
            two_layers, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
        )
        memory = jax.jit(step, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    return [4 * a.size for a in state], memory.alias_size_in_bytes, memory.temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "architecture", "shape", "tokens"),
    [
        ("h100", "sm_90a", QWEN, 256),
        ("h100", "sm_90a", NEMOTRON, 1),
        ("h100", "sm_90a", ConvShape(2048, 3), 64),
        ("a100", "sm_80", NEMOTRON, 64),
        ("a10", "sm_86", QWEN, 16),
        ("rtx5090", "sm_120a", QWEN, 64),
        ("b200", "sm_100a", MambaShape(1, 8, state_size=256, head_dim=64, width=4), 64),
    ],
)
def test_compiles_and_leaves_the_state_in_place(
    card, architecture, shape, tokens, monkeypatch, tmp_path
):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    state, in_place, scratch = in_new_process(compile_two_layers, card, shape, tokens)
    assert in_place == sum(state)
    assert scratch < min(state) / 4
    reports = [path.read_text() for path in tmp_path.glob("*.ptxas")]
    assert len(reports) == (0 if isinstance(shape, ConvShape) else min(tokens, 2))
    for report in reports:
        assert f"for '{architecture}'" in report
        assert " 0 bytes spill stores" in report
