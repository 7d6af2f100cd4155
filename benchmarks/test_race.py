"""jaxinfer against llama.cpp, over HTTP, turn and turn about."""

from functools import partial

import pytest

from jaxinfer.executor.forecast import cost_of_a_token
from jaxinfer_convert.locate import open_model
from workloads import WORKLOADS, Workload


def rate(workload, corpus, url, round_number):
    return workload.tokens_a_second(url, workload.rounds(corpus)[round_number])


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_race(alternate, report, machine, peer_url, ours, corpus, workload):
    peer, own = alternate(*(partial(rate, workload, corpus, url) for url in (peer_url, ours.url)))
    prompt, width = workload.prompt_tokens, 1 if "as int8" in ours.log else 2
    cost = partial(cost_of_a_token, open_model(ours.model).spec, weight_bytes=width)
    if workload.is_prefill:
        costs = cost(prompt, prompt / 2, prefill=True)
    else:
        costs = cost(workload.streams, prompt + workload.reply_tokens / 2)
    bandwidth, flops = (own * cost / limit for cost, limit in zip(costs, machine, strict=True))
    report(
        f"{workload.name:<20} {own:7.1f} against {peer:7.1f} tokens/s: "
        f"{own / peer:.2f} times; {bandwidth:.0%} of bandwidth, {flops:.0%} of FLOPs"
    )


def test_throughput_against_latency(alternate, pytestconfig, peer_url, ours, corpus):
    if not (path := pytestconfig.getoption("chart")):
        pytest.skip("give --chart=FILE")
    from matplotlib.figure import Figure

    counts, servers = [1, 2, 4, 8, 16], {"jaxinfer": ours.url, "llama.cpp": peer_url}
    loads = [Workload(f"curve {count}", count, 16, 64) for count in counts]
    rates = alternate(
        *(partial(rate, load, corpus, url) for load in loads for url in servers.values())
    )
    figure = Figure((7, 4), layout="constrained")
    axes = figure.add_subplot(
        xlabel="Latency: ms for each token of a stream", ylabel="Throughput: tokens a second"
    )
    for offset, name in enumerate(servers):
        points = [
            (1000 * count / own, own) for count, own in zip(counts, rates[offset::2], strict=True)
        ]
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
        for count, point in zip(counts, points, strict=True):
            axes.annotate(count, point, (5, -11), textcoords="offset points")
    axes.set(xlim=0, ylim=0, title=f"{ours.model.rpartition('/')[2]}, from 1 to 16 streams")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
