"""AWQ, GPTQ, compressed-tensors and ModelOpt, against what their makers' libraries decode."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

import cases
import families
import tiny
from adapters import write_random
from converting import converted, edit_json, write_adapter
from jaxinfer import CheckpointError, LoRARequest, SamplingParams
from jaxinfer_convert import source
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.locate import read_architecture
from jaxinfer_convert.packed import layouts
from published import spec_of
from scoring import SHARDED_XLA, rewritten, scores

RECORDED = cases.EXPECTED / "packed.safetensors"  # by support/record_packed.py
with safe_open(RECORDED, "numpy") as file:
    CONFIGS = json.loads(file.metadata()["configs"])
ROWS = slice(None, None, 3)  # that are recorded, of a [32, 64] weight
KEY, PATH = "model.layers.0.self_attn.k_proj", "layers/0/attention/key/kernel"
FP8 = ml_dtypes.float8_e4m3fn


def recorded(case):
    """The parts, and the decoded rows."""
    own = (t for t in source.read_header(RECORDED) if t.name.startswith(f"{case}."))
    parts = {tensor.name.partition(".")[2]: np.array(layouts.read(tensor)) for tensor in own}
    return parts, parts.pop("decoded")


def pack(tensors, module, parts):
    del tensors[f"{module}.weight"]
    tensors |= {f"{module}.{name}": np.array(part, order="C") for name, part in parts.items()}


def write(tmp_path, case, edit=None, modules=(KEY,), sizes=None, **stated):
    parts = recorded(case)[0]
    if edit:
        edit(parts)

    def pack_all(tensors):
        for module in modules:
            pack(tensors, module, parts)

    settings = {"num_hidden_layers": 1, "quantization_config": CONFIGS[case] | stated}
    return tiny.write_model(tmp_path / "m", pack_all, **settings | (sizes or {}))


def decoded(folder, *paths):
    """Side by side, as [..., outputs, inputs]."""
    spec, leaves, _ = converted(folder)
    assert set(spec.blocks) == set(paths)
    parts = [Blocks.from_leaves(spec.blocks[p], leaves, p).decode(spec.blocks[p]) for p in paths]
    return np.concatenate(parts, -2)


def assert_as_recorded(ours, case):
    # compressed-tensors divides by the scale that we keep the reciprocal of.
    rtol = 3e-7 if case == "nvfp4" else 0
    for matrix in ours.reshape(-1, 32, 64):
        np.testing.assert_allclose(matrix[ROWS], recorded(case)[1], rtol)


@pytest.mark.parametrize("case", CONFIGS)
def test_weights_are_their_makers_and_as_plan_expects(tmp_path, case):
    folder = write(tmp_path, case, sizes={"dtype": "float32"})
    assert_as_recorded(decoded(folder, PATH), case)
    planned = read_architecture(str(folder), None, None).blocks
    assert planned[PATH] == converted(folder)[0].blocks[PATH]
    assert len(planned) == 7


def test_compressed_tensors_once_had_act_order(tmp_path):
    order = np.random.RandomState(0).permutation(64)

    def shuffle(parts):
        codes = layouts._fields(parts["weight_packed"], 4)[:, order]
        parts["weight_packed"] = (codes[:, ::2] | codes[:, 1::2] << 4).copy().view(np.int32)
        parts["weight_g_idx"] = np.int32(order // 32)

    ours = decoded(write(tmp_path, "w4a16_asymmetric", shuffle), PATH)
    assert_as_recorded(ours[:, np.argsort(order)], "w4a16_asymmetric")


def test_what_changes_nothing_is_dropped(tmp_path):
    extra = {"bias": np.zeros(32, "f2"), "k_scale": np.ones(1), "input_global_scale": np.ones(1)}
    folder = write(tmp_path, "gptq", lambda parts: parts.update(extra), desc_act=True)
    assert not converted(folder)[0].blocks[PATH].reordered


@pytest.mark.parametrize(
    ("case", "name", "stated"),
    [
        ("gptq_v2_channel", source.GPTQ_CONFIG, CONFIGS["gptq_v2_channel"]),
        ("awq", source.AWQ_CONFIG, {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt_nvfp4", source.MODELOPT_CONFIG, {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_the_settings_may_be_in_the_quantizer_s_own_file(tmp_path, case, name, stated):
    folder = write(tmp_path, case)
    edit_json(folder / name, **stated)
    for own in [None, *([{"quant_method": "gptq"}] if "gptq" in case else [])]:
        edit_json(folder / "config.json", quantization_config=own)
        assert_as_recorded(decoded(folder, PATH), case)


def test_dynamic_overrides(tmp_path):
    dynamic = {"-:.*mlp": {}, r"+:.*\.k_proj": {"bits": 8, "group_size": 32}}
    folder = write(tmp_path, "gptq_8", bits=4, group_size=64, dynamic=dynamic, lm_head=True)
    assert_as_recorded(decoded(folder, PATH), "gptq_8")
    planned = read_architecture(str(folder), None, None).blocks
    bits = {path.split("/")[-2]: fmt.bits for path, fmt in planned.items()}
    assert bits == {"query": 4, "key": 8, "value": 4, "out": 4, "head": 4}


def write_mixed(tmp_path):
    value = "model.layers.0.self_attn.v_proj"

    def edit(tensors):
        pack(tensors, KEY, recorded("modelopt_nvfp4")[0])
        tensors[f"{value}.weight"] = (8 * tensors[f"{value}.weight"]).astype(FP8)
        tensors[f"{value}.weight_scale"] = np.float32([0.125])

    layers = {KEY: {"quant_algo": "NVFP4", "group_size": 16}, value: {"quant_algo": "FP8"}}
    stated = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return tiny.write_model(tmp_path / "m", edit, quantization_config=stated, num_hidden_layers=1)


def test_fp8_and_nvfp4_may_be_mixed(tmp_path):
    folder = write_mixed(tmp_path)
    assert_as_recorded(decoded(folder, PATH), "modelopt_nvfp4")
    spec, planned = converted(folder)[0], read_architecture(str(folder), None, None)
    assert (planned.blocks, planned.quantization) == (spec.blocks, spec.quantization)
    assert spec.quantization.paths == ("layers/0/attention/value/kernel",)


@pytest.mark.parametrize("case", ["awq", "gptq_act_order", "nvfp4"])
def test_a_fused_projection_is_split(tmp_path, case):
    shapes = tiny.llama_shapes(
        config := tiny.LLAMA | {"num_hidden_layers": 1, "intermediate_size": 16}
    )
    shapes = {
        name: shape for name, shape in shapes.items() if not re.search("([qkv]|gate|up)_proj", name)
    }
    shapes |= {"model.layers.0.self_attn.qkv_proj.weight": (128, 64)}
    module = "model.layers.0.mlp.gate_up_proj"
    config |= {"model_type": "phi3", "architectures": None, "quantization_config": CONFIGS[case]}
    shapes[f"{module}.weight"] = 32, 64
    folder = tiny.write_model(
        tmp_path / "m", lambda t: pack(t, module, recorded(case)[0]), shapes, **config
    )
    assert_as_recorded(decoded(folder, "layers/0/mlp/gate/kernel", "layers/0/mlp/up/kernel"), case)


def test_gpt2_s_transposed_modules(tmp_path):
    def edit(tensors):
        for name in [name for name in tensors if ".mlp.c_" in name]:
            own = tensors[name]
            is_up = "c_fc" in name
            tensors[name] = (own[..., :32] if is_up else own[:32] if own.ndim == 2 else own).copy()
        pack(tensors, next(n for n in tensors if n.endswith("h.0.mlp.c_fc.weight"))[:-7], parts)

    parts, wide = recorded("gptq_act_order")[0], cases.write_case(tmp_path / "wide", "gpt2")
    stated = CONFIGS["gptq_act_order"]
    folder = rewritten(wide, tmp_path / "m", edit, n_inner=32, quantization_config=stated)
    assert_as_recorded(decoded(folder, "layers/0/mlp/up/kernel"), "gptq_act_order")


def write_experts(tmp_path, case, width, edit):
    """A Qwen3-MoE with three experts. `edit` gets their module's name too."""
    config = tiny.LLAMA | {"num_hidden_layers": 1, "head_dim": 16, "architectures": None}
    shapes = {n: shape for n, shape in tiny.llama_shapes(config).items() if ".mlp." not in n}
    shapes |= {f"model.layers.0.self_attn.{own}_norm.weight": (16,) for own in "qk"}
    experts = "model.layers.0.mlp.experts"
    shapes |= {"model.layers.0.mlp.gate.weight": (3, 64), f"{experts}.down_proj": (3, 64, width)}
    config |= {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2}
    config |= {"moe_intermediate_size": width, "quantization_config": CONFIGS[case]}
    return tiny.write_model(tmp_path / "m", lambda t: edit(t, experts), shapes, **config)


