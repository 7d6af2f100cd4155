"""Typed access to a Hugging Face config.json."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from jaxinfer_convert.errors import CheckpointError

T = TypeVar("T")


class Config:
    """One JSON object of a config file. A null counts as absent; errors name the key."""

    def __init__(self, values: dict[str, Any], origin: Path | str) -> None:
        self._values = values
        self.origin = origin

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def names(self) -> list[str]:
        return list(self._values)

    def values(self) -> dict[str, Any]:
        return dict(self._values)

    def with_defaults(self, **defaults: Any) -> "Config":
        """A family's defaults fill the keys that are left out, but not those that are null."""
        return Config(defaults | self._values, self.origin)

    def with_values(self, **values: Any) -> "Config":
        return Config(self._values | values, self.origin)

    def choice(self, key: str, meanings: Mapping[str, T]) -> T:
        if str(self.get(key)) not in meanings:
            self.refuse(key, f"jaxinfer supports {', '.join(meanings)}")
        return meanings[self.get(key)]

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if value != int(value) or value < 1:
            self.refuse(key, "it must be a whole number above 0")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_number(value):
            self.refuse(key, "it must be a number, 0 or above")
        return float(value)

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self.get(key)
        if not (
            isinstance(values, list) and len(values) == length and all(map(_is_number, values))
        ):
            self.refuse(key, f"it must be a list of {length} numbers")
        return tuple(map(float, values))

    def per_layer(self, key: str, layers: int, known: tuple[T, ...]) -> list[T] | None:
        values = self.get(key)
        if values is not None and not (
            isinstance(values, list) and len(values) == layers and all(v in known for v in values)
        ):
            choices = " or ".join(map(str, known))
            self.refuse(key, f"it must give {choices} for each of {layers} layers")
        return values

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "it must be true or false")
        return value

    def section(self, key: str) -> "Config":
        values = self.get(key, {})
        if not isinstance(values, dict):
            self.refuse(key, "it must be an object")
        return Config(values, self.origin)

    def require(self, key: str, *supported: Any) -> None:
        """Refuse a setting that would change the mathematics in a way that we do not follow."""
        if self.get(key, supported[0]) not in supported:
            self.refuse(key, f"jaxinfer supports only {' or '.join(map(repr, supported))} here")

    def refuse(self, key: str, cure: str) -> NoReturn:
        value = self.get(key)
        found = "missing" if value is None else f"{value!r:.80}"
        raise CheckpointError(f"{self.origin}: `{key}` is {found}; {cure}.")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and value >= 0
