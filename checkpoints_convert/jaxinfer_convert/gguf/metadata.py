"""Typed access to a file's metadata, which notes the keys that nothing has read."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.gguf.header import Header

MAX_LAYERS = 1024
MAX_COUNT = 4096  # of heads or experts


class Metadata(Config):
    """The keys under one prefix. A list with the same value for every layer counts as a number."""

    def __init__(self, header: Header, prefix: str) -> None:
        values = {
            k.removeprefix(prefix): v for k, v in header.values.items() if k.startswith(prefix)
        }
        super().__init__(values, header.file)
        self.header, self._prefix, self._unread = header, prefix, set(values)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return super().get(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        values = self.get(key)
        if isinstance(values, list) and len(set(values)) == 1:
            self._values[key] = values[0]
        return super().number(key, default)

    def up_to(self, key: str, most: int, default: int | None = None) -> int:
        """A whole number, which may be 0."""
        value = self.number(key, default)
        if value != int(value) or value > most:
            self.refuse(key, f"it must be a whole number, at most {most}")
        return int(value)

    def array(self, key: str, kinds: type | tuple[type, ...], length: int | None = None) -> list:
        values = self.get(key)
        if not (isinstance(values, list) and all(isinstance(value, kinds) for value in values)):
            self.refuse(key, "it must be a list, of the usual type. Download the file again")
        if length not in (None, len(values)):
            self.refuse(key, f"it must have {length} entries")
        return values

    def by_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """Any further entries are for multi-token prediction layers."""
        if not isinstance(self.get(key), list):
            return [int(self.number(key, default))] * layers
        if len(values := self.array(key, int)) < layers:
            self.refuse(key, f"it must have an entry for each of {layers} layers")
        return values[:layers]

    def has_tensor(self, pattern: str) -> bool:
        """In any layer."""
        return any(re.fullmatch(rf"(blk\.\d+\.)?{pattern}", name) for name in self.header.tensors)

    def refuse_unread(self, harmless: str, off: Mapping[str, tuple] | None = None) -> None:
        """Other than the keys that match `harmless`, or have one of their values in `off`."""
        for key in sorted(self._unread):
            if not (re.fullmatch(harmless, key) or self.get(key) in (off or {}).get(key, ())):
                self.refuse(key, "jaxinfer does not follow it here. Use the original safetensors")

    def refuse(self, key: str, cure: str) -> NoReturn:
        value = self.get(key)
        found = "missing" if value is None else f"{value!r:.80}"
        raise CheckpointError(f"{self.origin}: `{self._prefix}{key}` is {found}; {cure}.")
