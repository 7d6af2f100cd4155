"""Damage to a checkpoint or to a cache is found, and never served."""

import json
import resource
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from converting import flip
from jaxinfer import CheckpointError, SamplingParams
from jaxinfer.kernels.cpu import build
from jaxinfer.model.integrity import DigestCheck
from jaxinfer.model.sharding import AXIS, stored_partition
from jaxinfer.platform import compile_cache
from jaxinfer_convert import cache, digest, store
from jaxinfer_convert.errors import DamagedCheckpoint
from jaxinfer_convert.locate import open_model
from serving import SMALL, run_cli

RELEASED = Path(__file__).parents[1] / "checkpoints"
DAMAGE = {
    "flipped": flip,
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-2]),
    "missing": Path.unlink,
}


@pytest.fixture(scope="module")
def original(tiny_folder, tmp_path_factory):
    """Fresh, because a shared cache may hold an early entry."""
    return open_model(str(tiny_folder), download_dir=tmp_path_factory.mktemp("cache")).path


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def entry(original, tmp_path):
    """In the cache of `download_dir=tmp_path`."""
    return shutil.copytree(original, tmp_path / "checkpoints" / original.name)


def weights_file(checkpoint):
    return max(checkpoint.glob("params/**/d/*"), key=lambda file: file.stat().st_size)


def verify(path, devices=1):
    checkpoint, mesh = open_model(str(path)), jax.sharding.Mesh(jax.devices()[:devices], AXIS)
    shardings = {
        name: jax.NamedSharding(mesh, stored_partition(parameter, devices))
        for name, parameter in checkpoint.spec.parameters().items()
    }
    with ThreadPoolExecutor(1) as threads:
        check = DigestCheck(checkpoint, threads, list(mesh.devices.flat))
        check.add(checkpoint.restore(shardings))
        check.finish()


