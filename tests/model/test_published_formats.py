"""Today's families in the formats in which they are published: FP8 and MXFP4."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import cases
import families
import tiny
from converting import converted
from jaxinfer import CheckpointError
from jaxinfer_convert import source
from jaxinfer_convert.families import find_family
from jaxinfer_convert.locate import convert_model, read_architecture
from scoring import SHARDED_XLA, rewritten, scores

FP8 = ml_dtypes.float8_e4m3fn
BLOCK = 28  # which divides few sizes, and so spans heads and fused projections
LEFT_OUT = "o_proj"
QUICK = "minimax_m2", "gemma4_experts", "qwen3_next", "nemotron_h_moe"


def publish(tmp_path, name, block=BLOCK, exponents=False, section=None):
    """A family's model with its layers in FP8, and the same numbers in float32."""
    folder, draw, wide = (
        families.write_case(tmp_path / "source", name),
        np.random.RandomState(0),
        {},
    )
    config = source.read_config(folder)
    family = find_family(config)
    spec = family.read_spec(config)
    origins = family.origins(spec)
    paths = (path for path in spec.quantizable_paths() if path.startswith("layers/"))
    projections = {name for path in paths for name in origins[path].names}

    def narrow(tensors):
        for name, weight in list(tensors.items()):
            is_stack = ".experts." in name and weight.ndim == 3
            if LEFT_OUT in name or not (is_stack or family.name_of(name) in projections):
                continue
            *experts, rows, columns = weight.shape
            side = block or rows * columns
            scale = 2.0 ** draw.randint(-8, -5, (*experts, -(-rows // side), -(-columns // side)))
            each = scale[..., np.arange(rows)[:, None] // side, np.arange(columns) // side]
            tensors[name] = (weight / each).astype(FP8)
            wide[name] = np.float32(np.float32(tensors[name]) * each)
            scale = scale.astype(ml_dtypes.float8_e8m0fnu if exponents else ml_dtypes.bfloat16)
            tensors[f"{name}_scale_inv"] = scale if block or experts else scale.reshape(())
            if not block:
                tensors[f"{name.removesuffix('.weight')}.activation_scale"] = np.ones((), "f")

    stated = {
        "quant_method": "fp8",
        "weight_block_size": [block, block] if block else None,
        "modules_to_not_convert": [LEFT_OUT, "gate", "lm_head"],
    }
    settings = {"quantization_config": stated}
    if section:
        settings = {section: config.get(section) | settings}
    published = rewritten(folder, tmp_path / "fp8", narrow, **settings)
    return published, rewritten(folder, tmp_path / "wide", lambda tensors: tensors.update(wide))


def assert_holds_the_same_numbers(published, wide):
    (spec, ours, _), (_, expected, _) = converted(published), converted(wide)
    planned = read_architecture(str(published), None, None).quantization
    assert (set(planned.paths), planned.block) == (
        set(spec.quantization.paths),
        spec.quantization.block,
    )
    for path in spec.quantization.paths:
        inputs = ours[path].shape[-2]
        blocks = np.arange(inputs) // (spec.quantization.block or inputs)
        ours[path] = np.float32(ours[path]) * ours.pop(f"{path}_scale").take(blocks, -2)
    np.testing.assert_equal(ours, expected)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow])
        for name in families.TINY
        if "gpt_oss" not in name
    ],
)
def test_block_fp8_converts_exactly_and_as_plan_expects(tmp_path, name):
    assert_holds_the_same_numbers(*publish(tmp_path, name))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("deepseek_v3", {"exponents": True}),
        ("qwen3_5_moe", {"exponents": True, "section": "text_config"}),
        ("mistral3", {"block": 0}),
        ("gemma4_experts", {"block": 0}),
    ],
)
def test_other_layouts_of_scales(tmp_path, name, layout):
    assert_holds_the_same_numbers(*publish(tmp_path, name, **layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "block", "options"),
    [
        ("deepseek_v3", BLOCK, {}),
        ("deepseek_v3", BLOCK, SHARDED_XLA),
        ("gemma4_experts", BLOCK, SHARDED_XLA),
        ("qwen3_5_moe", BLOCK, SHARDED_XLA | {"enable_expert_parallel": True}),
        ("nemotron_h_latent", BLOCK, SHARDED_XLA),
        ("mistral3", 0, SHARDED_XLA),
    ],
)
def test_fp8_is_served_exactly(tmp_path, name, block, options):
    published, wide = publish(tmp_path, name, block)
    np.testing.assert_allclose(scores(published, **options), scores(wide, **options), atol=2e-4)


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "`quantized_layers`"),
        ({"quant_method": "quark"}, "read quark"),
        ({"quant_method": "mxfp4"}, "read mxfp4"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "`expert_dtype`"),
        ({"quant_method": "fp8", "ignore": ["re:("]}, "no regular expression"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, stated, words):
    (tmp_path / "config.json").write_text(json.dumps(tiny.LLAMA | {"quantization_config": stated}))
    with pytest.raises(CheckpointError, match=words):
        read_architecture(str(tmp_path), None, None)


def test_mxfp4_is_stored_in_as_many_bytes_as_it_is_published_in(tmp_path):
    folder = families.write_case(tmp_path / "m", "gpt_oss_mxfp4")
    spec, ours, _ = converted(folder)
    sizes = (
        sum(array.nbytes for array in arrays.values() if array.dtype == np.uint8)
        for arrays in (ours, load_file(folder / source.WEIGHTS))
    )
    assert next(sizes) == next(sizes) > 0
    assert read_architecture(str(folder), None, None).quantization == spec.quantization
    with pytest.raises(CheckpointError, match="MXFP4 already"):
        convert_model(str(folder), tmp_path / "out", None, None, "auto", "int8")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t, name: t.pop(name), "lacks tensor"),
        (lambda t, name: t.update({name: t[name][:, 1:].copy()}), "config.json implies"),
        (lambda t, name: t.update({name: np.float32(t[name])}), "needs U8"),
    ],
)
def test_mxfp4_without_its_scales_is_refused(tmp_path, edit, words):
    folder, name = tmp_path / "m", "model.layers.1.mlp.experts.down_proj_scales"
    rewritten(
        families.write_case(tmp_path / "source", "gpt_oss_mxfp4"), folder, lambda t: edit(t, name)
    )
    with pytest.raises(CheckpointError, match=words):
        converted(folder)


@pytest.mark.slow
def test_mxfp4_stays_while_the_other_weights_are_quantized(tmp_path):
    folder = families.write_case(tmp_path, "gpt_oss_mxfp4")
    expected = families.recorded("gpt_oss_mxfp4")["logprobs"][: len(cases.TINY_PROMPT) - 1]
    assert 1e-4 < np.median(np.abs(scores(folder, quantization="int8") - expected)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gpt_oss_mxfp4", "glm4_moe", "gemma4_experts", "qwen3_5_moe", "nemotron_h_latent"]
)
def test_whole_experts_on_each_device_match_transformers(tmp_path, name):
    folder = families.write_case(tmp_path, name)
    ours = scores(folder, tensor_parallel_size=2, enable_expert_parallel=True)
    np.testing.assert_allclose(ours, families.recorded(name)["logprobs"][: len(ours)], atol=1e-3)
