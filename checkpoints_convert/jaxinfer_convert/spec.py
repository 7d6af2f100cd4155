"""The frozen description of an architecture.

A spec is stored in every checkpoint. A new field needs a default that keeps the meaning of the
checkpoints written without it.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Shape = tuple[int, ...]
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu"]
QUANTIZED_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}


@dataclass(frozen=True)
class RopeSpec:
    """Rotary positions. Dimension i is paired with i + dims / 2."""

    dims: int
    theta: float
    kind: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = "default"
    factor: float = 1.0
    original_context: int = 0
    amplitude: float = 1.0  # multiplies the sines and cosines
    # llama3 and yarn blend between frequencies that turn this often in the original context.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    whole_dims: bool = True  # yarn: round the ends of the blend outwards
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()


@dataclass(frozen=True)
class ExpertsSpec:
    """A softmax router picks `active` of `count` gated MLPs for each token."""

    count: int
    active: int
    intermediate_size: int
    renormalized: bool  # the picked weights are scaled to sum to 1


@dataclass(frozen=True)
class LayerSpec:
    rope: RopeSpec | None = None
    window: int = 0  # the tokens that one attends to, itself included; 0 is all
    experts: ExpertsSpec | None = None  # in place of the MLP


@dataclass(frozen=True)
class QuantizationSpec:
    """Matrices of 8 bits. Each has a float32 leaf `PATH_scale`, by which it is multiplied."""

    kind: Literal["int8", "fp8"]
    paths: tuple[str, ...]
    block: int = 0  # the inputs of an output that share a scale; 0 is all


@dataclass(frozen=True)
class VisionSpec:
    """A transformer over the patches of a square tile, and the way from it into the text model."""

    image_token: int  # the id in whose place an image's embeddings go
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
    merge: int = 1  # squares of this many patches a side become one token
    projector_activation: Activation | None = None  # between two linear layers; else there is one
    projector_bias: bool = False

    @property
    def side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def tile_tokens(self) -> int:
        return (self.side // self.merge) ** 2

    def parameter_shapes(self, text_size: int) -> dict[str, Shape]:
        hidden, inner = self.hidden_size, self.intermediate_size

        def norm(name: str, present: bool = True) -> dict[str, Shape]:
            return {f"{name}/{leaf}": (hidden,) for leaf in ("scale", "bias") if present}

        # A patch's inputs run over colours, then rows, then columns.
        shapes = _linear("patches/project", 3 * self.patch_size**2, hidden, self.patch_bias)
        shapes["patches/positions/embedding"] = (self.side**2 + self.class_token, hidden)
        if self.class_token:
            shapes["patches/class/embedding"] = (hidden,)
        shapes |= norm("patches/norm", self.first_norm)
        layer = norm("attention_norm") | norm("mlp_norm")
        for name in ("query", "key", "value", "out"):
            layer |= _linear(name, hidden, hidden, True)
        layer |= _linear("up", hidden, inner, True) | _linear("down", inner, hidden, True)
        for index in range(self.num_layers):
            shapes |= {f"tower/{index}/{name}": shape for name, shape in layer.items()}
        shapes |= norm("projector/norm", self.final_norm)
        shapes |= _linear("projector/first", hidden * self.merge**2, text_size, self.projector_bias)
        if self.projector_activation:
            shapes |= _linear("projector/second", text_size, text_size, self.projector_bias)
        return shapes


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    attention_scale: float
    layers: tuple[LayerSpec, ...]
    tied_head: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    mlp: Literal["gated", "plain"] = "gated"
    activation: Activation = "silu"
    norm: Literal["rms", "layer"] = "rms"
    norm_bias: bool = False
    norm_offset: float = 0.0  # added to each scale at load: 16 bits could not hold the sum
    output_norms: bool = False  # on what attention and the MLP add to the residual stream
    head_norms: bool = False  # on each query and key, before rotation
    embedding_scale: float = 1.0
    learned_positions: bool = False
    alibi_slopes: tuple[float, ...] = ()
    # For these three, 0 is none.
    qkv_clip: float = 0.0
    attention_soft_cap: float = 0.0
    logit_soft_cap: float = 0.0
    vision: VisionSpec | None = None
    quantization: QuantizationSpec | None = None

    def parameter_shapes(self) -> dict[str, Shape]:
        """Every leaf of the checkpoint by its path. Kernels are [in, out], as in Flax."""
        shapes = self.text_shapes()
        if self.vision:
            shapes |= self.vision.parameter_shapes(self.hidden_size)
        if self.quantization:
            for path in self.quantization.paths:
                scales, axis = list(shapes[path]), input_axis(path)
                scales[axis] = -(-scales[axis] // (self.quantization.block or scales[axis]))
                shapes[f"{path}_scale"] = tuple(scales)
        return shapes

    def parameter_dtypes(self, usual: str) -> dict[str, str]:
        dtypes = dict.fromkeys(self.parameter_shapes(), usual)
        if self.quantization:
            for path in self.quantization.paths:
                dtypes |= {
                    path: QUANTIZED_DTYPES[self.quantization.kind],
                    f"{path}_scale": "float32",
                }
        return dtypes

    def quantizable(self) -> tuple[str, ...]:
        """The text model's large matrices. A router is small, and its choices are brittle."""
        return tuple(
            path
            for path in self.text_shapes()
            if path.endswith(("/kernel", "embed/embedding")) and "/router/" not in path
        )

    def text_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"embed/embedding": (self.vocab_size, self.hidden_size)}
        if self.learned_positions:
            shapes["positions/embedding"] = (self.context, self.hidden_size)
        for index, layer in enumerate(self.layers):
            own = self._attention_shapes() | self._mlp_shapes(layer.experts)
            shapes |= {f"layers/{index}/{name}": shape for name, shape in own.items()}
        shapes |= self._norms(self.hidden_size, "final_norm")
        if not self.tied_head:
            shapes["head/kernel"] = (self.hidden_size, self.vocab_size)
        return shapes

    def _attention_shapes(self) -> dict[str, Shape]:
        hidden = self.hidden_size
        query, key = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        shapes = (
            self._norms(hidden, "attention_norm")
            | _linear("attention/query", hidden, query, self.qkv_bias)
            | _linear("attention/key", hidden, key, self.qkv_bias)
            | _linear("attention/value", hidden, key, self.qkv_bias)
            | _linear("attention/out", query, hidden, self.out_bias)
        )
        if self.head_norms:
            shapes |= self._norms(self.head_dim, "query_norm", "key_norm")
        if self.output_norms:
            shapes |= self._norms(hidden, "attention_output_norm")
        return shapes

    def _mlp_shapes(self, experts: ExpertsSpec | None) -> dict[str, Shape]:
        hidden, inner = self.hidden_size, (experts or self).intermediate_size
        mlp = _linear("gate", hidden, inner, self.mlp_bias) if self.mlp == "gated" else {}
        mlp |= _linear("up", hidden, inner, self.mlp_bias)
        mlp |= _linear("down", inner, hidden, self.mlp_bias)
        shapes = self._norms(hidden, "mlp_norm", *["mlp_output_norm"] * self.output_norms)
        if not experts:
            return shapes | {f"mlp/{name}": shape for name, shape in mlp.items()}
        shapes["router/kernel"] = (hidden, experts.count)
        return shapes | {f"experts/{name}": (experts.count, *shape) for name, shape in mlp.items()}

    def _norms(self, size: int, *names: str) -> dict[str, Shape]:
        leaves = ["scale", "bias"] if self.norm_bias else ["scale"]
        return {f"{name}/{leaf}": (size,) for name in names for leaf in leaves}

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ModelSpec":
        layers = tuple(
            replace(
                LayerSpec(**layer),
                rope=layer.get("rope") and RopeSpec(**_with_tuples(layer["rope"])),
                experts=layer.get("experts") and ExpertsSpec(**layer["experts"]),
            )
            for layer in data["layers"]
        )
        vision, quantization = data.get("vision"), data.get("quantization")
        return replace(
            cls(**_with_tuples(data)),
            layers=layers,
            vision=VisionSpec(**vision) if vision else None,
            quantization=QuantizationSpec(**_with_tuples(quantization)) if quantization else None,
        )


def input_axis(path: str) -> int:
    """An embedding is a head's kernel, transposed."""
    return -1 if path.endswith("embedding") else -2


def _linear(name: str, inputs: int, outputs: int, bias: bool) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {f"{name}/kernel": (inputs, outputs)}
    return shapes | {f"{name}/bias": (outputs,)} if bias else shapes


def _with_tuples(data: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
