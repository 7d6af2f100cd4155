"""How the layers' caches share the device's memory, and how many tokens that memory holds.

Layers with equal cache specs form a group. A block holds `block_size` tokens for all the layers of
one group, and is made of pages. A page holds those tokens for `Pool.depth` layers, which divides
the size of every group. So groups of any size draw equal pages from one pool, with no padding.

Gemma 3 27B has 10 full and 52 windowed layers. Its pages are 2 layers deep, a full block takes 5
pages, and a windowed block 26. A model with one kind of layer has one page in a block.

`num_blocks` counts memory in blocks of all the layers: 31 pages each in that example.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxinfer.scheduling.cache_specs import CacheSpec, blocks_for


class Pool(NamedTuple):
    page_format: Hashable
    depth: int  # layers in a page
    width: int  # pages for each of `num_blocks`


class Group(NamedTuple):
    spec: CacheSpec
    pool: int
    tables: range  # a page table for each page of a block


class LayerPlace(NamedTuple):
    pool: int
    level: int  # which of a page's layers it is
    table: int


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    pools: tuple[Pool, ...]
    groups: tuple[Group, ...]
    layers: tuple[LayerPlace, ...]

    @classmethod
    def of(cls, specs: Sequence[CacheSpec], block_size: int) -> "CacheLayout":
        """`specs` has one for each layer."""
        sizes = Counter(specs)
        pools: list[Pool] = []
        groups: dict[CacheSpec, Group] = {}
        table = 0
        for page_format in dict.fromkeys(spec.page_format for spec in specs):
            members = {spec: n for spec, n in sizes.items() if spec.page_format == page_format}
            depth = math.gcd(*members.values())
            for spec, size in members.items():
                groups[spec] = Group(spec, len(pools), range(table, table + size // depth))
                table += size // depth
            pools.append(Pool(page_format, depth, sum(members.values()) // depth))
        layers = []
        for index, spec in enumerate(specs):
            group = groups[spec]
            page, level = divmod(specs[:index].count(spec), pools[group.pool].depth)
            layers.append(LayerPlace(group.pool, level, group.tables[page]))
        return cls(block_size, tuple(pools), tuple(groups.values()), tuple(layers))

    @property
    def num_tables(self) -> int:
        return sum(pool.width for pool in self.pools)

    def blocks_needed(self, length: int, step_tokens: int) -> int:
        """The least `num_blocks` in which one sequence can grow to `length`."""
        pages = self._most_pages(length, step_tokens)
        return max(-(-own // pool.width) for own, pool in zip(pages, self.pools, strict=True))

    def capacity(self, num_blocks: int, length: int, step_tokens: int) -> int:
        """The tokens that the cache holds in sequences of `length`, with one of them in prefill."""
        tokens = blocks_for(length, self.block_size) * self.block_size
        decoding, prefilling = self._most_pages(length, 1), self._most_pages(length, step_tokens)
        return min(
            max(0, num_blocks * pool.width - (peak - steady)) * tokens // steady
            for pool, steady, peak in zip(self.pools, decoding, prefilling, strict=True)
        )

    def _most_pages(self, length: int, step_tokens: int) -> list[int]:
        """That one sequence holds in each pool."""
        pages = [0] * len(self.pools)
        for spec, pool, tables in self.groups:
            pages[pool] += len(tables) * spec.most_blocks(length, step_tokens, self.block_size)
        return pages
