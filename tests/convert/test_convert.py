import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cases
import tiny
from jaxinfer import CheckpointError, SamplingParams
from jaxinfer_convert import source, store
from jaxinfer_convert.locate import convert_model, open_model
from serving import run_cli

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
REPLICATED = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "all"), jax.P())


def convert(folder, dtype="auto"):
    convert_model(str(folder), folder.with_name("out"), None, None, dtype)
    return store.Checkpoint.open(folder.with_name("out"))


def read(checkpoint, name):
    return np.asarray(checkpoint.restore({name: REPLICATED})[name])


def test_a_checkpoint_is_self_contained_and_can_move(tmp_path, tiny_llm):
    folder = tiny.write_model(tmp_path / "model")
    (folder / "generation_config.json").write_text(
        '{"eos_token_id": [5, 6, 999], "do_sample": false}'
    )
    result = run_cli("convert", folder, tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert "no token [999]" in result.stderr
    shutil.rmtree(folder)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert [path.name for path in tmp_path.iterdir()] == ["moved"]
    assert store.Checkpoint.open(moved).manifest.eos_token_ids == (5, 6, tiny.EOS)
    llm, messages = tiny.start(moved), [{"role": "user", "content": "Hi"}]
    params = llm.get_default_sampling_params()
    assert params.temperature == 0
    params.ignore_eos = True
    assert llm.chat(messages, params)[0].outputs == tiny_llm.chat(messages, params)[0].outputs


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_shards_are_read_and_their_type_is_kept(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(store, "BATCH_BYTES", 50_000)
    folder = tiny.write_model(tmp_path / "model")
    tensors = {k: v.astype(dtype) for k, v in load_file(folder / source.WEIGHTS).items()}
    (folder / source.WEIGHTS).unlink()
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
    (folder / source.WEIGHT_INDEX).write_text(json.dumps({"weight_map": files}))
    kernel = read(convert(folder), "layers/1/mlp/up/kernel")
    assert kernel.dtype == dtype
    np.testing.assert_array_equal(kernel, tensors["model.layers.1.mlp.up_proj.weight"].T)


def test_a_host_of_a_cluster_writes_the_same_with_no_other_host(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "BATCH_BYTES", 50_000)
    alone = convert(tiny.write_model(tmp_path / "alone/model"), "bfloat16")
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: 2)  # a collective would now fail
        joined = convert(tiny.write_model(tmp_path / "joined/model"), "bfloat16")
    names = list(alone.spec.parameters())
    assert joined.manifest == alone.manifest
    jax.tree.map(np.testing.assert_array_equal, joined.read(names), alone.read(names))


def test_each_parameter_keeps_its_own_dtype(tmp_path):
    wide = NORM, HEAD, "model.layers.1.self_attn.k_proj.weight"

    def narrow(tensors):
        tensors.update(
            {k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items() if k not in wide}
        )

    folder = tiny.write_model(tmp_path / "model", narrow)
    checkpoint, tensors = convert(folder), load_file(folder / source.WEIGHTS)
    assert read(checkpoint, "embed/embedding").dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(read(checkpoint, "final_norm/scale"), tensors[NORM])
    np.testing.assert_array_equal(
        read(checkpoint, "layers/1/attention/key/kernel"), tensors[wide[2]].T
    )

    def kv_dtype(router):
        return router.engines[0].executor.info.cache_layout.pools[0].page_format.backend.kv_dtype

    def served(**options):
        llm = tiny.start(checkpoint.path, **options)
        weights = llm._client.call(lambda router: router.engines[0].executor.state["head"])
        formats = weights["head/kernel"].format, llm._client.call(kv_dtype)
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, logprobs=0)
        return formats, cases.logprobs_of(llm.generate(cases.TINY_PROMPT, params)[0])[:-1]

    (mixed, logprobs), (exact, expected) = served(), served(dtype="float32")
    assert (mixed, exact) == (("float32", "bfloat16"), ("float32", "float32"))
    np.testing.assert_allclose(logprobs, expected, atol=0.1)


