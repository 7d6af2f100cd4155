"""A GGUF file converts to the model that it was made from, with no weight rounded again."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from msgspec import to_builtins
from safetensors.numpy import load_file

import drawing
import gguf_files
import tiny
from converting import converted
from gguf_files import QUANTS, Contents, random_blocks, source_of, write_case
from jaxinfer import RequestError, SamplingParams
from jaxinfer.model.rope import frequencies
from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.gguf import views
from jaxinfer_convert.gguf.architectures import ARCHITECTURES
from jaxinfer_convert.gguf.header import read_header
from jaxinfer_convert.locate import open_model, read_architecture
from jaxinfer_convert.spec import RopeSpec
from scoring import SHARDED_XLA, scores

CASES = sorted(gguf_files.recorded())
QUICK = "llama", "phi3", "gpt2", "gemma4_e2b", "gemma4_experts", "qwen3_5", "deepseek_v3"
FUSED = [case for case in CASES if "model-F32.fused" in gguf_files.recorded()[case]]


def described(spec):
    """With each rope as its frequencies, which is all that a file keeps of Llama 3's."""

    def flat(value, path):
        if isinstance(value, dict) and "theta" in value:
            rope = RopeSpec(**value)
            value = [rope.amplitude, *(frequencies(rope, n).tolist() for n in (8, spec.context))]
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            return {path: value}
        return {k: v for key, own in value.items() for k, v in flat(own, f"{path}/{key}").items()}

    return flat(to_builtins(spec), "")


def assert_same_model(file, source):
    (spec, ours, _), (expected_spec, theirs, _) = converted(file), converted(source)
    assert described(spec) == {
        path: pytest.approx(value, rel=1e-6) if isinstance(value, float) else value
        for path, value in described(expected_spec).items()
    }
    assert list(ours) == list(theirs)
    for path, array in theirs.items():
        atol = 2e-7 if path.endswith("a_log") else 0  # a file has -exp(A_log)
        np.testing.assert_allclose(ours[path], array, 0, atol, err_msg=path)


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_s_file_converts_as_its_source_does(tmp_path, case):
    assert_same_model(write_case(tmp_path / "gguf", case), source_of(tmp_path / "source", case))


@pytest.mark.parametrize("case", FUSED)
def test_projections_may_be_fused(tmp_path, case):
    file = write_case(tmp_path / "gguf", case, "model-F32.fused")
    assert_same_model(file, source_of(tmp_path / "source", case))


def test_every_architecture_has_a_recording(tmp_path):
    headers = (read_header(write_case(tmp_path / case, case)) for case in CASES)
    assert {header.values["general.architecture"] for header in headers} == set(ARCHITECTURES)


def test_deepseek_may_have_one_tensor_for_keys_and_values(tmp_path):
    new = Contents.read(write_case(tmp_path / "new", "deepseek_v3"))
    values, tensors = {}, {}
    for name in ("key", "value"):
        key = f"deepseek2.attention.{name}_length"
        values |= {key: new.values[f"{key}_mla"], f"{key}_mla": None}
    for start in ("blk.0.attn_", "blk.1.attn_"):
        key, value = new.tensors[f"{start}k_b.weight"], new.tensors[f"{start}v_b.weight"]
        both = np.concatenate([key.swapaxes(1, 2), value], 1).reshape(-1, value.shape[-1])
        tensors |= {
            f"{start}kv_b.weight": both,
            f"{start}k_b.weight": None,
            f"{start}v_b.weight": None,
        }
    old = new.changed(values, tensors).write(tmp_path / "old.gguf")
    assert_same_model(old, source_of(tmp_path / "source", "deepseek_v3"))


def test_layers_for_multi_token_prediction_are_left_out(tmp_path):
    plain = write_case(tmp_path / "plain", "glm4_moe")
    values = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    extra = {"blk.2.nextn.enorm.weight": np.ones(64, np.float32)}
    assert_same_model(Contents.read(plain).changed(values, extra).write(tmp_path / "a.gguf"), plain)


