"""How GGUF files are found and cached, and how bad ones are refused."""

import json
import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tiny
from converting import assert_converts_alike
from gguf_files import Contents, write_case
from jaxinfer import CheckpointError
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer_convert import cache
from jaxinfer_convert.gguf import names
from jaxinfer_convert.gguf.finding import find_gguf
from jaxinfer_convert.gguf.header import read_header
from jaxinfer_convert.locate import convert_model, open_model, read_architecture
from serving import run_cli

Type = gguf.GGMLQuantizationType


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Contents.read(write_case(tmp_path_factory.mktemp("gguf"), "yarn"))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / "cache"))


def write_split(contents, folder):
    contents.write(folder / "tiny-F32.gguf", split_max_tensors=8)
    return sorted(folder.iterdir())


def assert_refused(file, words):
    """By every command, and before anything is written."""
    out = cache.cache_root().with_name("new") / "out"
    for command in (
        lambda: convert_model(str(file), out, None, None, "auto"),
        lambda: open_model(str(file)),
        lambda: read_architecture(str(file), None, None),
    ):
        with pytest.raises(CheckpointError) as refusal:
            command()
        assert words in str(refusal.value)
        assert str(file.parent) in str(refusal.value)
    assert not out.parent.exists()
    assert not cache.cache_root().exists()


def test_a_split_file_is_named_by_any_shard_or_by_its_folder(llama, tmp_path):
    shards, whole = write_split(llama, tmp_path / "split"), llama.write(tmp_path / "whole.gguf")
    assert len(shards) == 3
    for name in (shards[1], tmp_path / "split"):
        assert_converts_alike(name, whole)


def test_a_file_needs_no_suffix(llama, tmp_path):
    assert_converts_alike(llama.write(tmp_path / "sha256-0a1b"), llama.write(tmp_path / "a.gguf"))


def test_a_folder_s_safetensors_go_before_its_gguf(llama, tmp_path):
    llama.write(tiny.write_model(tmp_path / "both") / "a.gguf")
    assert find_gguf(str(tmp_path / "both"), None, None) is None


def test_a_folder_of_several_models_is_refused_with_their_names(llama, tmp_path):
    for name in ("a-Q8_0.gguf", "a-F32.gguf"):
        llama.write(tmp_path / "two" / name)
    assert_refused(tmp_path / "two", "a-F32.gguf, a-Q8_0.gguf. Name one")


def test_a_revision_is_refused(llama, tmp_path):
    with pytest.raises(CheckpointError, match="--revision is for hub ids"):
        open_model(str(llama.write(tmp_path / "a.gguf")), "main")


def test_missing_renamed_and_foreign_shards_are_refused(llama, tmp_path):
    first, second, third = write_split(llama, tmp_path / "split")
    alone = second.rename(second.with_name("alone.gguf"))
    assert_refused(first, f"{second} is missing")
    assert_refused(alone, "`split.count` 3")
    second.write_bytes(third.read_bytes())
    assert_refused(first, "is named as shard 2 of 3")
    longer = llama.changed(tensors={"extra": np.ones(4, np.float32)})
    second.write_bytes(write_split(longer, tmp_path / "other")[1].read_bytes())
    assert_refused(first, "are not of one model")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda data: b"", "is cut off"),
        (lambda data: data[:1000], "is cut off"),
        (lambda data: data[:-1], "is cut off: it has"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html>" + data, "is not GGUF"),
        (lambda data: data[:4] + b"\1\0\0\0" + data[8:], "is of GGUF version 1"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "is big-endian"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "the limits are"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "limit of 128 MiB"),
    ],
)
def test_a_bad_download_is_refused(llama, tmp_path, edit, words):
    file = llama.write(tmp_path / "a.gguf")
    file.write_bytes(edit(file.read_bytes()))
    assert_refused(file, words)


def test_a_missing_file_is_refused(tmp_path):
    assert_refused(tmp_path / "typo.gguf", "typo.gguf is missing")


