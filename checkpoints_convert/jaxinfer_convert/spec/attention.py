"""The mixers that attend over a KV cache, and their positions."""

from typing import Literal

from jaxinfer_convert.spec.norm import NormSpec
from jaxinfer_convert.spec.parameter import (
    Axis,
    Parameters,
    Spec,
    linear,
    nested,
)


class RopeSpec(Spec, frozen=True):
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


class AttentionSpec(Spec, frozen=True, tag="attention"):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec | None = None
    window: int = 0  # the tokens that a query sees, itself included; 0 is all
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: NormSpec | None = None  # on each head's query and key, before rotation
    alibi_slopes: tuple[float, ...] = ()
    qkv_clip: float = 0.0  # 0 is off
    soft_cap: float = 0.0  # 0 is off

    @property
    def head_axes(self) -> tuple[Axis, Axis]:
        """Of the queries, and of the keys or the values."""
        heads = Axis("heads", self.num_heads, self.head_dim, groups=self.num_kv_heads)
        return heads, Axis("kv_heads", self.num_kv_heads, self.head_dim)

    def parameters(self, hidden: Axis) -> Parameters:
        heads, kv_heads = self.head_axes
        qk_norm = self.qk_norm.parameters(self.head_dim) if self.qk_norm else None
        return nested(
            {
                "attention/query": linear(hidden, heads, self.qkv_bias),
                "attention/key": linear(hidden, kv_heads, self.qkv_bias),
                "attention/value": linear(hidden, kv_heads, self.qkv_bias),
                "attention/out": linear(heads, hidden, self.out_bias),
                "query_norm": qk_norm,
                "key_norm": qk_norm,
            }
        )

    def longest_context(self, stated: int) -> int:
        """Some configs state the context before RoPE scaling, which then reaches further."""
        if self.rope is None:
            return stated
        unscaled = {"linear": stated, "dynamic": stated, "yarn": self.rope.original_context}
        return max(stated, int(unscaled.get(self.rope.kind, 0) * self.rope.factor))
