"""What the Responses API remembers between requests, in memory."""

import threading
from collections import OrderedDict
from collections.abc import Mapping

MAX_BYTES = 128 << 20
ENTRY_BYTES = 256  # Python's own cost for a key, a value and their place in the order


class ResponseStore:
    """JSON values by key. When it is full, the least recently used leave. Thread-safe."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._values: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def put(self, values: Mapping[str, bytes]) -> None:
        with self._lock:
            for key, value in values.items():
                self._remove(key)
                if len(value) <= self._max_bytes // 2:  # or else it would push out all others
                    self._values[key] = value
                    self._bytes += len(value) + ENTRY_BYTES
            while self._bytes > self._max_bytes:
                self._remove(next(iter(self._values)))

    def delete(self, key: str) -> None:
        with self._lock:
            self._remove(key)

    def _remove(self, key: str) -> None:
        if key in self._values:
            self._bytes -= len(self._values.pop(key)) + ENTRY_BYTES
