"""What --hf-overrides changes: the weights that a conversion writes, only the spec, or nothing."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from jaxinfer_convert import generation, source
from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families import find_family
from jaxinfer_convert.overrides.editing import Values, edited
from jaxinfer_convert.spec import ModelSpec
from jaxinfer_convert.store import Checkpoint

logger = logging.getLogger(__name__)

AnyCheckpoint = TypeVar("AnyCheckpoint", bound=Checkpoint)
Keys = tuple[str, ...]  # from the top of the overrides down to one value

MAX_KEYS = 256


def of_the_weights(config: Config, overrides: Values) -> Values:
    """The overrides without which the model would convert differently, or not at all."""
    return _needed(config, overrides, _conversion)[0]


def refuse_those_of_the_weights(model: str, config: Config, overrides: Values) -> None:
    if needed := of_the_weights(config, overrides):
        raise CheckpointError(
            f"--hf-overrides cannot change {', '.join(needed)} of {model}, whose weights were "
            "laid out for its own config. Leave that out, or serve its Hugging Face folder."
        )


def warn_of_idle(config: Config, overrides: Values) -> None:
    if idle := _needed(config, overrides, _behaviour)[1]:
        logger.warning(
            "In --hf-overrides, these have no effect: %s. jaxinfer does not read them for this "
            "model, or they are so already",
            ", ".join(f"{'.'.join(keys)!r:.80}" for keys in idle),
        )


def applied(checkpoint: AnyCheckpoint, overrides: Values) -> AnyCheckpoint:
    """In memory only, with overrides that leave its weights as they are."""
    if not overrides:
        return checkpoint
    assets, manifest = checkpoint.assets, checkpoint.manifest
    config = source.read_config(assets)
    spec = with_overrides(manifest.spec, config, overrides)
    own, new = (
        generation.read_eos_ids(assets, spec.vocab_size, each)
        for each in (config, edited(config, overrides))
    )
    eos_ids = manifest.eos_token_ids if new == own else new
    return dataclasses.replace(
        checkpoint, manifest=replace(manifest, spec=spec, eos_token_ids=eos_ids)
    )


def with_overrides(stored: ModelSpec, config: Config, overrides: Values) -> ModelSpec:
    """`stored` was converted under `config`, and keeps what its tensors decided."""
    spec: ModelSpec = _rebased(stored, _spec(config), _spec(edited(config, overrides)))
    return spec


def _rebased(stored: Any, before: Any, after: Any) -> Any:
    """`stored`, with whatever differs between the other two."""
    if before == after or (stored is None and before is not None):
        return stored
    if isinstance(stored, Struct) and type(stored) is type(before) is type(after):
        parts = (stored, before, after)
        names = stored.__struct_fields__
        return type(stored)(**{n: _rebased(*(getattr(p, n) for p in parts)) for n in names})
    if isinstance(stored, tuple) and len(stored) == len(before) == len(after):
        return tuple(map(_rebased, stored, before, after))
    return after


def _spec(config: Config) -> ModelSpec:
    return find_family(config).read_spec(config)


def _conversion(config: Config) -> object:
    """All that a conversion takes from a config."""
    quantization = config.get("quantization_config")
    return find_family(config), _spec(config).parameters(), quantization


def _behaviour(config: Config) -> object:
    quantization = config.get("quantization_config")
    return find_family(config), _spec(config), quantization, generation.stated_eos_ids(config)


def _needed(
    config: Config, overrides: Values, outcome: Callable[[Config], object]
) -> tuple[Values, list[Keys]]:
    """The overrides without each key that `outcome` does not depend on, and those keys."""
    if not overrides:
        return {}, []
    candidates = list(_all_keys(overrides))
    whole, idle = outcome(edited(config, overrides)), list[Keys]()
    for keys in candidates:
        if any(keys[: len(parent)] == parent for parent in idle):
            continue
        fewer = _without(overrides, keys)
        try:
            is_idle = outcome(edited(config, fewer)) == whole
        except CheckpointError:
            is_idle = False
        if is_idle:
            overrides = fewer
            idle.append(keys)
    return overrides, idle


def _all_keys(overrides: Values) -> Iterator[Keys]:
    """Each object before what it holds."""
    pending: list[tuple[Keys, Any]] = [((key,), value) for key, value in overrides.items()]
    for keys, value in pending:
        if len(pending) > MAX_KEYS:
            raise CheckpointError(f"--hf-overrides takes at most {MAX_KEYS} keys. Give fewer.")
        yield keys
        if isinstance(value, dict):
            pending += [((*keys, key), inner) for key, inner in value.items()]


def _without(values: Values, keys: Keys) -> Values:
    first, *rest = keys
    if rest:
        return {**values, first: _without(values[first], tuple(rest))}
    return {key: value for key, value in values.items() if key != first}
