"""The block pool, and the layout of layers in it."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import published
from jaxinfer.scheduling.block_pool import BlockPool
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_specs import FullKV, WindowedKV

ACTIONS = st.sampled_from(["take", "share", "publish", "give", "forget"])
SPECS = st.builds(FullKV, st.sampled_from("ab")) | st.builds(
    WindowedKV, st.sampled_from("ab"), st.sampled_from([3, 8])
)


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 7)), min_size=30))
def test_the_pool_never_hands_out_a_held_page_or_finds_a_reused_one(actions):
    pool, held, content = BlockPool(9), [], {}
    for action, number in actions:
        key, block = bytes([number]), held[number % len(held)] if held else None
        if action == "take" and pool.free_pages > number % 3:
            block = pool.allocate(number % 3 + 1)
            assert len(set(block.pages)) == number % 3 + 1
            assert not any(set(block.pages) & set(other.pages) for other in held)
            held.append(block)
            content |= dict.fromkeys(block.pages)
        elif action == "share" and (block := pool.find(key)):
            assert {content[page] for page in block.pages} == {key}
            pool.share(block)
            held.append(block)
        elif action == "publish" and block and content[block.pages[0]] is None:
            pool.publish(block, key)
            content |= dict.fromkeys(block.pages, key)
        elif action == "give" and block:
            pool.release(block)
            held.remove(block)
        elif action == "forget":
            pool.forget(key)
            assert pool.find(key) is None
        assert pool.free_pages == 9 - len({page for block in held for page in block.pages})


@given(st.lists(SPECS, min_size=1, max_size=12))
def test_every_layer_has_a_place_of_its_own_and_no_place_is_wasted(specs):
    layout = CacheLayout.of(specs, 4)
    assert len(set(layout.layers)) == len(specs)
    in_pools = Counter(place.pool for place in layout.layers)
    assert [pool.depth * pool.width for pool in layout.pools] == list(in_pools.values())
    for spec, place in zip(specs, layout.layers, strict=True):
        (group,) = (group for group in layout.groups if place.table in group.tables)
        assert (group.spec, layout.pools[place.pool].page_format) == (spec, spec.page_format)


@given(st.lists(st.booleans(), max_size=12), st.integers(1, 13), st.integers(1, 4))
def test_a_windowed_hit_is_the_longest_whose_window_is_cached(cached, window, size):
    def can_resume(blocks):
        seen = range(max(0, blocks * size + 1 - window), blocks * size)
        return all(cached[position // size] for position in seen)

    hit = WindowedKV("page", window).longest_hit(cached.__getitem__, len(cached), size)
    assert hit == max(filter(can_resume, range(len(cached) + 1)))


@pytest.mark.parametrize(("length", "least", "most"), [(32768, 5, 5.3), (512, 1, 1)])
def test_gemma_3_27b_holds_five_times_the_long_sequences_and_as_many_short_ones(
    length, least, most
):
    windows = [layer.mixer.window for layer in published.spec_of(published.GEMMA_27B).layers]
    layout = CacheLayout.of([WindowedKV("p", w) if w else FullKV("p") for w in windows], 64)
    assert least <= layout.capacity(2048, length, 2048) / (2048 * 64) <= most
