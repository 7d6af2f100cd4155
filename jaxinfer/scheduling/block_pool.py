"""The pages of the KV cache, and the prefix cache over them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def page_key(parent: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    """Names a full page by everything before it. A collision would serve another's context."""
    return hashlib.sha256(parent + array("i", tokens).tobytes() + images).digest()


def root_key(salt: str) -> bytes:
    return hashlib.sha512(salt.encode(errors="surrogatepass")).digest()


class PagePool:
    """A page that nobody holds is free. It keeps its key, and can be shared, until it is reused."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._free = OrderedDict.fromkeys(range(size))  # in the order of reuse
        self._key_of: dict[int, bytes] = {}
        self._page_of: dict[bytes, int] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def is_free(self, page: int) -> bool:
        return page in self._free

    def allocate(self) -> int:
        page, _ = self._free.popitem(last=False)
        self.forget(page)
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self._free.pop(page, None)
        self._holders[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        """The end of a sequence is the least likely to be shared, so it is reused first."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                if page not in self._key_of:
                    self._free.move_to_end(page, last=False)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def forget(self, page: int) -> None:
        if (key := self._key_of.pop(page, None)) is not None:
            del self._page_of[key]