@pytest.mark.parametrize(("case", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemma_scales_its_queries_by_its_width(tmp_path, case, layers):
    small = Contents.read(write_case(tmp_path / "small", case))
    first = {name: t for name, t in small.tensors.items() if name.startswith("blk.0.")}
    tensors = {n.replace(".0.", f".{i}."): t for n, t in first.items() for i in range(layers)}
    file = small.changed({f"{case}.block_count": layers}, tensors).write(tmp_path / "a.gguf")
    assert read_architecture(str(file), None, None).attentions[0].scale == (64 / 4) ** -0.5


@pytest.mark.parametrize("kind", QUANTS)
def test_blocks_decode_as_in_the_gguf_package(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(views, "UNPACKED_AT_ONCE", 3 * 768)
    data = random_blocks(kind, (10, 768))
    file = Contents({"general.architecture": "llama"}, {"matrix": data}).write(tmp_path / "a.gguf")
    entry, expected = read_header(file).tensors["matrix"], gguf.quants.dequantize(*data)
    rows, runs = np.array([7, 1, 4, 5]), np.arange(768).reshape(-1, 64)
    for columns in (None, runs[[9, 4, 5, 10]].ravel(), runs[4:8].ravel()):
        wanted = expected[rows] if columns is None else expected[rows][:, columns]
        tensor = views.View(entry, 768, rows, columns).tensor("matrix", wanted.shape)
        decoded = tensor.read_blocks().decode(tensor.format)
        np.testing.assert_array_equal(decoded.view(np.uint32), wanted.view(np.uint32))


@pytest.mark.parametrize(
    "case",
    [case if case in QUICK else pytest.param(case, marks=pytest.mark.slow) for case in CASES],
)
def test_mixed_types_stay_packed_and_keep_their_values(tmp_path, case):
    contents = Contents.read(write_case(tmp_path / "plain", case)).quantized()
    packed = contents.write(tmp_path / "packed.gguf")
    spec, ours, _ = converted(packed)
    _, expected, _ = converted(contents.dequantized().write(tmp_path / "wide.gguf"))
    assert read_architecture(str(packed), None, None).blocks == spec.blocks
    for path, wanted in expected.items():
        found = ours[path]
        if fmt := spec.blocks.get(path):
            found = Blocks.from_leaves(fmt, ours, path).decode(fmt)
            found = found if path.endswith("/embedding") else found.swapaxes(-1, -2)
        np.testing.assert_array_equal(found, wanted, err_msg=path)
    stored = spec.text_parameters()
    widened = {
        path.split("/", 2)[2]
        for path in set(spec.quantizable_paths()) - set(spec.blocks)
        if stored[path].outputs_first[-1].size % 32 == 0
    }
    # The first is transposed in the file. The second has heads of less than a block.
    exceptions = {"deepseek_v3": {"attention/key/kernel"}, "qwen3_5_text": {"delta/out/kernel"}}
    assert widened <= exceptions.get(case, set())


def test_a_checkpoint_is_about_as_large_as_its_file(tmp_path):
    contents = Contents.read(write_case(tmp_path / "plain", "llama"))
    for kind in QUANTS:
        file = contents.quantized([kind]).write(tmp_path / f"{kind}.gguf")
        size = sum(array.nbytes for array in converted(file)[1].values())
        assert size < 1.07 * file.stat().st_size


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_keep_their_type(tmp_path, dtype):
    plain = write_case(tmp_path / "plain", "llama")
    contents, kind = (
        Contents.read(plain),
        gguf.GGMLQuantizationType["F16" if dtype == np.float16 else "BF16"],
    )
    narrow = {
        n: (t.astype(dtype).view(np.uint8), kind) for n, t in contents.tensors.items() if t.ndim > 1
    }
    file = contents.changed(tensors=narrow).write(tmp_path / "a.gguf")
    (spec, ours, _), (_, expected, _) = converted(file), converted(plain)
    assert spec.dtype == read_architecture(str(file), None, None).dtype == np.dtype(dtype).name
    for path, array in expected.items():
        np.testing.assert_array_equal(np.float32(ours[path]), array)


def write_llava(tmp_path, **changes):
    """Its projector is named as llama.cpp's script for LLaVA names it."""
    recipe = json.loads(gguf_files.recorded()["yarn"]["source.json"])
    tower = drawing.CONFIGS["llava"]["vision_config"]
    config = drawing.CONFIGS["llava"] | {"text_config": recipe["config"]}
    hidden, inner, patch = tower["hidden_size"], tower["intermediate_size"], tower["patch_size"]
    modules = {
        "mm.0": ("multi_modal_projector.linear_1", 64, hidden),
        "mm.2": ("multi_modal_projector.linear_2", 64, 64),
        "v.pre_ln": ("vision_tower.pre_layrnorm", hidden),
    }
    in_layer = {
        **{f"attn_{x}": (f"self_attn.{x}_proj", hidden, hidden) for x in ("q", "k", "v", "out")},
        **{f"ln{x}": (f"layer_norm{x}", hidden) for x in "12"},
        "ffn_down": ("mlp.fc1", inner, hidden),
        "ffn_up": ("mlp.fc2", hidden, inner),
    }
    for layer in range(tower["num_hidden_layers"] - 1):
        for theirs, (name, *shape) in in_layer.items():
            modules[f"v.blk.{layer}.{theirs}"] = (
                f"vision_tower.encoder.layers.{layer}.{name}",
                *shape,
            )
    start, places = "vision_tower.embeddings", (tower["image_size"] // patch) ** 2 + 1
    named = {
        "v.class_embd": (f"{start}.class_embedding", hidden),
        "v.patch_embd.weight": (f"{start}.patch_embedding.weight", hidden, 3, patch, patch),
        "v.position_embd.weight": (f"{start}.position_embedding.weight", places, hidden),
    }
    for theirs, (name, *shape) in modules.items():
        named[f"{theirs}.weight"] = f"{name}.weight", *shape
        named[f"{theirs}.bias"] = f"{name}.bias", shape[0]
    shapes = recipe["shapes"] | {name: shape for name, *shape in named.values()}
    source = gguf_files.write_source(tmp_path / "source", config, shapes)
    tensors = load_file(source / "model.safetensors")
    values = {
        "general.architecture": "clip",
        "clip.has_llava_projector": True,
        "clip.use_gelu": False,
        "clip.vision.image_size": tower["image_size"],
        "clip.vision.patch_size": patch,
        "clip.vision.embedding_length": hidden,
        "clip.vision.feed_forward_length": inner,
        "clip.vision.projection_dim": 768,
        "clip.vision.attention.head_count": tower["num_attention_heads"],
        "clip.vision.attention.layer_norm_epsilon": 1e-5,
        "clip.vision.block_count": tower["num_hidden_layers"] - 1,
        "clip.vision.image_mean": [0.5] * 3,
        "clip.vision.image_std": [0.5] * 3,
    }
    projector = Contents(values | changes, {k: tensors[name] for k, (name, *_) in named.items()})
    projector.write(tmp_path / "gguf/mmproj-model-f16.gguf")
    text = Contents.read(write_case(tmp_path / "text", "yarn"))
    vocabulary = {
        "tokenizer.ggml.tokens": [*text.values["tokenizer.ggml.tokens"], "<image>"],
        "tokenizer.ggml.token_type": [*text.values["tokenizer.ggml.token_type"], 3],
        "tokenizer.chat_template": drawing.TEMPLATE,
    }
    return text.changed(vocabulary).write(tmp_path / "gguf/llava-v1.5-F32.gguf"), source


def test_llava_has_the_tower_of_its_projector_file(tmp_path):
    assert_same_model(*write_llava(tmp_path))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"clip.projector_type": "gemma3"}, "is of the type gemma3"),
        ({"clip.vision.image_grid_pinpoints": [32, 64]}, "is not LLaVA 1.5's"),
        ({"clip.projector_type": "qwen3vl_merger"}, "is for another model"),
    ],
)
def test_a_projector_that_cannot_be_run_is_named_and_left_out(tmp_path, caplog, changes, words):
    assert converted(write_llava(tmp_path, **changes)[0])[0].vision is None
    assert f"mmproj-model-f16.gguf {words}" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llava", "idefics3", "qwen3_vl"])
