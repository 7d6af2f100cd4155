"""Checkpoints of earlier releases. Their files and the replies recorded from them never change."""

import json
import shutil
from pathlib import Path

import jax
import msgspec
import numpy as np
import pytest

import cases
import drawing
import tiny
from jaxinfer import CheckpointError, SamplingParams
from jaxinfer_convert import cache, migration, store
from jaxinfer_convert.locate import convert_model, open_model, read_architecture
from jaxinfer_convert.spec import ModelSpec

RELEASED = Path(__file__).parents[1] / "checkpoints"


@pytest.mark.parametrize("name", cases.expected("v1_replies"))
def test_it_gives_the_reply_that_its_own_release_gave(name):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    if name == "v1-vision":
        messages = drawing.ask(drawing.sketch(90, 31))
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=0)
    (result,) = tiny.start(RELEASED / name, dtype="float32").chat(messages, params)
    expected = cases.expected("v1_replies")[name]
    assert result.outputs[0].token_ids == expected["tokens"]
    assert result.outputs[0].text == expected["text"]
    np.testing.assert_allclose(cases.logprobs_of(result), expected["logprobs"], atol=5e-3)


@pytest.mark.parametrize("name", cases.expected("v1_specs"))
def test_each_family_migrates_to_the_spec_that_it_converts_to(tmp_path, name):
    write_source(tmp_path, name)
    old = {"dtype": "bfloat16", "spec": cases.expected("v1_specs")[name]}
    migrated = msgspec.convert(migration.from_version_1(old)["spec"], ModelSpec)
    assert migrated == read_architecture(str(tmp_path), None, None)


@pytest.mark.parametrize("name", cases.expected("v2_specs"))
def test_the_first_specs_of_version_2_keep_their_meaning(tmp_path, name):
    write_source(tmp_path, name)
    old = msgspec.convert(cases.expected("v2_specs")[name], ModelSpec)
    assert old == read_architecture(str(tmp_path), None, None)


def test_it_opens_whole(tmp_path):
    """It was converted from this same model."""
    released = open_model(str(RELEASED / "v1"))
    source = tiny.write_model(tmp_path / "model", hidden_size=16, intermediate_size=8)
    convert_model(str(source), tmp_path / "out", None, None, "auto")
    fresh = open_model(str(tmp_path / "out"))
    assert released.manifest == fresh.manifest
    device = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "all"), jax.P())
    everything = dict.fromkeys(fresh.spec.parameters(), device)
    jax.tree.map(np.testing.assert_array_equal, *(c.restore(everything) for c in (released, fresh)))


def test_an_entry_in_the_cache_is_not_converted_again(tmp_path):
    source, root = tiny.write_model(tmp_path / "model"), tmp_path / "cache"
    name = f"model-{cache.folder_key(source, root):.24}-v1"
    entry = shutil.copytree(RELEASED / "v1", root / "checkpoints" / name)
    assert open_model(str(source), download_dir=root).path == entry


@pytest.mark.parametrize(
    "damage",
    [
        lambda spec: spec.pop("num_heads"),
        lambda spec: spec.update(norm="batch"),
        lambda spec: spec.update(layers=[3]),
        lambda spec: spec.update(from_the_future=True),
    ],
)
def test_a_damaged_manifest_is_refused(tmp_path, damage):
    folder = shutil.copytree(RELEASED / "v1", tmp_path / "copy")
    manifest = json.loads((folder / store.MANIFEST).read_text())
    damage(manifest["spec"])
    (folder / store.MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match="damaged or from a newer release"):
        open_model(str(folder))


def write_source(folder, name):
    if name in drawing.CONFIGS:
        return drawing.write_model(folder, name, cases.expected("vision")[name]["shapes"])
    return cases.write_case(folder, name)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("name", cases.expected("v1_specs"))
def test_each_family_has_the_digest_that_version_1_gave_it(tmp_path, name, quantization):
    """The digest depends on the order of the parameters, so another would refuse old files."""
    write_source(tmp_path / "model", name)
    convert_model(str(tmp_path / "model"), tmp_path / "out", None, None, "auto", quantization)
    digest = open_model(str(tmp_path / "out")).manifest.digest
    assert digest == cases.expected("v1_digests")[f"{name} {quantization}"]
