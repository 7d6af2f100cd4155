"""`--quantization int4`."""

from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

import families
import tiny
from converting import converted, flip
from jaxinfer import CheckpointError, StartupError
from jaxinfer_convert import int4, locate, source
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.errors import DamagedCheckpoint
from jaxinfer_convert.families import find_family
from jaxinfer_convert.locate import convert_model, open_model
from jaxinfer_convert.rounding import WEIGHTS_AT_ONCE, rounded
from jaxinfer_convert.spec import BlockFormat
from published import spec_of
from scoring import SHARDED_XLA, rewritten, scores

slow = pytest.mark.slow
RELEASED = Path(__file__).parents[1] / "checkpoints"
# Only the down projection has whole blocks, so little is compiled.
SMALL = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 64}


def round_trip(matrix, bits=4, block=32):
    fmt = BlockFormat(bits, block, "int8", "min", super_block=matrix.shape[1])
    result = np.full(matrix.shape, np.nan, np.float32)
    for rows, blocks in rounded(matrix, fmt):
        result[rows] = Blocks.from_leaves(fmt, blocks.leaves(fmt)).decode(fmt)
    return result


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


# llama.cpp's Q4_K, Q5_K and Q6_K have errors of 0.0713, 0.0361 and 0.0177 on such weights.
@pytest.mark.parametrize(
    ("bits", "error"),
    [(4, 0.0708), pytest.param(5, 0.0355, marks=slow), pytest.param(6, 0.0177, marks=slow)],
)
def test_the_error_is_below_that_of_k_quants(bits, error):
    matrix = normal(WEIGHTS_AT_ONCE // 576 + 9, 576).astype(ml_dtypes.bfloat16)
    assert (round_trip(matrix, bits) - np.float32(matrix)).std() < error


@slow
def test_unusual_rows_keep_their_values_and_a_fault_stays_visible():
    matrix = normal(9, 80)
    matrix[0], matrix[1], matrix[2, :16] = 0, -3, 0
    matrix[3], matrix[4], matrix[5] = matrix[3] * 1e-12, matrix[4] * 1e4, abs(matrix[5]) + 2
    matrix[6, 3], matrix[7, 5], matrix[8, 5] = 200, np.nan, np.inf
    result = round_trip(matrix, block=16)
    assert (abs(result - matrix)[:7].max(1) <= 0.08 * abs(matrix[:7]).max(1)).all()
    assert not np.isfinite(result[7:, 5]).any()


def test_smollm2_is_the_size_of_its_q4_k_m_file():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 49152}
    spec = int4.with_int4(spec_of(tiny.LLAMA | sizes | {"tie_word_embeddings": True}))
    size = sum(leaf.size * np.dtype(leaf.dtype).itemsize for leaf in spec.parameters().values())
    assert size == pytest.approx(1.056e9, rel=0.01)
    assert int4.with_int4(spec) == spec


def test_a_source_and_its_checkpoint_give_the_same_int4_once(tmp_path, monkeypatch):
    folder, cache = tiny.write_model(tmp_path / "m", **SMALL), tmp_path / "cache"
    wide = open_model(str(folder), None, cache)
    made = [open_model(str(each), None, cache, as_int4=True) for each in (folder, wide.path)]
    assert made[0].manifest == made[1].manifest
    assert list(made[0].spec.blocks) == ["layers/0/mlp/down/kernel"]
    monkeypatch.setattr(locate, "requantize", None)
    monkeypatch.setattr(locate, "convert_folder", None)
    for each, expected in ((folder, made[0]), (wide.path, made[1]), (made[0].path, made[0])):
        assert open_model(str(each), None, cache, as_int4=True) == expected
    damage = DamagedCheckpoint(made[1].path, "a test")
    assert locate.discard(str(wide.path), damage)
    assert not locate.discard(str(made[1].path), damage)


@slow
@pytest.mark.parametrize(
    "manifest", sorted(RELEASED.glob("*/jaxinfer.json")), ids=lambda file: file.parent.name
)
def test_a_released_checkpoint_can_be_quantized(tmp_path, manifest):
    assert int4.is_int4(open_model(str(manifest.parent), None, tmp_path, as_int4=True).spec)


