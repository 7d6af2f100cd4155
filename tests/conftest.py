# ruff: noqa: E402
import gc
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from caches import KERNELS, with_only_kernels
from jaxinfer.platform.host import cpu_threads
from jaxinfer.platform.targets import CHIPS, Tpu, stay_offline

stay_offline()
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
_cache = tempfile.TemporaryDirectory(prefix="jaxinfer-tests-")
os.environ.setdefault("JAXINFER_CACHE", with_only_kernels(_cache.name))
if _workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    # Kernel threads spin while they wait, so the workers divide the cores between them.
    os.environ.setdefault("JAXINFER_CPU_THREADS", str(max(cpu_threads() // int(_workers), 1)))
    os.environ.setdefault("OMP_NUM_THREADS", os.environ["JAXINFER_CPU_THREADS"])  # torch's

import hypothesis
import jax
import pytest

import tiny
from jaxinfer.errors import BackendUnavailable
from jaxinfer.kernels.cpu import build
from serving import SMOLLM, Server

# So that tests and workers share what they compile outside an engine.
jax.config.update("jax_compilation_cache_dir", str(Path(os.environ["JAXINFER_CACHE"], "programs")))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Before the workers start, or each would compile the kernels, on its share of the cores."""
    if session.config.getoption("numprocesses", None) and not _workers:
        with suppress(BackendUnavailable):  # the tests that need them say so
            build._library(KERNELS)


def pytest_collection_finish():
    gc.freeze()  # or each full collection takes a second to scan the imported modules


def pytest_runtest_setup(item):
    if os.environ.get("WITHOUT_LIBTPU") and item.get_closest_marker("accelerators"):
        tpus = [name for name, chip in CHIPS.items() if isinstance(chip, Tpu)]
        if item.get_closest_marker("libtpu") or any(tpu in item.name for tpu in tpus):
            pytest.skip("needs libtpu, and WITHOUT_LIBTPU is set")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_llm(tiny_folder):
    return tiny.start(tiny_folder, every_bucket=True)


@pytest.fixture(scope="session")
def smollm_folder():
    from jaxinfer_convert import hub

    return hub.download(SMOLLM, hub.fetch_config(SMOLLM, None, None).name, None)


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory):
    """Mistral's real vocabulary, with byte fallback, as a bare tokenizer.model."""
    import mistral_common

    folder = tmp_path_factory.mktemp("sentencepiece")
    model = Path(mistral_common.__file__).parent / "data/tokenizer.model.v1"
    (folder / "tokenizer.model").write_bytes(model.read_bytes())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return folder


@pytest.fixture(scope="session")
def server():
    """The real model, as users start it."""
    with Server(SMOLLM, "--max-model-len", "512", "--num-blocks", "128") as running:
        yield running