def test_a_cut_off_projector_is_refused(tmp_path):
    file = write_case(tmp_path / "model", "idefics3")
    projector = file.with_name("mmproj-F32.gguf")
    assert_refused(projector, "this is a projector")
    projector.write_bytes(projector.read_bytes()[:-99])
    assert_refused(file, "mmproj-F32.gguf is cut off")


@pytest.mark.parametrize("kind", ["Q4_1", "Q2_K", "Q3_K", "IQ4_NL", "IQ2_XXS", "MXFP4", "I32"])
def test_any_other_type_is_refused_by_name(tmp_path, kind):
    block, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    data = np.zeros((512, 256 // block * size), np.uint8), Type[kind]
    contents = Contents.read(write_case(tmp_path / "plain", "llama"))
    file = contents.changed(tensors={"blk.1.ffn_up.weight": data}).write(tmp_path / "a.gguf")
    assert_refused(file, f"blk.1.ffn_up.weight is {kind}, and jaxinfer reads F32")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "falcon"),
        ("general.type", "adapter"),
        ("llama.block_count", 100_000),
        ("llama.context_length", None),
        ("llama.attention.causal", False),
        ("llama.attention.scale", 0.5),
        ("llama.attention.value_length", 8),
        ("llama.attention.head_count", [4, 2]),
        ("llama.pooling_type", 1),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.scaling.type", "new"),
        ("llama.rope.scaling.attn_factor", 2.0),
        ("llama.something_new", 1),
        ("prism.hadamard.version", 1),
        ("tokenizer.chat_template", 1),
        ("tokenizer.ggml.model", "bert"),
        ("tokenizer.ggml.pre", "falcon"),
        ("tokenizer.ggml.pre", None),
        ("tokenizer.ggml.merges", ["no such"]),
        ("tokenizer.ggml.eos_token_id", 999),
        ("tokenizer.ggml.token_type", [1, 1]),
        ("tokenizer.ggml.normalizer.lowercase", True),
    ],
)
def test_metadata_that_is_not_followed_is_refused_by_name(llama, tmp_path, key, value):
    assert_refused(llama.changed({key: value}).write(tmp_path / "a.gguf"), f"`{key}` is")


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("blk.0.attn_q_norm.weight", (16,), "has the unknown tensor blk.0.attn_q_norm.weight"),
        ("blk.2.attn_norm.weight", (64,), "has the unknown tensor blk.2.attn_norm.weight"),
        ("blk.1.attn_v.weight", None, "lacks the tensor blk.1.attn_v.weight"),
        ("blk.1.ffn_up.weight", (64, 90), "blk.1.ffn_up.weight of shape (64, 90)"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(llama, tmp_path, name, shape, words):
    changed = llama.changed(tensors={name: shape and np.ones(shape, np.float32)})
    assert_refused(changed.write(tmp_path / "a.gguf"), words)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Files, each with the end of its header."""
    cases, folder = (
        ("yarn", "gemma4_e2b", "qwen3_5", "deepseek_v3"),
        tmp_path_factory.mktemp("gguf"),
    )
    files = [write_case(folder / case, case) for case in cases]
    files.append(files[2].with_name("mmproj-F32.gguf"))
    return [(file, min(t.offset for t in read_header(file).tensors.values())) for file in files]


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=80)
@given(st.randoms(use_true_random=True))
def test_damage_to_a_header_is_refused_or_leaves_a_whole_model(samples, tmp_path, draw):
    file, end = draw.choice(samples)
    whole, is_cut = file.read_bytes(), draw.random() < 0.15
    data = bytearray(
        whole[: draw.randrange(draw.choice([end, len(whole) - 32]))] if is_cut else whole
    )
    for _ in range(0 if is_cut else draw.randint(1, 2)):
        data[draw.randrange(draw.choice([end, 1500]))] = draw.choice(
            [0, 1, 255, draw.randrange(256)]
        )
    file.write_bytes(data)
    try:
        model = find_gguf(str(file.parent), None, None).preview()
        assert not is_cut
        for tensor in model.tensors.values():
            assert tensor.read().shape == tensor.shape
        for name, values in model.assets.items():
            (tmp_path / name).write_text(json.dumps(values))
        load_tokenizer(tmp_path)
    except CheckpointError as error:
        assert str(file.parent) in str(error)
    finally:
        file.write_bytes(whole)


def test_a_warm_start_reads_nothing_of_the_file(llama, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cache, "SETTLED_SECONDS", -1)
    own = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.1, "mirostat": 2}
    sampled = llama.changed({f"general.sampling.{key}": value for key, value in own.items()})
    file = sampled.write(tmp_path / "a.gguf")
    first = open_model(str(file))
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1}
    assert (first.manifest.generation, first.manifest.eos_token_ids) == (defaults, (tiny.EOS,))
    assert "mirostat=2, which jaxinfer does not follow" in caplog.text
    with monkeypatch.context() as patched:
        patched.delattr("hashlib.file_digest")
        patched.delattr("jaxinfer_convert.gguf.model.read_header")
        assert open_model(str(file)).path == first.path
    llama.write(file)
    assert find_gguf(str(file), None, None).key()[:24] not in first.path.name


@pytest.mark.slow
def test_convert_takes_a_file_and_a_warm_start_imports_no_gguf(llama, tmp_path):
    file = llama.quantized().write(tmp_path / "a.gguf")
    assert run_cli("convert", file, tmp_path / "out").returncode == 0
    script = (
        "import sys; from jaxinfer_convert.locate import open_model; "
        "open_model(sys.argv[1]); print('gguf' in sys.modules)"
    )
    command = [sys.executable, "-c", script, file]
    runs = [subprocess.check_output(command, env=os.environ, text=True) for _ in range(2)]
    assert runs == ["True\n", "False\n"]


REPOSITORY = [
    "README.md",
    "Qwen3-8B-Q4_K_M.gguf",
    "Qwen3-8B-UD-Q4_K_XL.gguf",
    "Qwen3-8B-F16.gguf",
    "mtp-Qwen3-8B-F16.gguf",
    "mmproj-Q8_0.gguf",
    "mmproj-F16.gguf",
    "BF16/Qwen3-8B-BF16-00001-of-00002.gguf",
    "BF16/Qwen3-8B-BF16-00002-of-00002.gguf",
    "imatrix.gguf",
]


@pytest.mark.parametrize(
    ("quant", "index"), [("q4_k_m", 1), ("Q4_K_XL", 2), ("F16", 3), ("BF16", 7), (REPOSITORY[2], 2)]
)
def test_a_quantization_picks_its_file(quant, index):
    assert names.with_quant("a/b", quant, REPOSITORY) == REPOSITORY[index]
    assert names.projector_for(REPOSITORY[index], REPOSITORY) == "mmproj-F16.gguf"


@pytest.mark.parametrize(
    ("quant", "words"), [("Q4_K", "Choose from"), ("Q8_0", "Choose from"), ("8B", "several files")]
)
def test_a_quantization_that_picks_no_one_file_is_refused(quant, words):
    with pytest.raises(CheckpointError, match=f"{words}.*Qwen3-8B-Q4_K_M.gguf"):
        names.with_quant("a/b", quant, REPOSITORY)


def test_among_other_models_a_projector_must_be_named_after_its_own(caplog):
    llava, llama = "llava-v1.5-7b-Q4_K_M.gguf", "llama-2-7b.Q4_K_M.gguf"
    projector = "llava-v1.5-7b-mmproj-model-f16.gguf"
    assert names.projector_for(llava, [llava, llama, projector]) == projector
    assert names.projector_for(llama, [llava, llama, projector]) is None
    assert names.projector_for(llama, [llama, projector]) is None
    assert names.projector_for(llava, [llava, "mmproj-model-f16.gguf"]) == "mmproj-model-f16.gguf"
    assert names.projector_for(llava, [llava, llama, "mmproj-model-f16.gguf"]) is None
    assert "as mmproj-llava-v1.5-7b-Q4_K_M.gguf" in caplog.text
