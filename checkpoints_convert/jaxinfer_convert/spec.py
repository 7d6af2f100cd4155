"""The frozen description of an architecture.

A spec is stored in every checkpoint. A new field needs a default that keeps the meaning of the
checkpoints written without it.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Shape = tuple[int, ...]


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
class LayerSpec:
    rope: RopeSpec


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

    def parameter_shapes(self) -> dict[str, Shape]:
        """Every leaf of the checkpoint by its path. Kernels are [in, out], as in Flax."""
        shapes: dict[str, Shape] = {"embed/embedding": (self.vocab_size, self.hidden_size)}
        for index in range(len(self.layers)):
            shapes |= {f"layers/{index}/{name}": s for name, s in self._layer_shapes().items()}
        shapes["final_norm/scale"] = (self.hidden_size,)
        if not self.tied_head:
            shapes["head/kernel"] = (self.hidden_size, self.vocab_size)
        return shapes

    def _layer_shapes(self) -> dict[str, Shape]:
        hidden, inner = self.hidden_size, self.intermediate_size
        query, key = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        shapes: dict[str, Shape] = {"attention_norm/scale": (hidden,), "mlp_norm/scale": (hidden,)}
        for name, inputs, outputs, bias in [
            ("attention/query", hidden, query, self.qkv_bias),
            ("attention/key", hidden, key, self.qkv_bias),
            ("attention/value", hidden, key, self.qkv_bias),
            ("attention/out", query, hidden, self.out_bias),
            ("mlp/gate", hidden, inner, self.mlp_bias),
            ("mlp/up", hidden, inner, self.mlp_bias),
            ("mlp/down", inner, hidden, self.mlp_bias),
        ]:
            shapes[f"{name}/kernel"] = (inputs, outputs)
            if bias:
                shapes[f"{name}/bias"] = (outputs,)
        return shapes

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ModelSpec":
        layers = tuple(
            LayerSpec(**layer | {"rope": RopeSpec(**_with_tuples(layer["rope"]))})
            for layer in data["layers"]
        )
        return replace(cls(**data), layers=layers)


def _with_tuples(data: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in data.items()}
