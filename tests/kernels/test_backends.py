"""Which kernels serve, and on which devices."""

import jax
import numpy as np
import pytest

from jaxinfer import StartupError
from jaxinfer.kernels import choose_kernels
from jaxinfer.kernels.cpu import build
from jaxinfer.kernels.cpu.kernels import CpuKernels
from jaxinfer.kernels.interfaces import AttentionParams, AttentionShape
from jaxinfer.platform import compile_cache, host
from jaxinfer.platform.devices import refuse_idle_accelerator
from jaxinfer.platform.targets import Target


def choose(backend):
    shape = AttentionShape(4, 2, 16, AttentionParams(0.25, window=4096))
    return choose_kernels(backend, jax.devices()[0], np.dtype("bfloat16"), shapes=[shape]).name


def no_compiler(monkeypatch):
    monkeypatch.setattr(build, "register", build.register.__wrapped__)
    monkeypatch.setenv("CXX", "no-such-compiler")
    return "no-such-compiler"


def ignored_window(monkeypatch):
    attend = CpuKernels.attend
    monkeypatch.setattr(CpuKernels, "attend", lambda *a: attend(*a[:-1], a[-1]._replace(window=0)))
    return "attention differs"


def unsupported_shape(monkeypatch):
    monkeypatch.setattr(CpuKernels, "unsupported", lambda *_: "its heads are too small")
    return "too small"


@pytest.mark.parametrize("fault", [no_compiler, ignored_window, unsupported_shape])
def test_a_backend_that_cannot_serve_gives_way_unless_it_was_named(monkeypatch, caplog, fault):
    assert choose("auto") == "cpu"
    reason = fault(monkeypatch)
    monkeypatch.setattr(compile_cache, "_installation", lambda: fault.__name__)  # as an edit would
    assert choose("auto") == "xla"
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "portable" in warning
    assert reason in warning
    with pytest.raises(StartupError, match=reason):
        choose("cpu")


def test_another_platform_s_backend_is_refused():
    with pytest.raises(StartupError, match="gpu cannot run on a cpu"):
        choose("gpu")


@pytest.mark.parametrize(
    ("files", "extra"),
    [({"nvidia0": ""}, "cuda"), ({"card/vendor": "0x1ae0\n", "card/device": "0x006f\n"}, "tpu")],
)
def test_an_idle_accelerator_is_refused_unless_the_cpu_was_asked_for(
    tmp_path, monkeypatch, files, extra
):
    (tmp_path / "card").mkdir()
    monkeypatch.setattr(host, "DEV", tmp_path)
    monkeypatch.setattr(host, "PCI", tmp_path)
    assert host.accelerator() is None
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    refuse_idle_accelerator()
    assert jax.default_backend() == "cpu"  # from here on, JAX opens no other platform
    jax.config.update("jax_platforms", "")
    try:
        with pytest.raises(StartupError, match=rf"pip install 'jaxinfer\[{extra}\]'"):
            refuse_idle_accelerator()
    finally:
        jax.config.update("jax_platforms", "cpu")


@pytest.mark.parametrize("text", ["v5e", "v9-8", "h100-0", "h100-x"])
def test_an_unknown_target_lists_the_known_ones(text):
    with pytest.raises(StartupError, match="v5e, v5p, v6e, tpu7x, a100, h100, h200"):
        Target.parse(text)
