"""The vision tower and its projector."""

from jaxinfer_convert.spec.ffn import Activation
from jaxinfer_convert.spec.norm import NormSpec
from jaxinfer_convert.spec.parameter import Parameter, Parameters, Spec, linear, nested, plain_axis


class VisionSpec(Spec, frozen=True):
    """A transformer over the patches of a square tile, and a projector into the text model."""

    image_token: int  # the placeholder id that an image's embeddings replace
    tile_size: int  # in pixels
    patch_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_layers: int  # up to the one whose output is used
    norm_eps: float
    activation: Activation
    class_token: bool = False  # goes before the patches, and is left out of the result
    patch_bias: bool = True
    first_norm: bool = False
    final_norm: bool = False
    merge: int = 1  # each square of merge x merge patches becomes one token
    projector_activation: Activation | None = None  # between two linear layers; None has one layer
    projector_bias: bool = False

    @property
    def side(self) -> int:
        """Patches along the side of a tile."""
        return self.tile_size // self.patch_size

    @property
    def tile_tokens(self) -> int:
        return (self.side // self.merge) ** 2

    @property
    def norm(self) -> NormSpec:
        return NormSpec("layer", self.norm_eps, bias=True)

    def parameters(self, text_size: int) -> Parameters:
        """None of them is sharded or quantized."""
        hidden, inner = self.hidden_size, self.intermediate_size
        norm = self.norm.parameters(hidden)

        def dense(inputs: int, outputs: int, bias: bool = True) -> Parameters:
            return linear(plain_axis(inputs), plain_axis(outputs), bias, quantizable=False)

        def table(*shape: int) -> Parameters:
            return {"embedding": Parameter(tuple(map(plain_axis, shape)))}

        layer = nested(
            {
                "attention_norm": norm,
                "mlp_norm": norm,
                **dict.fromkeys(["query", "key", "value", "out"], dense(hidden, hidden)),
                "up": dense(hidden, inner),
                "down": dense(inner, hidden),
            }
        )
        second = dense(text_size, text_size, self.projector_bias)
        return nested(
            {
                # A patch's inputs run over colours, then rows, then columns.
                "patches/project": dense(3 * self.patch_size**2, hidden, self.patch_bias),
                "patches/positions": table(self.side**2 + self.class_token, hidden),
                "patches/class": table(hidden) if self.class_token else None,
                "patches/norm": norm if self.first_norm else None,
                **{f"tower/{index}": layer for index in range(self.num_layers)},
                "projector/norm": norm if self.final_norm else None,
                "projector/first": dense(hidden * self.merge**2, text_size, self.projector_bias),
                "projector/second": second if self.projector_activation else None,
            }
        )
