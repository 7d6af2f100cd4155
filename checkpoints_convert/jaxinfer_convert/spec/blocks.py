"""How a block-quantized matrix is stored. GGUF's types, AWQ, GPTQ and FP4 are all cases of it."""

from typing import Literal

from jaxinfer_convert.spec.parameter import Parameter, Parameters, Spec, plain_axis

SMALLEST_BLOCK = 16
# The ends of the paths of a matrix's other leaves, in the order that they are written before it.
PARTS = "high", "zero", "min", "super_scale", "super_min", "order", "scale"


class BlockFormat(Spec, frozen=True):
    """weight = scale * (code - zero) - min, with these shared by a block of one output's inputs.

    With super-blocks, the scale and the min are first multiplied by those of their super-block.
    """

    bits: Literal[4, 5, 6, 8]  # of a code, which is unsigned
    block: int  # inputs; a multiple of SMALLEST_BLOCK. The last block may be short
    scale_dtype: Literal["int8", "float16", "bfloat16", "float32"]  # of scales and mins
    # `middle` stores neither: zero is 2 ** (bits - 1). `zero` stores zeros, and `min` mins.
    offset: Literal["middle", "zero", "min"] = "middle"
    is_float: bool = False  # a code is an E2M1 value, with no offset
    super_block: int = 0  # inputs, a multiple of `block`; 0 is none
    reordered: bool = False  # column i is for the input `order[i]`, as in GPTQ's act-order

    def leaves(self, matrix: Parameter) -> Parameters:
        """By the end of their paths. All are [..., outputs, along the inputs].

        The matrix's own leaf has the low 4 bits of its codes, and `_high` any others. Neighbouring
        inputs share a byte, the first in its lowest bits.
        """
        *experts, outputs, inputs = matrix.outputs_first

        def by_block(block: int, dtype: str) -> Parameter:
            return Parameter((*experts, outputs, plain_axis(-(-inputs.size // block))), dtype=dtype)

        low = Parameter((*experts, outputs, inputs), -1, matrix.quantizable, "uint8", 2, self)
        leaves = {"": low, "_scale": by_block(self.block, self.scale_dtype)}
        if self.bits > 4:
            leaves["_high"] = low._replace(inputs_in_an_element=8 // (self.bits - 4), blocks=None)
        if self.offset != "middle":
            dtype = "uint8" if self.offset == "zero" else self.scale_dtype
            leaves[f"_{self.offset}"] = by_block(self.block, dtype)
        if self.super_block:
            leaves["_super_scale"] = by_block(self.super_block, "float32")
            if self.offset == "min":
                leaves["_super_min"] = leaves["_super_scale"]
        if self.reordered:
            leaves["_order"] = Parameter((*experts, plain_axis(inputs.size)), dtype="int32")
        return leaves


def leaves_of(path: str, stored: Parameters) -> list[str]:
    """A parameter's scales and other parts, and then itself."""
    return [*(leaf for part in PARTS if (leaf := f"{path}_{part}") in stored), path]
