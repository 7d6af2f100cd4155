"""LoRA in the C++ kernels, which read only the adapters and the ranks that a step uses."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxinfer.kernels.lora import LoraBackend, LoraInputs


@dataclass(frozen=True)
class CpuLora(LoraBackend):
    def allocate(self, shape: jax.ShapeDtypeStruct) -> jax.Array:
        """In huge pages, and not cleared: a slot is read only after it has been loaded."""
        return jax.ffi.ffi_call("jaxinfer_new_pool", shape)()

    def add(
        self, y: jax.Array, x: jax.Array, inputs: LoraInputs, widths: tuple[int, ...]
    ) -> jax.Array:
        result = jax.ShapeDtypeStruct(y.shape, y.dtype)
        add = jax.ffi.ffi_call("jaxinfer_lora", result, input_output_aliases={0: 0})
        operands = *inputs.table, inputs.index, inputs.adapters
        return add(y, x, *operands, widths=np.array(widths, np.int64))
