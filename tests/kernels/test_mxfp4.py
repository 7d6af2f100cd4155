"""Each backend's grouped matmul in MXFP4, against the values that ml_dtypes gives the bits."""

from contextlib import contextmanager

import jax
import ml_dtypes
import numpy as np
import pytest

from gpu_interpreter import A100, B200, H100, interpreted
from jaxinfer.config.resolved import KernelConfig
from jaxinfer.kernels import self_check
from jaxinfer.kernels.interfaces import Routing
from jaxinfer.kernels.selection import select_backends
from jaxinfer.kernels.weight import Weight

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def problem(backend, sizes, inputs, outputs, rows_per_expert=1):
    """The product, its arguments and its result. Every code and a wide range of scales occur."""
    draw, sizes = np.random.RandomState(0), np.int32(sizes)
    codes = np.uint8(draw.randint(16, size=(len(sizes), inputs, outputs)))
    scales = draw.randint(-2, 1, (len(sizes), inputs // 32, outputs))
    scales = np.uint8(scales + draw.randint(60, 190, outputs))
    exact = np.float64(codes.view(ml_dtypes.float4_e2m1fn))
    exact *= np.float64(scales.view(ml_dtypes.float8_e8m0fnu)).repeat(32, 1)
    picked = np.int32(np.repeat(range(len(sizes) + 1), [*sizes, 9]))
    x = np.float32(draw.randint(-8, 9, (len(picked), inputs)))  # so that every sum is exact
    x[2, 3] = x[sizes.sum() :] = np.nan
    expected = np.concatenate([x[picked == expert] @ own for expert, own in enumerate(exact)])
    packed = jax.jit(jax.vmap(backend.pack_4_bit))(codes, scales)

    def multiply(x, weight, *routing):
        return backend.grouped_matmul(x, weight, Routing(*routing, rows_per_expert))

    weight = Weight(*packed, "mxfp4", inputs, outputs, 32)
    return jax.jit(multiply), (x, weight, picked, sizes), expected


def check(*arguments, rtol=0):
    multiply, arrays, expected = problem(*arguments)
    np.testing.assert_allclose(multiply(*arrays)[: len(expected)], expected, rtol=rtol)


def experts_backend(name):
    return select_backends(KernelConfig(name, "bfloat16", 16), jax.devices()[0]).experts


@pytest.mark.parametrize("name", ["cpu", "xla"])
@pytest.mark.parametrize(("inputs", "outputs"), [(32, 1), (864, 70)])
def test_each_row_meets_its_own_expert(name, inputs, outputs):
    check(experts_backend(name), [0, 131, 1, 0, 6, 2, 3], inputs, outputs)


def test_a_row_on_a_cpu_is_the_same_to_the_bit_in_any_batch():
    multiply, (x, weight, picked, sizes), _ = problem(experts_backend("cpu"), [20], 864, 70)
    x = np.float32(np.random.RandomState(0).randn(*x.shape))
    few, many = (multiply(x, weight, picked, rows)[:4] for rows in (np.int32([4]), sizes))
    np.testing.assert_array_equal(few, many)


def test_the_self_check_takes_the_format(monkeypatch):
    monkeypatch.setattr(self_check, "_run", lambda function, arrays, *_: jax.jit(function)(*arrays))
    like = Weight(None, None, "mxfp4", 0, 0, 32)
    assert np.abs(self_check.experts_error(experts_backend("cpu"), like, 4, None)).max() < 1e-5


@pytest.mark.accelerators
@pytest.mark.parametrize(
    ("card", "rows_per_expert"),
    [(H100, 1), (A100, 1), *(pytest.param(c, 64, marks=pytest.mark.slow) for c in (H100, B200))],
)
def test_the_gpu_kernel_in_the_interpreter(monkeypatch, card, rows_per_expert):
    from jaxinfer.kernels.gpu.common import Card
    from jaxinfer.kernels.gpu.experts import GpuExperts

    sizes = [7, 0, 20 if rows_per_expert == 1 else 131]
    with interpreted(card, monkeypatch):
        check(GpuExperts(BFLOAT16, Card(card)), sizes, 672, 100, rows_per_expert, rtol=2**-8)


@pytest.mark.accelerators
@pytest.mark.parametrize(("dtype", "rows_per_expert"), [(BFLOAT16, 1), (np.dtype("float32"), 64)])
def test_the_tpu_kernel_in_the_interpreter(dtype, rows_per_expert):
    from jax.experimental.pallas import tpu as pltpu

    from jaxinfer.kernels.tpu.experts import TpuExperts

    with pltpu.force_tpu_interpret_mode():
        check(TpuExperts(dtype), [0, 7, 1, 0, 131, 2, 0], 288, 300, rows_per_expert)


@pytest.mark.accelerators
def test_tokamax_gets_the_words_that_its_kernel_unpacks(monkeypatch):
    from jaxinfer.kernels.tpu.experts import TpuExperts
    from jaxinfer.platform import private

    def model(x, words, sizes, rhs_scale, rhs_quant_dtype, **_):
        """A word holds eight rows, the first lowest, as a TPU's bitcast of a reference has it."""
        values = jax.lax.bitcast_convert_type(words, rhs_quant_dtype).astype(np.float32)
        blocks = values.swapaxes(2, 3).reshape(*rhs_scale.shape[:2], -1, words.shape[2])
        exact = (blocks * rhs_scale).reshape(len(sizes), -1, words.shape[2])
        owners = jax.numpy.repeat(np.arange(len(sizes)), sizes, total_repeat_length=len(x))
        return jax.numpy.einsum("ri,rio->ro", x.astype(np.float32), exact[owners])

    monkeypatch.setattr(private, "tpu_grouped_matmul", model)
    check(TpuExperts(BFLOAT16, converts_fp4=True), [7, 0, 3], 160, 70)


@contextmanager
def as_on(kind):
    chip = jax.sharding.AbstractDevice(kind, 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        yield


@pytest.mark.accelerators
@pytest.mark.parametrize("kind", ["TPU v6 lite", "TPU7x"])
def test_the_tpu_kernels_lower_to_mosaic_in_gpt_oss_s_shape(kind):
    from jaxinfer.kernels.tpu.experts import TpuExperts

    backend, shaped = TpuExperts(BFLOAT16, converts_fp4=kind == "TPU7x"), jax.ShapeDtypeStruct
    stored = (shaped((32, rows, 5760), np.uint8) for rows in (2880, 90))
    packed = jax.eval_shape(jax.vmap(backend.pack_4_bit), *stored)
    multiply = jax.jit(lambda x, w, sizes: backend.grouped_matmul(x, w, Routing(None, sizes, 2)))
    weight = Weight(*packed, "mxfp4", 2880, 5760, 32)
    with as_on(kind):
        traced = multiply.trace(shaped((64, 2880), np.float32), weight, shaped((32,), np.int32))
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