@settings(max_examples=40)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(1, 4), st.data())
def test_the_terms_of_any_slices_add_up_to_zlib_s_crc(shape, hosts, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    width, shape[axis] = shape[axis], shape[axis] * hosts
    whole = np.random.RandomState(0).randint(0, 1 << 16, shape, np.uint16)
    crc = zlib.crc32(bytes(whole.nbytes))
    for host in range(hosts):
        own = slice(host * width, (host + 1) * width)
        index = tuple(own if i == axis else slice(None) for i in range(len(shape)))
        crc ^= digest.slice_term(whole[index], index, whole.shape)
    assert crc == zlib.crc32(whole.tobytes())


@pytest.mark.parametrize(("name", "devices"), [("v1", 1), ("v1-int8", 2), ("v1-experts", 4)])
def test_a_flipped_weight_of_version_1_is_found(tmp_path, name, devices):
    folder = shutil.copytree(RELEASED / name, tmp_path / "copy")
    flip(weights_file(folder))
    with pytest.raises(DamagedCheckpoint, match=r"weights in params/ .* convert the model again"):
        verify(folder, devices)


@pytest.mark.parametrize("how", DAMAGE)
def test_damage_to_any_file_is_named(copy, how):
    files = [file for file in copy.rglob("*") if file.is_file() and file.stat().st_size]
    assert len(files) > 10
    for file in files:
        intact = file.read_bytes()
        DAMAGE[how](file)
        cause = "the weights" if (file, how) == (weights_file(copy), "flipped") else file.name
        with pytest.raises(DamagedCheckpoint, match=f"is damaged: .*{cause}.* Copy it again"):
            verify(copy)
        file.write_bytes(intact)


def test_no_flip_in_the_manifest_changes_what_opens(copy):
    file, intact = copy / store.MANIFEST, store.Checkpoint.open(copy)
    text = file.read_bytes()
    for position in [*range(0, len(text), 13), *range(40), *range(len(text) - 40, len(text))]:
        flip(file, position)
        with pytest.raises(CheckpointError, match="convert the model again"):
            store.Checkpoint.open(copy)
        file.write_bytes(text)
    file.write_text(json.dumps(json.loads(text), indent=4), "utf-8-sig", newline="\r\n")
    assert store.Checkpoint.open(copy) == intact


@pytest.mark.parametrize("name", [store.MANIFEST, "assets/tokenizer.json"])
def test_a_cache_entry_that_lost_a_file_is_converted_again(
    tiny_folder, entry, tmp_path, caplog, name
):
    (entry / name).unlink()
    assert open_model(str(tiny_folder), download_dir=tmp_path).path == entry
    assert (entry / name).exists()
    assert f"converted again: {name} is missing" in caplog.text


def test_an_early_cache_entry_is_compared_with_its_source(tiny_folder, tmp_path):
    name = f"{tiny_folder.name}-{cache.folder_key(tiny_folder, tmp_path):.24}-v1"
    entry = shutil.copytree(RELEASED / "v1", tmp_path / "checkpoints" / name)
    flip(entry / "assets/tokenizer.json")
    assert open_model(str(tiny_folder), download_dir=tmp_path).has_checksums


def test_a_start_mends_flipped_weights_only_in_the_cache(
    tiny_folder, tiny_llm, entry, tmp_path, caplog
):
    flip(weights_file(entry))
    with pytest.raises(CheckpointError, match="is damaged: the weights"):
        tiny.start(entry)
    params = SamplingParams(temperature=0)
    (ours,) = tiny.start(tiny_folder, download_dir=str(tmp_path)).generate("Hello", params)
    assert ours.outputs == tiny_llm.generate("Hello", params)[0].outputs
    assert "converted again: the weights" in caplog.text
    verify(entry)


@pytest.mark.parametrize("how", ["flipped", "cut"])
def test_a_damaged_kernel_library_is_compiled_again(tmp_path, monkeypatch, caplog, how):
    caplog.set_level("INFO", build.logger.name)
    (tmp_path / "bindings.cc").write_text("int quick_to_compile;")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    library = build._library(tmp_path / "kernels")
    intact, written = library.read_bytes(), library.stat().st_mtime_ns
    assert build._library(library.parent).stat().st_mtime_ns == written
    DAMAGE[how](library)
    assert build._library(library.parent).read_bytes() == intact
    assert caplog.text.count("Compiling the CPU kernels") == 2


@pytest.mark.parametrize("how", ["flipped", "cut"])
def test_a_damaged_program_is_replaced(tiny_llm, tmp_path, monkeypatch, caplog, how):
    """`tiny_llm` has turned on JAX's own cache, which must not stand in for ours."""
    monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path))
    x = jax.device_put(np.ones(3, np.float32), jax.devices()[0])

    def doubled():
        return compile_cache.compiled(lambda x: 2 * x, [x], jax.devices()[:1], how)(x).tolist()

    doubled()
    DAMAGE[how](*(tmp_path / "executables").iterdir())
    assert doubled() == doubled() == [2, 2, 2]
    assert caplog.text.count("compiled again") == 1


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_disk_that_fills_during_conversion_is_named(
    tiny_folder, tmp_path, caplog, monkeypatch, hosts
):
    monkeypatch.setattr(jax, "process_count", lambda: hosts)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"cannot be written .*too large.*JAXINFER_CACHE"):
            open_model(str(tiny_folder), download_dir=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / "checkpoints").iterdir())
    assert "Traceback" not in caplog.text


def test_a_home_that_cannot_be_written_is_named(tiny_folder, tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # permissions would not stop root
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("JAXINFER_CACHE", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    with pytest.raises(CheckpointError, match=r"cannot be written .* JAXINFER_CACHE .* HF_HOME"):
        open_model(str(tiny_folder))


@pytest.mark.slow
def test_serve_refuses_a_damaged_checkpoint_in_one_line(copy):
    flip(weights_file(copy))
    result = run_cli("serve", copy, "--port", "0", *SMALL)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert result.stderr.splitlines()[-1].startswith(f"jaxinfer: error: {copy} is damaged")