@pytest.mark.parametrize(("offset", "tied"), [(None, True), (0, True), (1, False)])
def test_a_stored_head_that_differs_is_used(tmp_path, caplog, offset, tied):
    def store_head(tensors):
        if offset is not None:
            tensors[HEAD] = tensors[EMBEDDING] + offset

    checkpoint = convert(tiny.write_model(tmp_path / "m", store_head, tie_word_embeddings=True))
    assert checkpoint.spec.tied_head == tied
    assert ("differs" in caplog.text) != tied
    if not tied:
        embedding = read(checkpoint, "embed/embedding")
        np.testing.assert_array_equal(read(checkpoint, "head/kernel"), embedding.T + 1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "mamba"}, "model_type.*mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "unquantized"),
        ({"eos_token_id": "end"}, "eos_token_id"),
        ({"edit": lambda tensors: tensors.pop(NORM)}, f"lacks tensor {NORM}"),
        ({"edit": lambda tensors: tensors.update(extra=tensors[NORM])}, "unknown tensor extra"),
        ({"edit": lambda tensors: tensors.update({NORM: np.ones(3, "f")})}, r"shape \(3,\)"),
        ({"edit": lambda tensors: tensors.update({NORM: np.ones(64, "b")})}, "I8"),
    ],
)
def test_the_converter_never_guesses(tmp_path, settings, words):
    with pytest.raises(CheckpointError, match=words):
        convert(tiny.write_model(tmp_path / "model", **settings))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (source.WEIGHTS, lambda data: data[:-10], "cut off"),
        (source.WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (source.WEIGHTS, None, "save_pretrained"),
        ("config.json", lambda data: data[:-3], "not valid JSON"),
        ("config.json", None, "no config.json"),
        ("tokenizer.json", lambda data: data[:500], "tokenizer.json is not valid JSON"),
        ("tokenizer_config.json", lambda _: b"", "tokenizer_config.json is not valid JSON"),
        ("tokenizer.json", None, "no tokenizer.json"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, damage, words):
    file = tiny.write_model(tmp_path / "model") / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(CheckpointError, match=words):
        convert(file.parent)
    assert not (tmp_path / "out").exists()


def test_the_command_prints_no_traceback_and_overwrites_nothing(tmp_path, tiny_folder):
    (tmp_path / "precious").write_text("keep")
    result = run_cli("convert", tiny_folder, tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith(f"jaxinfer: error: {tmp_path} already exists")
    assert (tmp_path / "precious").read_text() == "keep"


def test_a_full_disk_is_found_first(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(CheckpointError, match="GB free"):
        convert(tiny.write_model(tmp_path / "model"))


def test_an_interrupted_conversion_leaves_nothing(tmp_path, monkeypatch):
    real_read = source.StoredTensor.read

    def read_until_head(tensor):
        if tensor.name == HEAD:
            raise KeyboardInterrupt
        return real_read(tensor)

    monkeypatch.setattr(store, "BATCH_BYTES", 100_000)
    monkeypatch.setattr(source.StoredTensor, "read", read_until_head)
    with pytest.raises(KeyboardInterrupt):
        convert(tiny.write_model(tmp_path / "model"))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_cache_follows_the_contents_and_is_safe_in_parallel(tmp_path):
    folder = tiny.write_model(tmp_path / "model")

    def cached(_=None):
        return open_model(str(folder), download_dir=tmp_path / "cache")

    first, second = ThreadPoolExecutor(2).map(cached, range(2))
    assert first == second
    tiny.write_model(folder, lambda tensors: tensors.update({NORM: tensors[NORM] * 2}))
    changed = read(cached(), "final_norm/scale")
    np.testing.assert_array_equal(changed, 2 * read(first, "final_norm/scale"))


def test_a_newer_or_damaged_checkpoint_is_refused(tmp_path):
    checkpoint = convert(tiny.write_model(tmp_path / "model"))
    for file in (checkpoint.path / "params").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(CheckpointError, match="convert the model again"):
        read(checkpoint, "head/kernel")
    (checkpoint.path / store.MANIFEST).write_text('{"format_version": 99}')
    with pytest.raises(CheckpointError, match="Upgrade jaxinfer"):
        open_model(str(checkpoint.path))
