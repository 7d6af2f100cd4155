"""The LoRA adapters that the host holds, by name."""

import hashlib
import logging
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxinfer.errors import RequestError
from jaxinfer.frontend.assets import own_templates
from jaxinfer.scheduling.sequence import Adapter
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.finding import find_adapter
from jaxinfer_convert.lora import Factors, read_factors
from jaxinfer_convert.update import WeightNames

logger = logging.getLogger(__name__)

MAX_PINNED = 4096
MAX_NAME_CHARACTERS = 256
NOT_ENABLED = "This engine serves no adapters. Start it with --enable-lora, or enable_lora=True."


@dataclass(frozen=True)
class AdapterReader:
    names: WeightNames
    dtype: str
    max_rank: int
    download_dir: Path | None
    chat_template: str | None

    def read(self, name: str, path: str) -> Adapter:
        """`path` is a folder or a hub id. Nothing of its files is needed afterwards."""
        if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable() and "," not in name):
            raise RequestError(
                f"An adapter's name has 1 to {MAX_NAME_CHARACTERS} printable characters, and no "
                "comma. Choose another.",
                "lora_name",
            )
        try:
            folder = find_adapter(path, self.download_dir)
            read = read_factors(folder, self.names, self.max_rank)
            template = own_templates(folder, is_vision=False).get("default")
        except (CheckpointError, OSError) as error:
            raise RequestError(f"The adapter {name} cannot be used. {error}", "lora_path") from None
        if self.chat_template and template not in (None, self.chat_template):
            logger.warning(
                "The adapter %s has a chat template of its own, and the model's is used. "
                "To use the adapter's, give it as --chat-template",
                name,
            )
        digest, factors = hashlib.sha256(name.encode()), {}
        for kernel, pair in sorted(read.items()):
            factors[kernel] = Factors(*(np.ascontiguousarray(m, self.dtype) for m in pair))
            digest.update(f"\0{kernel} {len(pair.down)}".encode())
            for matrix in factors[kernel]:
                digest.update(matrix.view(np.uint8).data)
        logger.info("The adapter %s changes %d projections", name, len(factors))
        return Adapter(name, digest.digest(), factors)


@dataclass
class Loaded:
    adapter: Adapter
    path: str
    is_pinned: bool


class AdapterRegistry:
    """Thread-safe. A key is a name on a server, and a LoRARequest's number in Python."""

    def __init__(
        self, reader: AdapterReader | None = None, device_slots: int = 0, max_unpinned: int = 1
    ) -> None:
        self.device_slots = device_slots
        self._reader = reader
        self._max_unpinned = max_unpinned
        self._loaded: dict[str | int, Loaded] = {}  # the unpinned, least recently used first
        self._lock = threading.Lock()

    def load(self, key: str | int, name: str, path: str, is_pinned: bool) -> Adapter:
        """It replaces any other under that key, but only once it has been read."""
        if not self._reader:
            raise RequestError(NOT_ENABLED, "lora_request")
        adapter = self._reader.read(name, path)
        with self._lock:
            unpinned = [other for other, each in self._loaded.items() if not each.is_pinned]
            if key not in self._loaded and len(self._loaded) - len(unpinned) >= MAX_PINNED:
                raise RequestError(f"{MAX_PINNED} adapters are loaded. Unload one first.")
            if not (is_pinned or key in self._loaded) and len(unpinned) >= self._max_unpinned:
                del self._loaded[unpinned[0]]
            self._loaded[key] = Loaded(adapter, path, is_pinned)
        return adapter

    def find(self, key: str | int) -> Loaded | None:
        with self._lock:
            if (found := self._loaded.get(key)) and not found.is_pinned:
                self._loaded[key] = self._loaded.pop(key)
            return found

    def unload(self, key: str | int) -> bool:
        with self._lock:
            return self._loaded.pop(key, None) is not None

    def all(self) -> dict[str | int, Loaded]:
        with self._lock:
            return dict(self._loaded)
