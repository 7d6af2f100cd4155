"""Rotary settings, from either of the layouts that transformers has written."""

import math
from functools import partial

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.spec import RopeSpec


def rope_section(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rope(config: Config, head_dim: int, context: int) -> RopeSpec:
    """For a family that rotates all of each head."""
    for section in (config, rope_section(config)):
        section.require("partial_rotary_factor", 1.0)
    return read_partial_rope(config, head_dim, context)


def read_rotary_dim_rope(config: Config, head_dim: int, context: int) -> RopeSpec:
    """MiniMax gives the rotated part of a head as a size."""
    share = config.count("rotary_dim", head_dim) / head_dim
    return read_partial_rope(config.with_defaults(partial_rotary_factor=share), head_dim, context)


def read_proportional_rope(config: Config, head_dim: int, context: int) -> RopeSpec:
    """Gemma 4 may pair dimensions as if it rotated all of a head, and turn only the first pairs."""
    rope = rope_section(config)
    if rope.get("rope_type") != "proportional":
        return read_rope(config, head_dim, context)
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    if share > 1:
        rope.refuse("partial_rotary_factor", "it must not exceed 1")
    return replace(
        _plain(config, head_dim, head_dim),
        kind="proportional",
        factor=_factor(rope, 1.0),
        turning_pairs=int(share * head_dim // 2),
    )


def read_partial_rope(config: Config, head_dim: int, context: int, phi: bool = False) -> RopeSpec:
    """For a family that follows `partial_rotary_factor`. Phi has older names for longrope."""
    rope = rope_section(config)
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    plain = _plain(config, int(head_dim * share), head_dim)
    original = config.count(
        "original_max_position_embeddings", rope.count("original_max_position_embeddings", context)
    )
    kind_key = "rope_type" if rope.get("rope_type") else "type"
    if rope.get("full_attention"):
        rope.refuse("full_attention", "this family has one rope for all of its layers")
    kind = rope.get(kind_key, "default")
    match "longrope" if phi and kind in ("su", "yarn") else kind:
        case "default":
            return plain
        case "linear":
            return replace(plain, kind="linear", factor=_factor(rope))
        case "dynamic":
            return replace(plain, kind="dynamic", factor=_factor(rope), original_context=context)
        case "llama3":
            return replace(
                plain,
                kind="llama3",
                factor=_factor(rope),
                original_context=original,
                slow_turns=rope.number("low_freq_factor"),
                fast_turns=rope.number("high_freq_factor"),
            )
        case "yarn":
            return _yarn(rope, plain, original, context)
        case "longrope":
            return _longrope(rope, plain, original, context)
        case _:
            return rope.refuse(kind_key, "use default, linear, dynamic, llama3, yarn or longrope")


def _plain(config: Config, dims: int, head_dim: int) -> RopeSpec:
    rope = rope_section(config)
    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    if theta <= 1:
        (rope if rope.get("rope_theta") is not None else config).refuse(
            "rope_theta", "it must be above 1"
        )
    if dims % 2 or not 0 < dims <= head_dim:
        config.refuse("head_dim", f"rotary positions need an even part of a head, not {dims}")
    return RopeSpec(dims, theta)


def yarn_gain(factor: float, weight: float) -> float:
    """YaRN's `mscale`."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _factor(rope: Config, default: float | None = None) -> float:
    factor = rope.number("factor", default)
    if factor == 0:
        rope.refuse("factor", "it must be above 0")
    return factor


def _yarn(rope: Config, plain: RopeSpec, original: int, context: int) -> RopeSpec:
    factor = _factor(rope, context / original)
    gain = partial(yarn_gain, factor)
    amplitude = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    return replace(
        plain,
        kind="yarn",
        factor=factor,
        original_context=original,
        amplitude=rope.number("attention_factor", amplitude),
        slow_turns=rope.number("beta_slow", 0) or 1.0,
        fast_turns=rope.number("beta_fast", 0) or 32.0,
        whole_dims=rope.flag("truncate", True),
    )


def _longrope(rope: Config, plain: RopeSpec, original: int, context: int) -> RopeSpec:
    factor = _factor(rope, context / original)
    if original < 2:
        rope.refuse("original_max_position_embeddings", "it must be above 1")
    amplitude = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
    return replace(
        plain,
        kind="longrope",
        original_context=original,
        amplitude=rope.number("attention_factor", amplitude),
        short_factors=rope.numbers("short_factor", plain.dims // 2),
        long_factors=rope.numbers("long_factor", plain.dims // 2),
    )
