"""How the layers' caches share the device's memory, and how many tokens that memory holds.

Layers with equal cache specs form a group. A block holds `block_size` tokens for all the layers of
one group, and is made of pages. A page holds those tokens for `Pool.depth` layers, which divides
the size of every group. So groups of any size draw equal pages from one pool, with no padding.

Gemma 3 27B has 10 full and 52 windowed layers. Its pages are 2 layers deep, a full block takes 5
pages, and a windowed block 26. A model with one kind of layer has one page in a block.

`num_blocks` counts memory in blocks of all the layers: 31 pages each in that example.

Recurrent layers have no blocks. Each of `num_states` holds one sequence's state in all of them.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxinfer.scheduling.cache_specs import CacheSpec, KVSpec, RecurrentState, SharedKV, blocks_for


class Pool(NamedTuple):
    page_format: Hashable
    depth: int  # layers in a page
    width: int  # pages for each of `num_blocks`


class Group(NamedTuple):
    spec: KVSpec
    pool: int
    tables: range  # a page table for each page of a block


class LayerPlace(NamedTuple):
    pool: int
    level: int  # which of a page's layers it is
    table: int


class StatePool(NamedTuple):
    state_format: Hashable
    depth: int  # layers


class StatePlace(NamedTuple):
    pool: int  # of `state_pools`
    level: int  # which of its layers it is


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    pools: tuple[Pool, ...]
    groups: tuple[Group, ...]
    state_pools: tuple[StatePool, ...]
    layers: tuple[LayerPlace | StatePlace | None, ...]

    @classmethod
    def of(cls, specs: Sequence[CacheSpec | None], block_size: int) -> "CacheLayout":
        """`specs` has one for each layer, or None for a layer with no mixer."""
        sizes = Counter(spec for spec in specs if isinstance(spec, KVSpec))
        pools: list[Pool] = []
        groups: dict[KVSpec, Group] = {}
        table = 0
        for page_format in dict.fromkeys(spec.page_format for spec in sizes):
            members = {spec: n for spec, n in sizes.items() if spec.page_format == page_format}
            depth = math.gcd(*members.values())
            for member, size in members.items():
                groups[member] = Group(member, len(pools), range(table, table + size // depth))
                table += size // depth
            pools.append(Pool(page_format, depth, sum(members.values()) // depth))
        states = Counter(spec for spec in specs if isinstance(spec, RecurrentState))
        layers: list[LayerPlace | StatePlace | None] = []
        for index, spec in enumerate(specs):
            rank = specs[:index].count(spec)
            match spec:
                case None:
                    layers.append(None)
                case SharedKV(source):
                    layers.append(layers[source])
                case RecurrentState():
                    layers.append(StatePlace(list(states).index(spec), rank))
                case _:
                    group = groups[spec]
                    page, level = divmod(rank, pools[group.pool].depth)
                    layers.append(LayerPlace(group.pool, level, group.tables[page]))
        state_pools = tuple(StatePool(spec.state_format, depth) for spec, depth in states.items())
        return cls(block_size, tuple(pools), tuple(groups.values()), state_pools, tuple(layers))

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
