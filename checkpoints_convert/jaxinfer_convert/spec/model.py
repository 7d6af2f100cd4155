"""A whole model, and how its parameters are stored."""

from typing import Literal

import msgspec

from jaxinfer_convert.spec.blocks import BlockFormat
from jaxinfer_convert.spec.encoder import EncoderSpec
from jaxinfer_convert.spec.layer_inputs import LayerInputsSpec
from jaxinfer_convert.spec.layers import AnyAttentionSpec, LayerSpec
from jaxinfer_convert.spec.norm import NormSpec
from jaxinfer_convert.spec.parameter import (
    Axis,
    Parameter,
    Parameters,
    Spec,
    linear,
    nested,
    plain_axis,
)
from jaxinfer_convert.spec.vision import VisionSpec

QUANTIZED_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}
MXFP4_BLOCK = 32  # inputs that share a scale
Dtype = Literal["bfloat16", "float16", "float32"]


class QuantizationSpec(Spec, frozen=True):
    """Matrices stored in 8 bits or 4. Each is multiplied by a parameter `PATH_scale`.

    Scales are float32, except in MXFP4. There a byte holds the E2M1 values of two neighbouring
    inputs, the first in its low bits, and a scale is a byte that stands for 2 ** (byte - 127).
    """

    kind: Literal["int8", "fp8", "mxfp4"]
    paths: tuple[str, ...]
    block: int = 0  # how many inputs of one output share a scale; 0 is all

    def values(self, matrix: Parameter) -> Parameter:
        if self.kind == "mxfp4":
            return matrix._replace(dtype="uint8", inputs_in_an_element=2)
        return matrix._replace(dtype=QUANTIZED_DTYPES[self.kind])

    def scales(self, matrix: Parameter) -> Parameter:
        assert matrix.input_axis is not None
        axes = list(matrix.axes)
        inputs = axes[matrix.input_axis].size
        axes[matrix.input_axis] = plain_axis(-(-inputs // (self.block or inputs)))
        return Parameter(tuple(axes), dtype="uint8" if self.kind == "mxfp4" else "float32")


class ModelSpec(Spec, frozen=True):
    vocab_size: int
    hidden_size: int
    context: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec | None
    tied_head: bool = False
    embedding_scale: float = 1.0
    learned_positions: bool = False
    logit_soft_cap: float = 0.0  # 0 is off
    vision: VisionSpec | None = None
    dtype: Dtype = "bfloat16"  # of the parameters that no later field lists
    other_dtypes: dict[str, Dtype] = msgspec.field(default_factory=dict)  # by path
    quantization: QuantizationSpec | None = None
    logit_scale: float = 1.0
    layer_inputs: LayerInputsSpec | None = None
    blocks: dict[str, BlockFormat] = msgspec.field(default_factory=dict)  # by path
    has_head: bool = True  # without one, it cannot generate
    encoder: EncoderSpec | None = None

    @property
    def longest_context(self) -> int:
        """The longest sequence whose positions every layer can encode."""
        return min(attention.longest_context(self.context) for attention in self.attentions)

    @property
    def attentions(self) -> list[AnyAttentionSpec]:
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def is_recurrent(self) -> bool:
        return any(layer.is_recurrent for layer in self.layers)

    @property
    def is_float32(self) -> bool:
        """Not if its matrices are in blocks: GGUF keeps the norms of every model in float32."""
        return self.dtype == "float32" and not self.blocks

    def parameters(self) -> Parameters:
        """Every leaf of the checkpoint, with its stored dtype."""
        stored = {
            path: parameter._replace(
                dtype=parameter.dtype or self.other_dtypes.get(path, self.dtype)
            )
            for path, parameter in self.declared_parameters().items()
        }
        if quantization := self.quantization:
            for path in quantization.paths:
                stored[path] = quantization.values(stored[path])
                stored[f"{path}_scale"] = quantization.scales(stored[path])
        for path, fmt in self.blocks.items():
            stored |= {path + end: leaf for end, leaf in fmt.leaves(stored[path]).items()}
        return stored

    def declared_parameters(self) -> Parameters:
        """Unquantized, in the order in which they are written."""
        vision = self.vision.parameters(self.hidden_size) if self.vision else {}
        return self.text_parameters() | vision

    def text_parameters(self) -> Parameters:
        vocab, hidden = Axis("vocab", self.vocab_size), plain_axis(self.hidden_size)
        table = plain_axis(self.context + (self.encoder.first_position if self.encoder else 0))
        positions = {"embedding": Parameter((table, hidden))}
        inputs = self.layer_inputs.parameters(hidden, len(self.layers)) if self.layer_inputs else {}
        inputs |= self.encoder.parameters(hidden) if self.encoder else {}
        return inputs | nested(
            {
                "embed": {"embedding": Parameter((vocab, hidden), input_axis=-1, quantizable=True)},
                "positions": positions if self.learned_positions else None,
                **{f"layers/{i}": layer.parameters(hidden) for i, layer in enumerate(self.layers)},
                "final_norm": self.final_norm.parameters(hidden.size) if self.final_norm else None,
                "head": linear(hidden, vocab) if self.has_head and not self.tied_head else None,
            }
        )

    def quantizable_paths(self) -> tuple[str, ...]:
        return tuple(path for path, p in self.text_parameters().items() if p.quantizable)
