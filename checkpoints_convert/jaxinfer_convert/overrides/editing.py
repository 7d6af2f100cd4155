"""A config with --hf-overrides in it, whichever layout of transformers either is written in."""

from collections.abc import Mapping
from typing import Any

from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families.rope import rope_section

Values = Mapping[str, Any]

MAX_LAYERS = 4096
_LAYER_COUNTS = "num_hidden_layers", "n_layer", "n_layers"
_PARTS = "text_config", "vision_config", "audio_config"
_OF_THE_WRAPPER = *_PARTS, "architectures", "model_type", "quantization_config"
_ROPES = "rope_scaling", "rope_parameters"
_ROPE_TYPES = "rope_type", "type"
_LAYER_KINDS = "full_attention", "sliding_attention"
# They are kept beside a rope's scaling, and are no part of it.
_GEOMETRY = "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"


def edited(config: Config, overrides: Values) -> Config:
    """The text model gets its keys, whether or not it or the overrides have a `text_config`."""
    if not overrides:
        return config
    given = Config(dict(overrides), "--hf-overrides")
    text = given.section("text_config").values()
    own = {key: value for key, value in overrides.items() if key != "text_config"}
    if config.get("text_config"):
        shared = {key: value for key, value in own.items() if key not in _OF_THE_WRAPPER}
        own["text_config"] = shared | text
    else:
        own |= text
    return Config(_edited(config, own, is_part=False), f"{config.origin} with --hf-overrides")


def _edited(config: Config, overrides: Values, is_part: bool) -> dict[str, Any]:
    """As in vLLM, an object replaces the config's own, but is merged into it within a part."""
    values = _with_layers_cut(config.values(), overrides)
    for key, value in overrides.items():
        if isinstance(value, dict) and key in _PARTS:
            value = _edited(config.section(key), value, is_part=True)
        elif isinstance(value, dict) and is_part:
            value = config.section(key).values() | value
        values[key] = value
    if overrides.keys() & {*_ROPES, "rope_theta"}:
        values |= _rope(config, Config(dict(overrides), "--hf-overrides"), is_part)
    return values


def _with_layers_cut(values: dict[str, Any], overrides: Values) -> dict[str, Any]:
    """With fewer layers, what is listed for each layer is shortened too."""
    for name in overrides.keys() & _LAYER_COUNTS:
        if type(count := overrides[name]) is not int or not 0 < count <= MAX_LAYERS:
            raise CheckpointError(f"--hf-overrides needs 1 to {MAX_LAYERS} as `{name}`.")
        for key, value in values.items():
            is_by_layer = ("layer" in key and isinstance(value, list)) or key.endswith("_pattern")
            if is_by_layer and isinstance(value, list | str) and len(value) == values.get(name):
                values[key] = value[:count]
    return values


def _rope(config: Config, overrides: Config, merges: bool) -> dict[str, Any]:
    """Readers take one of the two names, and a theta inside it before the one beside it."""
    if len(named := [key for key in _ROPES if key in overrides.names()]) > 1:
        named = [key for key in named if overrides.get(key)] or named[:1]
    if len(named) > 1:
        raise CheckpointError("--hf-overrides has rope_scaling and rope_parameters. Give one.")
    given = overrides.section(named[0]).values() or {"rope_type": "default"} if named else {}
    own = rope_section(config)
    if not (given or own.names()):  # a family may have a default for it
        return {}
    old, new = _by_kind(own), _by_kind(Config(given, overrides.origin))
    ropes = {kind: _scaled(old.get(kind, {}), new.get(kind, {}), merges) for kind in old | new}
    far = ropes[_LAYER_KINDS[0]]
    if theta := overrides.get("rope_theta"):
        far["rope_theta"] = new.get(_LAYER_KINDS[0], {}).get("rope_theta", theta)
    if any(key in _LAYER_KINDS for key in (*own.names(), *given)):
        return {"rope_scaling": None, "rope_parameters": ropes}
    return {"rope_scaling": far, "rope_parameters": None}


def _by_kind(rope: Config) -> dict[str, dict[str, Any]]:
    """Where layers differ, a plain rope is that of the layers that see the whole context."""
    if any(kind in rope.names() for kind in _LAYER_KINDS):
        return {kind: rope.section(kind).values() for kind in _LAYER_KINDS}
    return {_LAYER_KINDS[0]: rope.values()}


def _scaled(old: dict[str, Any], new: dict[str, Any], merges: bool) -> dict[str, Any]:
    if not any(key in new for key in _ROPE_TYPES):
        return old | new
    kept = old.keys() - _ROPE_TYPES if merges else old.keys() & _GEOMETRY
    return {key: value for key, value in old.items() if key in kept} | new
