"""The cache's size limit, and the sizes that people type."""

import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from caches import add_checkpoint, add_library, add_program, holder
from jaxinfer import CheckpointError
from jaxinfer_convert.locate import convert_model, open_model
from jaxinfer_convert.upkeep import entries, limit, locks
from jaxinfer_convert.upkeep.pruning import prune
from jaxinfer_convert.upkeep.units import format_size, parse_age, parse_size
from serving import run_cli

UNITS = {"B": 1, "k": 10**3, "MB": 10**6, "G": 10**9, "GB": 10**9, "TB": 10**12}
UNITS |= {"KiB": 2**10, "Mi": 2**20, "Gi": 2**30, "GiB": 2**30, "Ti": 2**40}


@given(
    st.integers(0, 10**9),
    st.sampled_from(list(UNITS)),
    st.sampled_from(["", " "]),
    st.sampled_from([str, str.lower, str.upper]),
)
def test_a_size_is_exact_however_it_is_typed(hundredths, unit, space, case):
    text = f" {hundredths // 100}.{hundredths % 100:02}{space}{case(unit)}\r\n"
    assert parse_size(text) == hundredths * UNITS[unit] // 100


@given(st.integers(0, 10**14))
def test_a_size_that_is_shown_can_be_typed(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@given(st.text() | st.text("0123456789.-+e_ gGibdh٣"))
def test_any_text_is_a_quantity_or_is_refused_with_an_example(text):
    for parse in (parse_size, parse_age):
        try:
            assert parse(text) >= 0
        except ValueError as error:
            assert "Write one like" in str(error) or "needs a unit" in str(error)


@pytest.mark.parametrize("text", ["50", "-5G", "1e9", "inf", "50 gigs", "5,5G", "9" * 5000 + "G"])
def test_a_bad_limit_is_refused_before_the_model_is_looked_for(monkeypatch, text):
    monkeypatch.setenv(limit.VARIABLE, text)
    with pytest.raises(CheckpointError, match=rf"^{limit.VARIABLE}: .{{9,150}} set it to off"):
        tiny.start("./no/such/model")


@pytest.mark.parametrize(
    ("text", "disk", "most"),
    [
        ("", 10**12, 25 * 10**10),
        ("", 0, 20 * 10**9),
        ("2000000", 10**12, 2 * 10**6),
        ("Off", 10**12, None),
        ("0", 10**12, None),
    ],
)
def test_the_limit(tmp_path, monkeypatch, text, disk, most):
    monkeypatch.setenv(limit.VARIABLE, text)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=disk))
    assert limit.max_size(tmp_path) == most


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.booleans(), st.integers(100, 999), st.integers(1, 999), st.booleans()),
        max_size=8,
        unique_by=lambda entry: entry[2],
    ),
    st.integers(0, 4000),
)
def test_eviction_takes_the_oldest_that_are_free_and_no_more(described, most):
    with tempfile.TemporaryDirectory() as folder:
        root, free, held = Path(folder), [], []
        for is_model, size, days, is_held in sorted(described, key=lambda entry: -entry[2]):
            path = (add_checkpoint if is_model else add_program)(root, f"m{days}", size, days)
            (held if is_held else free).append((path, size))
            if is_held:
                locks.hold(root, path.name if is_model else path.name[:8])
        while free and sum(size for _, size in free + held) > most:
            del free[0]
        planned = prune(root, lambda _: True, most, dry_run=True)
        assert prune(root, lambda _: True, most) == planned
        left = {*root.glob("checkpoints/*"), *root.glob("executables/*")}
        assert left == {path for path, _ in free + held}
        files = [file for file in root.rglob("*") if file.is_file()]
        assert sum(file.stat().st_size for file in files) == planned.size
        assert planned.size == sum(size for _, size in free + held)


def test_a_conversion_makes_room_first_even_if_it_can_never_fit(
    tiny_folder, tmp_path, monkeypatch, caplog
):
    old, busy = add_checkpoint(tmp_path, "a/old", days=3), add_checkpoint(tmp_path, "b", days=9)
    library = add_library(tmp_path, days=99)
    monkeypatch.setenv(limit.VARIABLE, "10k")
    with holder(busy):
        new = open_model(str(tiny_folder), download_dir=tmp_path).path
        assert "Evicted a/old (1 kB, last used 3 days ago), to keep" in caplog.text
        limit.enforce(tmp_path)
    assert [path.exists() for path in (old, busy, library, new)] == [False, True, True, True]
    assert "over its limit of 10 kB" in caplog.text


def test_converting_to_a_folder_of_the_users_evicts_nothing(tiny_folder, tmp_path, monkeypatch):
    kept = add_checkpoint(tmp_path, "kept")
    monkeypatch.setenv(limit.VARIABLE, "1B")
    convert_model(str(tiny_folder), kept.with_name("mine"), None, None, "auto")
    assert kept.exists()


@pytest.mark.parametrize(("size", "left"), [(400, 3), (1400, 2), (2400, 1), (9000, 3)])
def test_a_full_disk_evicts_only_if_that_helps(tmp_path, monkeypatch, size, left):
    paths = [add_checkpoint(tmp_path, f"m{days}", days=days) for days in (1, 2, 3)]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=500))
    limit.make_room(tmp_path, size)
    assert list(filter(Path.exists, paths)) == paths[:left]


@pytest.mark.parametrize("is_offline", [False, True])
def test_offline_a_checkpoint_stays_if_its_download_is_gone(tmp_path, monkeypatch, is_offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv(limit.VARIABLE, "1B")
    downloads = {
        "a/whole": "model.safetensors",
        "a/gone": "config.json",
        "a/gguf:Q8_0": "m-q8_0.gguf",
        "a/gguf:Q4_0": "README.md",
    }
    for model, file in downloads.items():
        add_checkpoint(tmp_path, model)
        repo = model.partition(":")[0].replace("/", "--")
        snapshot = tmp_path / "hub" / f"models--{repo}" / "snapshots" / ("c" * 40)
        snapshot.mkdir(parents=True, exist_ok=True)
        (snapshot / file).touch()
    limit.enforce(tmp_path)
    left = {entry.model for entry in entries.scan(tmp_path)}
    assert left == ({"a/gone", "a/gguf:Q4_0"} if is_offline else set())


def test_opening_a_checkpoint_is_a_use_that_outlasts_a_new_cache(tiny_folder, tmp_path):
    for _ in range(2):
        shutil.rmtree(tmp_path)
        path = open_model(str(tiny_folder), download_dir=tmp_path).path
        os.utime(path, (0, 0))
        open_model(str(path))
        assert path.stat().st_mtime > 0
        assert [entry.lock for entry in prune(tmp_path, lambda _: True).in_use] == [path.name]


def test_a_cache_that_cannot_be_changed_serves_and_is_held(tiny_folder, tmp_path, monkeypatch):
    """As on a read-only mount, while another container may write."""
    root, real_open = tmp_path / "copy", os.open

    def read_only(path, flags, *rest):
        if flags & os.O_RDWR:
            raise OSError(30, "Read-only file system")
        return real_open(path, flags, *rest)

    open_model(str(tiny_folder), download_dir=tmp_path / "first")
    other = add_checkpoint(shutil.copytree(tmp_path / "first", root), "other")
    monkeypatch.setenv(limit.VARIABLE, "1B")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", read_only)
        path = open_model(str(tiny_folder), download_dir=root).path
        limit.enforce(root)
    assert other.exists()
    assert run_cli("cache", "prune", "--download-dir", root).returncode == 0
    assert list(path.parent.iterdir()) == [path]
