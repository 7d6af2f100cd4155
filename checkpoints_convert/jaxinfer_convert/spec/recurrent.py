"""The mixers that keep a state of fixed size for each sequence."""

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


class ShortConvSpec(Spec, frozen=True, tag="short_conv"):
    """out_gate * convolution(in_gate * x), for three projections of the input."""

    channels: int
    width: int  # the tokens that the convolution sees, the newest included
    bias: bool = False

    @property
    def channel_axis(self) -> Axis:
        return Axis("mlp", self.channels)

    def parameters(self, hidden: Axis) -> Parameters:
        channels = self.channel_axis
        projection = linear(hidden, channels, self.bias)
        modules: dict[str, Parameters | None] = {
            "in_gate": projection,
            "out_gate": projection,
            "x": projection,
            "x_filter": _filter(self.width, channels, self.bias),
            "out": linear(channels, hidden, self.bias),
        }
        return nested({"conv": nested(modules)})


class GatedDeltaSpec(Spec, frozen=True, tag="gated_delta"):
    """Gated DeltaNet. Each key head, with its query, serves a run of value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    width: int  # of the convolution over queries, keys and values
    norm: NormSpec  # on each head's result, before the gate

    @property
    def head_axes(self) -> tuple[Axis, Axis]:
        """Of the queries or the keys, and of the values. They are sharded as attention's are."""
        keys = Axis("kv_heads", self.key_heads, self.key_dim)
        return keys, Axis("heads", self.value_heads, self.value_dim, groups=self.key_heads)

    def parameters(self, hidden: Axis) -> Parameters:
        keys, values = self.head_axes
        heads = values._replace(width=1)
        modules: dict[str, Parameters | None] = {}
        for name, axis in {"query": keys, "key": keys, "value": values}.items():
            modules |= {name: linear(hidden, axis), f"{name}_filter": _filter(self.width, axis)}
        modules |= {
            "gate": linear(hidden, values),
            "beta": linear(hidden, heads),
            "dt": linear(hidden, heads),
            "norm": self.norm.parameters(self.value_dim),
            "out": linear(values, hidden),
        }
        return nested({"delta": nested(modules) | _by_head(heads, "a_log", "dt_bias")})


class MambaSpec(Spec, frozen=True, tag="mamba2"):
    """Mamba-2. Each group's B and C serve a run of heads."""

    groups: int
    heads: int
    state_size: int
    head_dim: int
    width: int  # of the convolution over x, B and C
    norm_eps: float  # of an RMS norm on each group's results, after the gate
    bias: bool = False
    filter_bias: bool = False
    min_dt: float = 0.0
    max_dt: float = 0.0  # 0 is no limit

    @property
    def head_axes(self) -> tuple[Axis, Axis]:
        """Of B or C, and of x. They are sharded as attention's KV heads and queries are."""
        groups = Axis("kv_heads", self.groups, self.state_size)
        return groups, Axis("heads", self.heads, self.head_dim, groups=self.groups)

    def parameters(self, hidden: Axis) -> Parameters:
        groups, inner = self.head_axes
        heads = inner._replace(width=1)
        modules: dict[str, Parameters | None] = {}
        for name, axis in {"x": inner, "b": groups, "c": groups}.items():
            modules[name] = linear(hidden, axis, self.bias)
            modules[f"{name}_filter"] = _filter(self.width, axis, self.filter_bias)
        modules |= {
            "gate": linear(hidden, inner, self.bias),
            "dt": linear(hidden, heads, self.bias),
            "norm": {"scale": Parameter((inner,))},
            "out": linear(inner, hidden, self.bias),
        }
        return nested({"mamba": nested(modules) | _by_head(heads, "a_log", "dt_bias", "skip")})


def _filter(width: int, channels: Axis, bias: bool = False) -> Parameters:
    """A causal convolution of each channel. The last tap multiplies the newest token."""
    taps = {"taps": Parameter((plain_axis(width), channels))}
    return taps | {"bias": Parameter((channels,))} if bias else taps


def _by_head(heads: Axis, *names: str) -> Parameters:
    """In float32, because an error in a decay compounds with every token."""
    return dict.fromkeys(names, Parameter((heads,), dtype="float32"))


RecurrentSpec = ShortConvSpec | GatedDeltaSpec | MambaSpec
