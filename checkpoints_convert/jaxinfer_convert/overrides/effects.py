"""What --hf-overrides changes: the weights that a conversion writes, only the spec, or nothing."""

import dataclasses
import logging
from collections.abc import Callable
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
_ABSENT = object()
_NONSENSE = "?"  # whatever reads a key refuses this as its value, or is changed by it


def of_the_weights(config: Config, overrides: Values) -> Values:
    """The overrides without which the model would convert differently, or not at all."""
    if overrides:
        keys, whole = list(_entries(overrides)), _conversion(edited(config, overrides))
        for each in keys:
            fewer = _with(overrides, each, _ABSENT)
            overrides = fewer if _gives(whole, _conversion, config, fewer) else overrides
    return overrides


def refuse_those_of_the_weights(model: str, config: Config, overrides: Values) -> None:
    if needed := of_the_weights(config, overrides):
        raise CheckpointError(
            f"--hf-overrides cannot change {', '.join(needed)} of {model}, whose weights were "
            "laid out for its own config. Leave that out, or serve its Hugging Face folder."
        )


def warn_of_idle(config: Config, overrides: Values) -> None:
    if not overrides:
        return
    entries, whole = _entries(overrides), _behaviour(edited(config, overrides))
    unread, redundant = list[str](), list[str]()
    for keys, value in entries.items():
        is_leaf = not (value and isinstance(value, dict))
        if is_leaf and _gives(whole, _behaviour, config, _with(overrides, keys, _ABSENT)):
            is_unread = _gives(whole, _behaviour, config, _with(overrides, keys, _NONSENSE))
            (unread if is_unread else redundant).append(".".join(keys)[:80])
    if unread:
        logger.warning("In --hf-overrides, these have no effect on this model: %s", unread)
    if redundant:
        logger.info("In --hf-overrides, these have no effect, as they hold anyway: %s", redundant)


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


def _gives(
    expected: object, outcome: Callable[[Config], object], config: Config, overrides: Values
) -> bool:
    try:
        return outcome(edited(config, overrides)) == expected
    except CheckpointError:
        return False


def _entries(overrides: Values) -> dict[Keys, Any]:
    """Each object comes before what it holds."""
    entries: list[tuple[Keys, Any]] = [((key,), value) for key, value in overrides.items()]
    for keys, value in entries:
        if len(entries) > MAX_KEYS:
            raise CheckpointError(f"--hf-overrides takes at most {MAX_KEYS} keys. Give fewer.")
        if isinstance(value, dict):
            entries += [((*keys, key), inner) for key, inner in value.items()]
    return dict(entries)


def _with(values: Values, keys: Keys, value: object) -> Values:
    """Unchanged, if it has no such entry."""
    if keys[0] not in values:
        return values
    changed = _with(values[keys[0]], keys[1:], value) if keys[1:] else value
    return {key: each for key, each in {**values, keys[0]: changed}.items() if each is not _ABSENT}
