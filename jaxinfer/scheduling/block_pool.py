"""A pool of pages, handed out in blocks, and the prefix cache over those blocks."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from jaxinfer.scheduling.sequence import Adapter


def block_key(parent: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    """A hash of a full block and all before it. A collision would serve another's context."""
    return hashlib.sha256(parent + array("i", tokens).tobytes() + images).digest()


def root_key(salt: str, adapter: Adapter | None = None) -> bytes:
    """The parent of a sequence's first block."""
    salted = hashlib.sha512(salt.encode(errors="surrogatepass")).digest()
    return hashlib.sha512(salted + (adapter.key if adapter else b"")).digest()


@dataclass(eq=False, slots=True)
class Block:
    pages: list[int]
    holders: int = 1
    key: Hashable = None  # while it is in the prefix cache


class BlockPool:
    """A cached block that no sequence holds counts as free, and is evicted when pages run out."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = self.free_pages = num_pages
        self._unused = list(reversed(range(num_pages)))
        self._cached: dict[Hashable, Block] = {}
        self._evictable: OrderedDict[Block, None] = OrderedDict()  # least recently used first

    def find(self, key: Hashable) -> Block | None:
        return self._cached.get(key)

    def allocate(self, size: int) -> Block:
        """A block of `size` pages. The caller has checked `free_pages`."""
        while len(self._unused) < size:
            self.forget(next(iter(self._evictable)).key)
        pages = self._unused[-size:]
        del self._unused[-size:]
        self.free_pages -= size
        return Block(pages)

    def share(self, block: Block) -> None:
        if not block.holders:
            del self._evictable[block]
            self.free_pages -= len(block.pages)
        block.holders += 1

    def touch(self, block: Block) -> None:
        """Make a cached block that nobody holds the last to be evicted."""
        self._evictable.move_to_end(block)

    def release(self, block: Block) -> None:
        block.holders -= 1
        if block.holders:
            return
        self.free_pages += len(block.pages)
        if block.key is None:
            self._unused += block.pages
        else:
            self._evictable[block] = None

    def publish(self, block: Block, key: Hashable) -> None:
        """Add a held block to the prefix cache, unless an equal one is there."""
        if self._cached.setdefault(key, block) is block:
            block.key = key

    def forget(self, key: Hashable) -> None:
        """Drop a block from the prefix cache. Sequences that hold it keep it."""
        if block := self._cached.pop(key, None):
            block.key = None
            if not block.holders:
                del self._evictable[block]
                self._unused += block.pages
