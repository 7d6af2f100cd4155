"""The vision tower's work is spread over steps, and each image token gets its own embedding."""

import random

import numpy as np
import pytest

from jaxinfer.config.resolved import SchedulerConfig
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.cache_specs import FullKV
from jaxinfer.scheduling.image_cache import ImageLayout
from jaxinfer.scheduling.plan import IMAGE
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequence import Sequence, Tile

LAYOUT = ImageLayout(page_size=4, num_pages=8, tile_pages=6)
STEP_TOKENS = 8


def with_images(*images, reply=3):
    """Each is a name, a count of tokens and a cost."""
    tiles, length = [], 1
    for name, count, cost in images:
        tiles.append(Tile(length, length + count, name.encode(), np.zeros(1), None, cost))
        length += count + 1
    return Sequence([1] * length, length + reply, tiles=tuple(tiles))


class Device:
    """It keeps which tile each page holds, and how much of the tower's work on it is done."""

    def __init__(self, num_blocks=200):
        config, layout = SchedulerConfig(4, (STEP_TOKENS,), (1,)), CacheLayout.of([FullKV(0)], 4)
        self.scheduler = Scheduler(config, layout, num_blocks, 1, LAYOUT)
        self.pages, self.started, self.finished = {}, [], []

    def step(self):
        step = self.scheduler.schedule()
        assert sum(work.end - work.start for work in step.plan.tower_work) <= STEP_TOKENS
        for tile, pages, start, end in step.plan.tower_work:
            assert len(tile.pixels) == (start == 0)
            self.started += [] if start else [tile.key]
            for index, page in enumerate(pages):
                assert not start or self.pages[page] == (tile.key, index, start)
                self.pages[page] = tile.key, index, end
        inputs, by_slot = step.plan.inputs, {s.slot: s for s in self.scheduler.running}
        places = zip(inputs.token_ids, inputs.token_slots, inputs.positions, strict=True)
        for token, slot, position in places:
            tile = next((t for t in by_slot[slot].tiles if t.start <= position < t.end), None)
            assert (token <= IMAGE) == (tile is not None)
            if tile:
                page, place = divmod(IMAGE - token, LAYOUT.page_size)
                index, own_place = divmod(position - tile.start, LAYOUT.page_size)
                assert (self.pages[page], place) == ((tile.key, index, tile.cost), own_place)
        for sequence in (index.sequence for index in step.logits_indices):
            sequence.append(0)
            if len(sequence.tokens) == sequence.max_length:
                self.scheduler.remove(sequence)
                self.finished.append(sequence)

    def finish(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return self.finished
            self.step()
        raise AssertionError("a sequence never finishes")


def test_text_and_small_images_do_not_wait_for_large_ones():
    large = [with_images((name, 24, 400)) for name in "ab"]
    small, text = with_images(("c", 8, 10)), Sequence([2], 20)
    assert Device().finish(*large, small, text) == [small, text, *large]


def test_a_stream_of_smaller_images_does_not_starve_a_large_one():
    device, large = Device(), with_images(("large", 24, 30))
    stream = [with_images((str(index), 12, 20 + index % 7)) for index in range(40)]
    assert device.finish(*stream[:2], large, *stream[2:]).index(large) < 6


def test_an_image_that_is_still_held_does_not_go_through_the_tower_again():
    device, other_text = Device(), with_images(("a", 8, 20))
    other_text.tokens[0] = 2
    device.finish(with_images(("a", 8, 20)))
    device.finish(other_text)
    assert (device.started, other_text.cached_tokens) == ([b"a"], 0)


@pytest.mark.parametrize("seed", range(10))
def test_every_sequence_finishes_through_hits_evictions_and_preemptions(seed):
    draw, device = random.Random(seed), Device(num_blocks=26)
    images = [(str(index), draw.randint(1, 24), draw.randint(1, 40)) for index in range(6)]
    sequences = [
        with_images(*draw.choices(images, k=draw.randint(0, 3)), reply=draw.randint(1, 25))
        for _ in range(30)
    ]
    assert set(device.finish(*sequences)) == set(sequences)
    assert device.scheduler.preemptions
