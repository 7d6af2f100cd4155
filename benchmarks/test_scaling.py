"""A step's time must not follow the size of the pool or of the context."""

from statistics import median

import cases
from serving import Server
from workloads import WORKLOADS


def test_pool_size(benchmark, pytestconfig, report, ours):
    workload, ratios = WORKLOADS[0], []
    batches = workload.rounds(ours.call("/tokenize", {"prompt": cases.real_text()})[1]["tokens"])

    def both(small):
        rates = [workload.tokens_a_second(s.url, batches[len(ratios)]) for s in (ours, small)]
        ratios.append(rates[0] / rates[1])

    with Server(ours.model, "--num-blocks", "16", "--max-model-len", "256") as small:
        benchmark.pedantic(both, (small,), rounds=pytestconfig.getoption("rounds"))
    report(f"1 stream, default pool and context against 256 tokens: {median(ratios):.2f} times")