EXPERTS = "layers/0/experts/gate/kernel", "layers/0/experts/up/kernel"


@pytest.mark.parametrize(
    ("case", "spelling"),
    [
        ("w4a16_asymmetric", lambda part: f".{part}"),
        ("nvfp4", lambda part: part.removeprefix("weight")),
        ("modelopt_nvfp4", lambda part: "" if part == "weight" else f"_{part}"),
        ("gptq_act_order", lambda part: f".{part}"),
    ],
)
def test_stacked_experts(tmp_path, case, spelling):
    def edit(tensors, experts):
        for name, part in recorded(case)[0].items():
            tensors[f"{experts}.gate_up_proj{spelling(name)}"] = np.stack([part] * 3)

    assert_as_recorded(decoded(write_experts(tmp_path, case, 16, edit), *EXPERTS), case)


def test_modelopt_keeps_gpt_oss_s_stacks_transposed_and_interleaved(tmp_path):
    stack, parts = "model.layers.0.mlp.experts.gate_up_proj", recorded("modelopt_nvfp4")[0]

    def edit(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            narrow = np.s_[..., :32] if "gate_up" in name else np.s_[:, :16]
            tensors[name] = (
                tensors[name] if "down_proj_bias" in name else tensors[name][narrow].copy()
            )
        count = len(tensors[stack])
        for name, part in parts.items():
            own = np.stack([part.T] * count).copy() if part.ndim else part
            tensors[stack if name == "weight" else f"{stack}_{name}"] = own

    wide, stated = families.write_case(tmp_path / "wide", "gpt_oss"), CONFIGS["modelopt_nvfp4"]
    folder = rewritten(wide, tmp_path / "m", edit, intermediate_size=16, quantization_config=stated)
    ours = decoded(folder, *EXPERTS)
    assert_as_recorded(ours.reshape(-1, 2, 16, 64).swapaxes(1, 2), "modelopt_nvfp4")


def test_a_packed_router_is_widened(tmp_path):
    def edit(tensors, experts):
        tensors[f"{experts}.gate_up_proj"] = np.ones((3, 32, 64), "f")
        parts = {name: part[:3] if part.ndim == 2 else part for name, part in own.items()}
        pack(tensors, experts.replace("experts", "gate"), parts)

    own, expected = recorded("modelopt_nvfp4")
    spec, leaves, _ = converted(write_experts(tmp_path, "modelopt_nvfp4", 16, edit))
    assert not spec.blocks
    np.testing.assert_array_equal(leaves["layers/0/router/kernel"][:, 0], expected[0])


def test_one_of_the_experts_may_be_in_its_usual_order(tmp_path):
    parts = recorded("gptq_act_order")[0]

    def edit(tensors, experts):
        for module in (f"{experts}.{i}.{own}_proj" for i in range(3) for own in ("gate", "up")):
            tensors |= {f"{module}.{name}": part for name, part in parts.items()}
        tensors[f"{experts}.0.up_proj.g_idx"] = np.sort(parts["g_idx"])

    ours = decoded(write_experts(tmp_path, "gptq_act_order", 32, edit), *EXPERTS)
    assert_as_recorded(ours[1:], "gptq_act_order")
    sorted_alone = write(tmp_path / "dense", "gptq_act_order", lambda own: own["g_idx"].sort())
    np.testing.assert_array_equal(ours[0, 32:], decoded(sorted_alone, PATH))


def changed(name, change):
    return lambda parts: parts.update({name: change(parts.get(name))})


@pytest.mark.parametrize(
    ("case", "edit", "stated", "words"),
    [
        ("awq", lambda p: p.pop("qzeros"), {}, "k_proj lacks its qzeros"),
        ("awq", lambda p: p.pop("qweight"), {}, "lacks tensor"),
        ("awq", None, {"group_size": 64}, r"scales has the shape \(2, 32\).*implies \(1, 32\)"),
        ("awq", changed("qweight", np.float32), {}, "qweight is F32, not I32"),
        ("awq", changed("weight", lambda _: np.ones((32, 64))), {}, "both packed and not"),
        ("awq", changed("bias", lambda _: np.ones(32)), {}, "unknown tensor.*bias"),
        ("gptq", None, {"checkpoint_format": "gptq_v2"}, "qzeros is off centre"),
        ("gptq", None, {"bits": 8}, "qweight has the shape"),
        ("gptq_act_order", lambda p: p.pop("g_idx"), {}, "lacks its g_idx"),
        ("gptq_act_order", changed("g_idx", lambda g: g // 2), {}, "does not fill each group"),
        ("gptq_act_order", None, {"meta": None}, "AutoGPTQ stores wrongly"),
        ("w4a16", changed("weight_shape", lambda s: s - 1), {}, "weight_shape is not"),
        ("w4a16_asymmetric", lambda p: p.pop("weight_zero_point"), {}, "lacks its weight_zero"),
        ("w4a8", changed("weight", lambda w: w * np.int8(2)), {}, "more than 4 bits"),
        ("nvfp4", lambda p: p.pop("weight_global_scale"), {}, "lacks its weight_global_scale"),
        ("nvfp4", changed("weight_global_scale", np.zeros_like), {}, "global_scale is 0"),
        ("modelopt_nvfp4", changed("pre_quant_scale", lambda _: np.ones(64)), {}, "pre_quant"),
    ],
)
def test_a_missing_or_misshapen_part_is_refused(tmp_path, case, edit, stated, words):
    with pytest.raises(CheckpointError, match=words):
        converted(write(tmp_path, case, edit, **stated))


def weights(**settings):
    return {"config_groups": {"a": {"targets": ["Linear"], "weights": settings}}}


@pytest.mark.parametrize(
    ("case", "stated", "words"),
    [
        ("awq", {"version": "GEMV"}, "GEMV.*any layout but GEMM"),
        ("awq", {"backend": "llm-awq"}, "llm-awq's layout"),
        ("awq", {"bits": 8}, "AWQ of 8 bits"),
        ("gptq", {"bits": 3}, "GPTQ of 3 bits"),
        ("gptq", {"dynamic": {".*": {"bits": 2}}}, "GPTQ of 2 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "the marlin layout"),
        ("gptq", {"pack_dtype": "int16"}, "anything but int32"),
        ("gptq", {"group_size": 8}, "no multiple of 16"),
        ("gptq", {"rotation": "hadamard"}, "rotations"),
        ("gptq", {"quant_method": "bitsandbytes"}, "read bitsandbytes"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "rotations"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse layouts"),
        ("w4a16", {"format": "marlin-24"}, "int4 as marlin-24"),
        ("w4a16", weights(num_bits=2), "integers of 2 bits"),
        ("w4a16", weights(num_bits=4, strategy="block"), "a scale for each block"),
        ("mxfp4", weights(num_bits=8, type="float", group_size=32), "MXFP8"),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
    ],
)
def test_other_variants_are_refused_from_the_config(case, stated, words):
    with pytest.raises(CheckpointError, match=f"{words}.*use the model's unquantized weights"):
        spec_of(tiny.LLAMA | {"quantization_config": CONFIGS[case] | stated})


def test_an_adapter_is_not_merged_into_packed_weights(tmp_path):
    lora = {f"{KEY}.lora_A.weight": np.ones((4, 64)), f"{KEY}.lora_B.weight": np.ones((32, 4))}
    with pytest.raises(CheckpointError, match="cannot be merged into block-quantized"):
        converted(write_adapter(write(tmp_path, "awq"), lora))


def test_int8_applies_to_the_other_matrices_and_says_so(tmp_path, caplog):
    spec = converted(write(tmp_path, "awq"), "auto", "int8")[0]
    assert {*spec.quantization.paths, *spec.blocks} == set(spec.quantizable_paths())
    assert PATH not in spec.quantization.paths
    assert "--quantization int8 applies only to" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("awq", {"quantization": "awq_marlin"}),
        ("gptq_act_order", SHARDED_XLA),
        ("w8a16_channel", {"quantization": "compressed-tensors"}),
        ("mxfp4", {}),
        ("mixed", {"quantization": "modelopt_fp4"}),
    ],
)
def test_packed_weights_are_served_exactly(tmp_path, case, options):
    folder = write_mixed(tmp_path) if case == "mixed" else write(tmp_path, case)

    def widen(tensors):
        tensors[f"{KEY}.weight"] = decoded(folder, PATH).copy()
        if case == "mixed":
            name = "model.layers.0.self_attn.v_proj.weight"
            tensors[name] = np.float32((8 * tensors[name]).astype(FP8)) / 8

    expected = scores(tiny.write_model(tmp_path / "wide", widen, num_hidden_layers=1))
    np.testing.assert_allclose(scores(folder, dtype="float32", **options), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("awq", {}),
        pytest.param("gptq_act_order", SHARDED_XLA, marks=pytest.mark.slow),
        pytest.param("nvfp4", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_an_adapter_adds_to_the_decoded_weight(tmp_path, case, options):
    folder = write(tmp_path, case)
    weight = {f"{KEY}.weight": decoded(folder, PATH).copy()}
    tuned = tiny.write_model(tmp_path / "tuned", lambda t: t.update(weight), num_hidden_layers=1)
    adapter = LoRARequest("a", 1, write_random(tuned, tuned))
    llm = tiny.start(folder, dtype="float32", enable_lora=True, **options)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, logprobs=0)
    (result,) = llm.generate(cases.TINY_PROMPT, params, lora_request=adapter)
    np.testing.assert_allclose(cases.logprobs_of(result)[:-1], scores(tuned), atol=2e-4)
