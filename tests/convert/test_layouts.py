"""The same model, as different tools save it."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cases
import drawing
import tiny
from converting import assert_converts_alike, converted, edit_json
from jaxinfer import CheckpointError
from jaxinfer_convert import source

FP8 = ml_dtypes.float8_e4m3fn
UP = "model.layers.0.mlp.up_proj"
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8}}},
}


def saved_again(folder, edit=dict, **settings):
    other = shutil.copytree(folder, folder.with_name("again"))
    save_file(edit(load_file(folder / source.WEIGHTS)), other / source.WEIGHTS)
    edit_json(other / "config.json", **settings)
    return other


def fuse_experts(tensors):
    def stack(layer, *projections):
        names = [[f"{layer}.experts.{e}.{p}.weight" for p in projections] for e in range(5)]
        return np.stack([np.concatenate([tensors.pop(n) for n in own]) for own in names])

    layer = "model.layers.1.mlp"
    fused = {
        f"{layer}.experts.gate_up_proj": stack(layer, "gate_proj", "up_proj"),
        f"{layer}.experts.down_proj": stack(layer, "down_proj"),
    }
    return tensors | fused


def fuse_and_transpose_experts(tensors):
    fused = fuse_experts(tensors).items()
    return {name: t.swapaxes(1, 2).copy() if t.ndim == 3 else t for name, t in fused}


def without_prefix(tensors):
    return {re.sub(r"^(model|transformer)\.", "", name): value for name, value in tensors.items()}


@pytest.mark.parametrize(
    ("case", "edit", "settings"),
    [
        ("qwen3_moe", fuse_experts, {}),
        ("qwen3_moe", fuse_and_transpose_experts, {}),
        ("mistral", dict, {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}),
        ("llama", without_prefix, {}),
        ("qwen3", without_prefix, {"architectures": ["Qwen3Model"]}),
        ("mpt", without_prefix, {}),
        ("llama", lambda tensors: {k: np.float64(v) for k, v in tensors.items()}, {}),
        ("llama", dict, {"per_layer_config": {"1": {"intermediate_size": 90, "skip": []}}}),
    ],
)
def test_it_converts_to_the_same_checkpoint(tmp_path, case, edit, settings):
    folder = cases.write_case(tmp_path / "usual", case)
    assert_converts_alike(saved_again(folder, edit, **settings), folder)


def test_the_config_may_name_the_weights(tiny_folder, tmp_path):
    folder = tiny.write_model(tmp_path / "m", dict.clear, transformers_weights="own.safetensors")
    shutil.copyfile(tiny_folder / source.WEIGHTS, folder / "own.safetensors")
    assert_converts_alike(folder, tiny_folder)


@pytest.mark.parametrize("overrides", [{"rms_norm_eps": 0.1}, {"skip": ["mlp"]}])
def test_layers_that_differ_from_the_config_are_refused(tmp_path, overrides):
    with pytest.raises(CheckpointError, match=f"per_layer_config.*`{min(overrides)}`"):
        converted(tiny.write_model(tmp_path / "m", per_layer_config={"1": overrides}))


def test_vocab_and_merges_are_kept_only_in_place_of_tokenizer_json(tmp_path):
    folder = tiny.write_model(tmp_path / "m")
    (folder / "vocab.json").write_text('{"a": 0}')
    (folder / "merges.txt").write_text("#version: 0.2\n")
    assert not converted(folder)[2].keys() & source.BPE_FILES
    (folder / "tokenizer.json").unlink()
    assert converted(folder)[2].keys() >= set(source.BPE_FILES)


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({"compression_config": COMPRESSED}, {f"{UP}.weight_zero_point": np.zeros(1, FP8)}),
        ({"modelopt": "FP8"}, {"model.layers.0.self_attn.k_proj.k_scale": np.ones(1, "f")}),
        ({}, {f"model.layers.0.self_attn.{n}_scale": np.ones(1, "f") for n in ("q", "prob")}),
        ({}, {f"{UP}.weight_scale": np.array([0.125], ml_dtypes.float8_e8m0fnu)}),
        ({}, {f"{UP}.weight_scale": np.array([127 - 3], np.uint8)}),
    ],
)
def test_fp8_is_read_however_it_is_declared(tmp_path, settings, extra):
    def narrow(tensors):
        tensors[f"{UP}.weight"] = tensors[f"{UP}.weight"].astype(FP8)
        tensors |= {f"{UP}.weight_scale": np.float32([0.125])} | extra

    settings = settings or {"quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0"}}
    folder = tiny.write_model(tmp_path / "m", narrow, **settings)
    if algorithm := settings.get("modelopt"):
        edit_json(folder / source.MODELOPT_CONFIG, quantization={"quant_algo": algorithm})
    spec, parameters, _ = converted(folder)
    assert spec.quantization.paths == ("layers/0/mlp/up/kernel",)
    assert parameters["layers/0/mlp/up/kernel_scale"].tolist() == [[0.125] * 90]


def test_modelopt_s_other_formats_are_refused(tmp_path):
    folder = tiny.write_model(tmp_path / "m")
    edit_json(folder / source.MODELOPT_CONFIG, quantization={"quant_algo": "W4A8_AWQ"})
    with pytest.raises(CheckpointError, match=r"hf_quant_config\.json.*W4A8_AWQ"):
        converted(folder)


@pytest.mark.parametrize("rows", [7, 16])
def test_fused_experts_in_fp8_may_have_each_projection_s_blocks(tmp_path, rows):
    folder, draw = cases.write_case(tmp_path / "usual", "qwen3_moe"), np.random.RandomState(0)
    tensors, scales = load_file(folder / source.WEIGHTS), {}
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].astype(FP8)
        scales[name] = np.float32(draw.rand(-(-len(tensors[name]) // rows), 1))

    def with_scales(weights, scales):
        return weights | {f"{name}_scale_inv": value for name, value in scales.items()}

    save_file(with_scales(tensors, scales), folder / source.WEIGHTS)
    config = {"quant_method": "fp8", "weight_block_size": [rows, 64]}
    edit_json(folder / "config.json", quantization_config=config)
    fused = shutil.copytree(folder, tmp_path / "fused")
    save_file(with_scales(fuse_experts(tensors), fuse_experts(scales)), fused / source.WEIGHTS)
    assert_converts_alike(fused, folder)


@pytest.mark.oracle
@pytest.mark.parametrize("case", ["llama", "yarn", *cases.FAMILIES, *drawing.CONFIGS])
def test_whatever_transformers_saves_converts_alike(tmp_path, case):
    import transformers

    folder, models = tmp_path / "tiny", transformers.AutoModelForCausalLM
    if case in drawing.CONFIGS:
        drawing.write_model(folder, case, cases.expected("vision")[case]["shapes"])
        models = transformers.AutoModelForImageTextToText
    else:
        cases.write_case(folder, case)
    if case == "mistral":  # which makes it a Ministral
        kinds = ["full_attention", "sliding_attention"]
        edit_json(folder / "config.json", layer_types=kinds, head_dim=16)
    model = models.from_pretrained(folder)
    ways = {
        "sharded": (model, {"max_shard_size": "100KB"}),
        "as in memory": (model, {"save_original_format": False}),
    }
    if json.loads(model.config.to_json_string(False)).get("tie_word_embeddings"):
        ways["without the head"] = model.base_model, {}
    for name, (part, options) in ways.items():
        part.save_pretrained(tmp_path / name, **options)
        tiny.write_tokenizer(tmp_path / name)
        assert_converts_alike(tmp_path / name, folder)