@slow
def test_a_damaged_checkpoint_is_not_quantized(tmp_path):
    convert_model(str(tiny.write_model(tmp_path / "m")), tmp_path / "wide", None, None, "auto")
    files = (file for file in (tmp_path / "wide/params").rglob("*") if file.is_file())
    flip(max(files, key=lambda file: file.stat().st_size))
    with pytest.raises(DamagedCheckpoint):
        convert_model(str(tmp_path / "wide"), tmp_path / "out", None, None, "auto", "int4")
    assert not (tmp_path / "out").exists()


@slow
@pytest.mark.parametrize(
    "name", ["deepseek_v3", "gemma4_e2b", "qwen3_5_moe", "nemotron_h_latent", "gpt_oss_mxfp4"]
)
def test_each_matrix_of_a_family_is_near_its_source(tmp_path, name):
    folder = families.write_case(tmp_path / "m", name)
    (wide, expected, _), (spec, ours, _) = converted(folder), converted(folder, "auto", "int4")
    assert spec.blocks
    assert spec.quantization == wide.quantization
    for path, array in expected.items():
        if fmt := spec.blocks.get(path):
            decoded = Blocks.from_leaves(fmt, ours, path).decode(fmt)
            error = (decoded if path.endswith("embedding") else decoded.mT) - array
            assert error.std() < 1.4 / 2**fmt.bits * array.std(), path
        else:
            np.testing.assert_array_equal(ours[path], array)


@slow
def test_8_bit_weights_are_rounded_again_with_a_warning(tmp_path, caplog):
    folder = tiny.write_model(tmp_path / "m")
    convert_model(str(folder), tmp_path / "int8", None, None, "auto", "int8")
    convert_model(str(tmp_path / "int8"), tmp_path / "out", None, None, "auto", "int4")
    path, checkpoint = "layers/1/mlp/up/kernel", open_model(str(tmp_path / "out"))
    whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "cpu"), jax.P())
    leaves = checkpoint.restore(dict.fromkeys(checkpoint.spec.parameters(), whole))
    fmt, expected = checkpoint.spec.blocks[path], converted(folder)[1][path]
    assert "int8 weights are rounded again" in caplog.text
    assert (
        Blocks.from_leaves(fmt, leaves, path).decode(fmt).T - expected
    ).std() < 0.08 * expected.std()


@slow
@pytest.mark.parametrize("options", [{}, SHARDED_XLA])
def test_int4_is_served(tmp_path, options):
    folder = tiny.write_model(tmp_path / "m", intermediate_size=112)
    spec, leaves, _ = converted(folder, "auto", "int4")
    origins = find_family(source.read_config(folder)).origins(spec)
    decoded = {
        origins[path].names[0]: Blocks.from_leaves(fmt, leaves, path).decode(fmt).copy()
        for path, fmt in spec.blocks.items()
    }
    expected = scores(rewritten(folder, tmp_path / "wide", lambda tensors: tensors.update(decoded)))
    ours = scores(folder, quantization="int4", dtype="float32", **options)
    np.testing.assert_allclose(ours, expected, atol=2e-4)


@slow
def test_a_draft_model_may_be_in_int4(tiny_folder, caplog):
    caplog.set_level("INFO")
    draft = {"model": str(tiny_folder), "quantization": "int4"}
    tiny.start(tiny_folder, speculative_config=draft)
    assert "-int4-" in caplog.text


@slow
def test_no_other_quantization_is_ignored(tmp_path):
    folder = tiny.write_model(tmp_path / "m", intermediate_size=96)
    convert_model(str(folder), tmp_path / "out", None, None, "auto", "int4")
    with pytest.raises(CheckpointError, match="block-quantized already"):
        tiny.start(tmp_path / "out", quantization="int8")
    with pytest.raises(StartupError, match="published so, and these are not"):
        tiny.start(folder, quantization="awq_marlin")
