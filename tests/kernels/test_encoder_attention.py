"""Attention that is not causal, on every backend. An accelerator's runs in its interpreter."""

import jax
import numpy as np
import pytest

from attention_oracle import check_encoder_attention
from jaxinfer.config.resolved import KernelConfig
from jaxinfer.kernels.selection import select_backends

BFLOAT16 = np.dtype("bfloat16")


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_on_a_cpu(backend):
    backends = select_backends(KernelConfig(backend, "float32", 16), jax.devices()[0])
    check_encoder_attention(backends.vision_attention, 1e-5)


@pytest.mark.accelerators
def test_on_a_gpu(monkeypatch):
    import gpu_interpreter
    from jaxinfer.kernels.gpu.attention import GpuAttention

    monkeypatch.setattr("jaxinfer.kernels.gpu.attention.THREAD_BLOCKS", 8)
    with gpu_interpreter.interpreted(gpu_interpreter.H100, monkeypatch):
        check_encoder_attention(GpuAttention(BFLOAT16, 64), 2e-2)


@pytest.mark.accelerators
def test_on_a_tpu():
    from jax.experimental.pallas import tpu as pltpu

    from jaxinfer.kernels.tpu.attention_encoder import TpuEncoderAttention

    with pltpu.force_tpu_interpret_mode():
        check_encoder_attention(TpuEncoderAttention(BFLOAT16, 128), 2e-2, bucket=300)
