"""--hf-overrides against the same model with an edited config.json, and the cache under both."""

import json
import logging
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import families
import tiny
from converting import converted, edit_json, write_adapter
from gguf_files import Contents, write_case
from jaxinfer import CheckpointError
from jaxinfer_convert import cache
from jaxinfer_convert.config import Config
from jaxinfer_convert.dummy import open_dummy
from jaxinfer_convert.families import find_family
from jaxinfer_convert.locate import open_model, read_architecture
from jaxinfer_convert.overrides import Overrides, effects
from jaxinfer_convert.overrides.editing import edited

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
OLD = {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}}
NEW = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / "cache"))


def entries():
    return [path for path in cache.cache_root().glob("checkpoints/*") if path.is_dir()]


def opened(model, tokenizer=None, **overrides):
    return open_model(str(model), overrides=Overrides(overrides, tokenizer))


def spec_of(values, overrides=None):
    config = edited(Config(values, "config.json"), overrides or {})
    return find_family(config).read_spec(config)


@pytest.mark.parametrize("layout", [OLD, NEW])
@pytest.mark.parametrize(
    ("overrides", "meaning"),
    [
        ({"rope_scaling": YARN}, {"rope_theta": 5e5, "rope_scaling": YARN}),
        ({"rope_parameters": YARN}, {"rope_theta": 5e5, "rope_scaling": YARN}),
        ({"text_config": {"rope_parameters": YARN}}, {"rope_theta": 5e5, "rope_scaling": YARN}),
        ({"rope_parameters": YARN | {"rope_theta": 9}}, {"rope_theta": 9, "rope_scaling": YARN}),
        ({"rope_theta": 9}, OLD | {"rope_theta": 9}),
        ({"rope_scaling": None}, {"rope_theta": 5e5}),
        ({"rope_scaling": {"factor": 3}}, OLD | {"rope_scaling": {"type": "linear", "factor": 3}}),
    ],
)
def test_a_rope_is_overridden_in_either_layout(layout, overrides, meaning):
    assert spec_of(tiny.LLAMA | layout, overrides) == spec_of(tiny.LLAMA | meaning)


def test_a_plain_rope_is_for_the_layers_that_see_the_whole_context():
    near, far = {"rope_theta": 100}, {"rope_theta": 9000}
    gemma = tiny.LLAMA | {"model_type": "gemma3_text", "architectures": None}
    gemma["layer_types"] = ["sliding_attention", "full_attention"]
    old = gemma | far | {"rope_local_base_freq": 100}
    new = gemma | {"rope_parameters": {"sliding_attention": near, "full_attention": far}}
    for values in (old, new):
        for rope in (YARN, {"full_attention": YARN}):
            assert spec_of(values, {"rope_parameters": rope}) == spec_of(
                old | {"rope_scaling": YARN}
            )


# Gemma 4's configs here leave their two ropes out.
@pytest.mark.parametrize("name", [name for name in families.PUBLISHED if "gemma-4" not in name])
def test_each_published_model_takes_yarn_and_fewer_layers(name):
    values = families.PUBLISHED[name].config
    plain, scaled = spec_of(values), spec_of(values, {"rope_parameters": YARN | {"factor": 64}})
    assert not effects.of_the_weights(Config(values, name), {"rope_parameters": YARN})
    for before, after in zip(plain.attentions, scaled.attentions, strict=True):
        if before.rope and not getattr(before, "window", 0):
            assert (after.rope.kind, after.rope.factor) == ("yarn", 64)
            assert (after.rope.theta, after.rope.dims) == (before.rope.theta, before.rope.dims)
    count = len(plain.layers) - 1
    assert len(spec_of(values, {"num_hidden_layers": count}).layers) == count


def test_overrides_that_keep_the_weights_share_their_entry(tmp_path):
    folder = tiny.write_model(tmp_path / "model", model_type="mistral", architectures=None)
    overrides = {
        "rope_scaling": YARN,
        "sliding_window": 8,
        "max_position_embeddings": 1024,
        "eos_token_id": [5, 6],
    }
    changed, plain = opened(folder, **overrides), opened(folder)
    assert [changed.path] == [plain.path] == entries()
    assert (plain.spec, plain.manifest.eos_token_ids) == (converted(folder)[0], (tiny.EOS,))
    assert opened(plain.path, **overrides).manifest == changed.manifest
    with pytest.raises(CheckpointError, match="cannot change num_hidden_layers"):
        opened(plain.path, num_hidden_layers=1, rope_theta=5)
    edit_json(folder / "config.json", **overrides)
    assert (changed.spec, changed.manifest.eos_token_ids) == (converted(folder)[0], (5, 6))


