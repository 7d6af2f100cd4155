"""Which cached kernel library a machine with no compiler loads."""

import platform
import re
import shutil
from pathlib import Path

import pytest

from jaxinfer.errors import BackendUnavailable
from jaxinfer.kernels.cpu import build
from jaxinfer.platform import compile_cache, host, instructions

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86 CPUs")

NEHALEM = "fpu sse sse2 pni ssse3 sse4_1 sse4_2 popcnt"
HASWELL = f"{NEHALEM} avx avx2 fma f16c bmi1 bmi2 abm movbe"
SKYLAKE = f"{HASWELL} avx512f avx512bw avx512cd avx512dq avx512vl"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Stand-ins that any CPU can load."""
    folder = tmp_path_factory.mktemp("built")
    (folder / "a.cc").write_text("int quick_to_compile;")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "SOURCES", folder)
        for level in ("v3", "v4"):
            patch.setenv("CXX", f"c++ -march=x86-64-{level}")
            build._library(folder / "kernels")
    return folder


@pytest.fixture
def set_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "PROC", tmp_path)
    return lambda flags, model=1: (tmp_path / "cpuinfo").write_text(
        f"processor\t: 0\nmodel\t\t: {model}\nflags\t\t: {flags}\n\nprocessor\t: 1\n"
    )


@pytest.fixture
def cache(built, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(built, tmp_path / "cache"))
    return tmp_path / "cache/kernels"


def load(cache):
    return Path(build._load_cached(cache, "no compiler")._name)


def test_the_best_library_that_the_cpu_can_run_is_loaded(cache, set_cpu, caplog):
    set_cpu(SKYLAKE)
    wide = load(cache)
    set_cpu(HASWELL)
    assert load(cache) != wide
    assert not caplog.text.count("slower")
    wide.write_bytes(wide.read_bytes()[:-1])
    set_cpu(SKYLAKE)
    assert load(cache) != wide
    assert "built without avx512bw" in caplog.text


@pytest.mark.parametrize("flag", ["avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe", "pni"])
def test_none_is_loaded_if_one_extension_is_missing(cache, set_cpu, flag):
    set_cpu(re.sub(rf"\b{flag}\b", "", SKYLAKE))
    with pytest.raises(BackendUnavailable, match=rf"this CPU lacks \({flag}\), and no compiler"):
        load(cache)


def test_none_is_loaded_for_other_sources_or_an_unknown_cpu(cache, set_cpu):
    with pytest.raises(BackendUnavailable, match="lacks"):
        load(cache)
    set_cpu(SKYLAKE)
    (build.SOURCES / "a.cc").write_text("int changed;")
    with pytest.raises(BackendUnavailable, match=r"^no compiler$"):
        load(cache)


def test_an_extension_that_linux_does_not_list_needs_the_same_model(set_cpu):
    set_cpu(HASWELL, model=175)
    needs = instructions.needed("#define __x86_64__ 1\n#define __AVXVNNIINT8__ 1\n")
    assert needs <= instructions.available()
    set_cpu(HASWELL, model=151)
    assert not needs <= instructions.available()


def test_programs_are_keyed_by_the_cpu_and_not_by_its_kernel_or_hypervisor(set_cpu):
    def key(*cpu):
        set_cpu(*cpu)
        return compile_cache._installation.__wrapped__()

    assert key(HASWELL) == key(f"{HASWELL} hypervisor ibrs") != key(SKYLAKE) != key(SKYLAKE, 2)
