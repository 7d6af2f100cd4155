"""The vision tower and its projector."""

from jaxinfer_convert.spec.ffn import Activation
from jaxinfer_convert.spec.norm import NormSpec
from jaxinfer_convert.spec.parameter import Parameter, Parameters, Spec, linear, nested, plain_axis


class NativeResolution(Spec, frozen=True):
    """A tower that reads a whole image at its own size, as Qwen3-VL's does.

    The table of positions is stretched over the image, and each head is rotated by the patch's
    row and column. The text model sees those too, through M-RoPE.
    """

    rope_theta: float
    frames: int  # in one patch. An image is repeated to fill them
    # M-RoPE: the text model's rotated pairs take time, row and column in turn. Past these counts
    # of rows and columns they take time.
    row_pairs: int
    column_pairs: int
    # The tower's layers whose outputs are merged and added to the text model's first layers'.
    deepstack: tuple[int, ...] = ()


class VisionSpec(Spec, frozen=True):
    """A transformer over the patches of a tile, and a projector into the text model."""

    image_token: int  # the placeholder id that an image's embeddings replace
    tile_size: int  # in pixels: the square that the table of positions covers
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
    native: NativeResolution | None = None  # without it, every tile has `tile_size`

    @property
    def side(self) -> int:
        """Patches along the side of a tile."""
        return self.tile_size // self.patch_size

    @property
    def tile_tokens(self) -> int:
        return (self.side // self.merge) ** 2

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def token_size(self) -> int:
        """Pixels along the side of a token."""
        return self.patch_size * self.merge

    @property
    def deepstack(self) -> tuple[int, ...]:
        return self.native.deepstack if self.native else ()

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
        merged = hidden * self.merge**2
        middle, frames = (merged, self.native.frames) if self.native else (text_size, 1)
        second = dense(middle, text_size, self.projector_bias)
        projector = nested(
            {
                "first": dense(merged, middle, self.projector_bias),
                "second": second if self.projector_activation else None,
            }
        )
        deep = nested({"norm": self.norm.parameters(merged)}) | projector
        inputs = 3 * frames * self.patch_size**2  # over colours, frames, rows, then columns
        return nested(
            {
                "patches/project": dense(inputs, hidden, self.patch_bias),
                "patches/positions": table(self.side**2 + self.class_token, hidden),
                "patches/class": table(hidden) if self.class_token else None,
                "patches/norm": norm if self.first_norm else None,
                **{f"tower/{index}": layer for index in range(self.num_layers)},
                "projector/norm": norm if self.final_norm else None,
                "projector": projector,
                **{f"deepstack/{index}": deep for index in range(len(self.deepstack))},
            }
        )
