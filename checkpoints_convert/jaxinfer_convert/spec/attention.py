"""The mixers that attend over a KV cache, and their positions."""

from typing import Literal

from jaxinfer_convert.spec.norm import NormSpec
from jaxinfer_convert.spec.parameter import (
    Axis,
    Parameter,
    Parameters,
    Spec,
    linear,
    nested,
)

RopeKind = Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"]


class RopeSpec(Spec, frozen=True):
    """Rotary positions. Dimension i is paired with i + dims / 2."""

    dims: int
    theta: float
    kind: RopeKind = "default"
    factor: float = 1.0
    original_context: int = 0
    amplitude: float = 1.0  # multiplies the sines and cosines
    # llama3 and yarn blend between frequencies that turn this often in the original context.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    whole_dims: bool = True  # yarn: round the ends of the blend outwards
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    turning_pairs: int = 0  # proportional: only this many, the fastest, are rotated

    def longest_context(self, stated: int) -> int:
        """Some configs state the context before scaling, which then reaches further."""
        unscaled = {"linear": stated, "dynamic": stated, "yarn": self.original_context}
        return max(stated, int(unscaled.get(self.kind, 0) * self.factor))


class QueryGain(Spec, frozen=True):
    """A query is scaled by 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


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
    whole_qk_norm: bool = False  # `qk_norm`, an RMS norm without bias, spans all the heads
    output_gate: bool = False  # the heads' results are scaled by the sigmoid of a projection
    sinks: bool = False  # a learned score for each head joins the softmax's denominator
    query_gain: QueryGain | None = None
    keys_as_values: bool = False  # the values are the keys before their norm and rotation
    value_norm_eps: float | None = None  # of an RMS norm without weights on each head's value
    kv_source: int | None = None  # an earlier layer, whose keys and values this one reads
    is_causal: bool = True  # or else a token sees its whole sequence, as in an encoder

    @property
    def head_axes(self) -> tuple[Axis, Axis]:
        """Of the queries, and of the keys or the values."""
        heads = Axis("heads", self.num_heads, self.head_dim, groups=self.num_kv_heads)
        return heads, Axis("kv_heads", self.num_kv_heads, self.head_dim)

    @property
    def projections(self) -> tuple[str, ...]:
        """Of the layer's input."""
        kv = ["key"] if self.keys_as_values else ["key", "value"]
        gate = ["gate"] if self.output_gate else []
        return "query", *(kv if self.kv_source is None else []), *gate

    def parameters(self, hidden: Axis) -> Parameters:
        heads, kv_heads = self.head_axes
        outputs = {"query": heads, "key": kv_heads, "value": kv_heads, "gate": heads}
        sinks = {"sinks": Parameter((heads._replace(width=1),))}
        return nested(
            {
                **{
                    f"attention/{name}": linear(hidden, outputs[name], self.qkv_bias)
                    for name in self.projections
                },
                "attention/out": linear(heads, hidden, self.out_bias),
                "attention": sinks if self.sinks else None,
                "query_norm": self._norm_parameters(heads),
                "key_norm": self._norm_parameters(kv_heads) if self.kv_source is None else None,
            }
        )

    def _norm_parameters(self, heads: Axis) -> Parameters | None:
        if self.qk_norm is None:
            return None
        if self.whole_qk_norm:
            return {"scale": Parameter((heads,))}
        return self.qk_norm.parameters(self.head_dim)

    def longest_context(self, stated: int) -> int:
        return self.rope.longest_context(stated) if self.rope else stated

    def cost(self, context: float) -> tuple[float, float]:
        """The cached elements that one query reads, and its products with them."""
        for_a_head = 2 * self.head_dim * min(context, self.window or context)
        return for_a_head * self.num_kv_heads, for_a_head * self.num_heads
