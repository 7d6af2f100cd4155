"""The histograms' bucket edges, and the histograms that `Histogram.observe` is too slow for.

The edges include all of vLLM's, since alerts and recording rules name single edges.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from jaxinfer.engine.client import EngineClient

_SECONDS = {float(f"{step}e{power}") for power in range(-3, 3) for step in (1, 2.5, 5, 7.5)}
REQUEST_SECONDS = sorted(
    _SECONDS | {0.3, 0.8, 1.5, 2, 15, 20, 30, 40, 60, 120, 240, 480, 960, 1920, 7680}
)
FIRST_TOKEN_SECONDS = sorted(_SECONDS | {0.02, 0.04, 0.06, 0.08, 20, 40, 80, 160, 640, 2560})
TOKEN_SECONDS = sorted(_SECONDS | {0.15, 0.2, 0.3, 0.4, 20, 40, 80})
TOKENS = [*(step * 10**power for power in range(7) for step in (1, 2, 5)), 10**7]
CHOICES = [1, 2, 5, 10, 20]
STEP_TOKENS = [1, *(2**power for power in range(3, 15))]  # the engine counts by powers of two


class TokenGaps(Collector):
    """Filled in bulk, since it gets a value for every token."""

    def __init__(self, labels: dict[str, str]) -> None:
        self._unbinned: list[float] = []
        self._labels = labels
        self._counts = np.zeros(len(TOKEN_SECONDS) + 1, int)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._unbinned.append(seconds)
        if len(self._unbinned) > 4096:
            self._bin()

    def _bin(self) -> None:
        self._counts += np.bincount(
            np.searchsorted(TOKEN_SECONDS, self._unbinned), minlength=len(self._counts)
        )
        self._sum += sum(self._unbinned)
        self._unbinned.clear()

    def collect(self) -> Iterator[HistogramMetricFamily]:
        self._bin()
        for name, text in [
            ("inter_token_latency_seconds", "From one token to the next"),
            ("time_per_output_token_seconds", "The older name of inter_token_latency_seconds"),
        ]:
            yield _family(name, text, self._labels, TOKEN_SECONDS, self._counts, self._sum)


class StepSizes(Collector):
    def __init__(self, labels: dict[str, str], client: EngineClient) -> None:
        self._labels = labels
        self._client = client

    def collect(self) -> Iterator[HistogramMetricFamily]:
        stats, counts = self._client.stats, np.zeros(len(STEP_TOKENS) + 1, int)
        for size, steps in stats.step_sizes.items():
            counts[np.searchsorted(STEP_TOKENS, size)] += steps
        name, text = "iteration_tokens_total", "The tokens that a step computed"
        yield _family(name, text, self._labels, STEP_TOKENS, counts, stats.step_tokens)


def _family(
    name: str,
    text: str,
    labels: dict[str, str],
    edges: Sequence[float],
    counts: np.ndarray,
    total: float,
) -> HistogramMetricFamily:
    family = HistogramMetricFamily(f"vllm:{name}", text, labels=list(labels))
    buckets = zip([*map(floatToGoString, edges), "+Inf"], counts.cumsum().tolist(), strict=True)
    family.add_metric(list(labels.values()), list(buckets), total)
    return family