@pytest.mark.slow
def test_what_the_tensors_decided_is_kept(tmp_path):
    base = tiny.write_model(tmp_path / "base")
    edit_json(base / "config.json", tie_word_embeddings=True)  # over a head of its own
    adapter = write_adapter(tmp_path / "adapter", base_model_name_or_path=str(base))
    spec = open_model(str(adapter), as_int4=True, overrides=Overrides({"rope_theta": 9})).spec
    assert (spec.tied_head, bool(spec.blocks), spec.attentions[1].rope.theta) == (False, True, 9)


def test_a_model_that_needs_an_override_has_one_entry_for_it(tmp_path):
    folder = tiny.write_model(tmp_path / "model", architectures=["MyLlama"])
    llama = ["LlamaForCausalLM"]
    assert opened(folder, architectures=llama, rope_theta=9).spec.attentions[0].rope.theta == 9
    assert opened(folder, architectures=llama).spec.attentions[0].rope.theta == 10000
    assert len(entries()) == 1
    with pytest.raises(CheckpointError, match="MyLlama"):
        opened(folder)
    with pytest.raises(CheckpointError, match=f"{folder} has the unknown tensor.*--hf-overrides"):
        opened(folder, architectures=llama, num_hidden_layers=1)
    fewer = Overrides({"architectures": llama, "num_hidden_layers": 1})
    assert len(open_dummy(str(folder), None, None, False, fewer).spec.layers) == 1


def test_keys_with_no_effect_are_named(tiny_folder, caplog):
    overrides = {"colour": 1, "sliding_window": 8, "rope_scaling": YARN | {"factr": 8}}
    with caplog.at_level(logging.INFO):
        read_architecture(str(tiny_folder), None, None, Overrides(overrides))
    assert [(record.levelname, *record.args) for record in caplog.records] == [
        ("WARNING", ["colour", "sliding_window", "rope_scaling.factr"]),
        ("INFO", ["rope_scaling.original_max_position_embeddings"]),
    ]


def test_a_gguf_file_takes_a_rope_but_no_other_shape(tmp_path):
    file = write_case(tmp_path, "yarn")
    overrides = {"rope_scaling": YARN | {"factor": 16}}
    spec = opened(file, **overrides).spec
    assert spec.longest_context == 4096 != opened(file).spec.longest_context
    assert read_architecture(str(file), None, None, Overrides(overrides)).layers == spec.layers
    assert len(entries()) == 1
    with pytest.raises(CheckpointError, match="cannot change vocab_size"):
        opened(file, vocab_size=7)


def test_a_gguf_file_whose_vocabulary_cannot_be_read_borrows_a_tokenizer(tmp_path, smollm_folder):
    good = write_case(tmp_path, "yarn")
    tokenizer = shutil.copytree(opened(good).assets, tmp_path / "tokenizer")
    contents, file = Contents.read(good), tmp_path / "old/model.gguf"
    contents.changed({"tokenizer.ggml.pre": "default"}).write(file)
    with pytest.raises(CheckpointError, match="--tokenizer has only"):
        opened(file, smollm_folder)
    assert opened(file, tokenizer).manifest.digest == opened(good, tokenizer).manifest.digest
    assert len(entries()) == 2
    with pytest.raises(CheckpointError, match=r"how text is split.*--tokenizer"):
        opened(file)


_KEYS = st.sampled_from(
    [
        *("text_config", "rope_scaling", "rope_parameters", "full_attention", "rope_type", "type"),
        *("rope_theta", "factor", "num_hidden_layers", "layer_types", "architectures"),
        *("model_type", "quantization_config", "eos_token_id", "max_position_embeddings"),
    ]
)
_VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2.5, 10**9, "yarn", "llama", [], [1], [[]]]),
    lambda inner: st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=100)
@given(st.sampled_from([tiny.LLAMA | NEW, families.TINY["qwen3_5"].config]), st.data())
def test_any_overrides_are_followed_or_refused(values, data):
    before = json.dumps(values)
    overrides = data.draw(st.dictionaries(_KEYS, _VALUES, max_size=3))
    try:
        needed = effects.of_the_weights(Config(values, "config.json"), overrides)
        effects.warn_of_idle(Config(values, "config.json"), overrides)
    except CheckpointError:
        pass
    else:
        assert spec_of(values, needed).parameters() == spec_of(values, overrides).parameters()
    assert json.dumps(values) == before
