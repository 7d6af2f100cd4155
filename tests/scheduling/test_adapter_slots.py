"""Sequences whose adapters must take turns on the device."""

from fake_executor import fake_engine
from scheduler_run import Run


def test_the_base_passes_an_adapter_that_waits():
    run = Run(fake_engine(64, adapter_slots=1))
    for adapter in (1, 2, 0):
        run.add([1], 9, adapter=adapter)
    run.step()
    stats = run.engine.stats()
    assert (stats.running, stats.running_adapters, stats.waiting_adapters) == (2, ("1",), ("2",))


def test_steady_traffic_on_one_adapter_does_not_starve_another():
    run = Run(fake_engine(64, adapter_slots=1))
    run.add([1], 6, adapter=1)
    run.step()
    other = run.add([1], 2, adapter=2)
    for _ in range(14):
        run.add([1], 6, adapter=1)
        run.step()
    assert run.has_ended(other)


def test_alternating_adapters_still_run_in_full_batches():
    run = Run(fake_engine(64, slots=8, adapter_slots=1))
    for index in range(32):
        run.add([1], 4, adapter=1 + index % 2)
    run.step()
    assert run.engine.stats().running == 8
    run.finish(limit=4 * 6)
