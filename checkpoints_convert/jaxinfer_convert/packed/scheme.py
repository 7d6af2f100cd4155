"""How one module's weight is published."""

from typing import Any, Literal, NamedTuple

from jaxinfer_convert.spec import SMALLEST_BLOCK, BlockFormat

# Which tensors hold it. layouts.py describes each, but for `fp8`, which is not packed.
Layout = Literal[
    "awq",
    "autogptq",
    "gptq",
    "gptq_v2",
    "int-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "MXFP4",
    "NVFP4",
    "fp8",
]


class Scheme(NamedTuple):
    layout: Layout
    bits: Any = 4  # or 8
    group: int = 0  # inputs that share a scale; 0 is all
    has_zeros: bool = False
    # The tensors decide these two. A config only says what to expect.
    scale_dtype: Any = "bfloat16"
    reordered: bool = False

    @property
    def is_float(self) -> bool:
        return "fp4" in self.layout.lower()

    def format(self, inputs: int) -> BlockFormat:
        whole = -(-inputs // SMALLEST_BLOCK) * SMALLEST_BLOCK
        block = min(self.group or whole, whole)
        return BlockFormat(
            self.bits,
            block,
            self.scale_dtype,
            "zero" if self.has_zeros else "middle",
            self.is_float,
            super_block=-(-inputs // block) * block if "nvfp4" in self.layout.lower() else 0,
            reordered=self.reordered and block < inputs,
        )
