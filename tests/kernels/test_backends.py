"""Which kernels serve, and on which devices."""

import sys
from types import SimpleNamespace

import jax
import pytest

from jaxinfer import StartupError
from jaxinfer.config.resolved import KernelConfig
from jaxinfer.kernels.cpu import build
from jaxinfer.kernels.cpu.attention import CpuAttention
from jaxinfer.kernels.cpu.matmul import CpuMatmul
from jaxinfer.kernels.interfaces import AttentionParams, AttentionShape
from jaxinfer.kernels.selection import select_backends
from jaxinfer.platform import compile_cache

SHAPES = [AttentionShape(4, 2, 16, AttentionParams(0.25, window=window)) for window in (0, 4096)]


def choose(backend):
    """The backends of matmul, of full attention and of windowed attention."""
    chosen = select_backends(KernelConfig(backend, "bfloat16", 16), jax.devices()[0], SHAPES)
    return " ".join([chosen.matmul.name, *(chosen.attention[shape].name for shape in SHAPES)])


def no_compiler(monkeypatch):
    monkeypatch.setattr(build, "register", build.register.__wrapped__)
    monkeypatch.setattr(build, "_cached", lambda _: {})
    monkeypatch.setenv("CXX", "no-such-compiler")
    return "no-such-compiler", "xla xla xla"


def wrong_products(monkeypatch):
    matmul = CpuMatmul.matmul
    monkeypatch.setattr(CpuMatmul, "matmul", lambda *arguments: -matmul(*arguments))
    return "matmul differs"


def ignored_window(monkeypatch):
    attend = CpuAttention.attend
    monkeypatch.setattr(
        CpuAttention, "attend", lambda *a: attend(*a[:6], a[6]._replace(window=0), *a[7:])
    )
    return "attention differs"


def compile_error(monkeypatch):
    monkeypatch.setattr(CpuAttention, "attend", lambda *_: 1 / 0)
    return "attention fails.*ZeroDivisionError"


def unsupported_shape(monkeypatch):
    reasons = {SHAPES[0]: "its heads are too small"}
    monkeypatch.setattr(CpuAttention, "unsupported", lambda _, shape: reasons.get(shape))
    return "too small", "cpu xla cpu"


@pytest.mark.parametrize("fault", [no_compiler, unsupported_shape])
def test_a_backend_gives_way_only_where_it_cannot_serve_unless_it_was_named(
    monkeypatch, caplog, fault
):
    assert choose("auto") == "cpu cpu cpu"
    reason, expected = fault(monkeypatch)
    assert choose("auto") == expected
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "portable" in warning
    assert reason in warning
    with pytest.raises(StartupError, match=reason):
        choose("cpu")


@pytest.mark.parametrize("fault", [no_compiler, unsupported_shape])
def test_a_cpu_that_must_be_batch_invariant_does_not_give_way(monkeypatch, fault):
    config = KernelConfig("auto", "bfloat16", 16, batch_invariant=True)
    with pytest.raises(StartupError, match=f"{fault(monkeypatch)[0]}.*Add --attention-backend xla"):
        select_backends(config, jax.devices()[0], SHAPES)


@pytest.mark.parametrize("fault", [wrong_products, ignored_window, compile_error])
def test_a_faulty_kernel_ends_the_start(monkeypatch, fault):
    monkeypatch.setattr(compile_cache, "_installation", lambda: fault.__name__)  # as an edit would
    with pytest.raises(StartupError, match=f"{fault(monkeypatch)}.*--attention-backend xla"):
        choose("auto")


def test_the_start_up_check_notices_ignored_sinks(monkeypatch):
    config, shapes = KernelConfig("cpu", "float32", 16), [SHAPES[0]._replace(has_sinks=True)]
    select_backends(config, jax.devices()[0], shapes)
    attend = CpuAttention.attend
    monkeypatch.setattr(
        CpuAttention, "attend", lambda *a: attend(*a[:6], a[6]._replace(sinks=None))
    )
    monkeypatch.setattr(compile_cache, "_installation", lambda: "no sinks")
    with pytest.raises(StartupError, match="attention differs"):
        select_backends(config, jax.devices()[0], shapes)


@pytest.mark.parametrize(
    ("platform", "missing", "extra"),
    [
        ("tpu", "jaxinfer.kernels.tpu.attention", "tpu"),
        ("gpu", "jaxinfer.kernels.gpu.attention", "cuda"),
    ],
)
def test_an_accelerator_without_its_packages_ends_the_start(monkeypatch, platform, missing, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    device = SimpleNamespace(platform=platform, compute_capability="9.0")
    with pytest.raises(StartupError, match=rf"cannot be imported \(.+\).*jaxinfer\[{extra}\]"):
        select_backends(KernelConfig("auto", "bfloat16", 64), device, SHAPES)


def test_another_platform_takes_the_portable_path(caplog):
    device = SimpleNamespace(platform="METAL")
    assert set(select_backends(KernelConfig("auto", "bfloat16", 16), device, SHAPES).names) == {
        "xla"
    }
    assert "no kernels for this device" in caplog.text


def test_a_broken_import_is_not_hidden_by_the_portable_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxinfer.kernels.cpu.matmul", None)
    with pytest.raises(ImportError):
        choose("auto")
