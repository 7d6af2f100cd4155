"""A step's time must not follow the size of the pool or of the context."""

from functools import partial

from test_race import rate
from workloads import WORKLOADS


def test_pool_size(alternate, report, serve, ours, corpus):
    with serve("--num-blocks", "16", "--max-model-len", "256") as small:
        large, least = alternate(
            *(partial(rate, WORKLOADS[0], corpus, s.url) for s in (ours, small))
        )
    report(f"1 stream, default pool and context against 256 tokens: {large / least:.2f} times")
    # Runs vary by about a tenth. Copying the pool in each step would halve the speed.
    assert large / least > 0.8