def test_an_image_gets_the_reply_of_the_source(tmp_path, case):
    if case == "llava":
        file, source = write_llava(tmp_path)
    else:
        file, source = write_case(tmp_path / "gguf", case), source_of(tmp_path / "source", case)
    options = (
        {"mm_processor_kwargs": {"min_pixels": 256, "max_pixels": 5000}} if "qwen" in case else {}
    )
    options["chat_template"] = json.loads((source / "chat_template.json").read_text())[
        "chat_template"
    ]
    messages = drawing.ask(drawing.sketch(32, 32), detail="low")
    params = SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    ours, theirs = (tiny.start(str(x), **options).chat(messages, params)[0] for x in (file, source))
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert ours.outputs[0] == theirs.outputs[0]


@pytest.mark.slow
def test_an_image_is_refused_where_the_projector_is_left_out(tmp_path):
    llm = tiny.start(str(write_llava(tmp_path, **{"clip.projector_type": "gemma3"})[0]))
    with pytest.raises(RequestError, match="vision tower"):
        llm.chat(drawing.ask(drawing.sketch(32, 32)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["llama", "gpt2", "mixtral", "qwen3_5", "deepseek_v3", "gemma4_e2b"]
)
def test_packed_weights_score_as_their_values_do(tmp_path, case):
    contents = Contents.read(write_case(tmp_path / "plain", case)).quantized()
    packed = str(contents.write(tmp_path / "packed.gguf"))
    assert open_model(packed).spec.blocks
    wide = str(contents.dequantized().write(tmp_path / "wide.gguf"))
    options = SHARDED_XLA | {"dtype": "float32"}
    np.testing.assert_allclose(scores(packed, **options), scores(wide, **options), atol=2e-3)
