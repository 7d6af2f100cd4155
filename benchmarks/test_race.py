"""jaxinfer against llama.cpp, over HTTP, turn and turn about."""

from statistics import median

import pytest

import cases
from jaxinfer.planning.forecast import cost_of_a_token
from jaxinfer_convert.locate import open_model
from workloads import WORKLOADS


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_race(benchmark, pytestconfig, report, machine, peer_url, ours, workload):
    batches = workload.rounds(ours.call("/tokenize", {"prompt": cases.real_text()})[1]["tokens"])
    our_rates, peer_rates = [], []

    def peer_turn():
        prompts = batches[len(peer_rates)]
        peer_rates.append(workload.tokens_a_second(peer_url, prompts))
        return (prompts,), {}

    def our_turn(prompts):
        our_rates.append(workload.tokens_a_second(ours.url, prompts))

    rounds = pytestconfig.getoption("rounds")
    benchmark.pedantic(our_turn, setup=peer_turn, rounds=rounds, warmup_rounds=1)
    rate, peer_rate = median(our_rates[1:]), median(peer_rates[1:])
    spec, prompt = open_model(ours.model).spec, workload.prompt_tokens
    if workload.is_prefill:
        costs = cost_of_a_token(spec, prompt, prompt / 2, prefill=True)
    else:
        costs = cost_of_a_token(spec, workload.streams, prompt + workload.reply_tokens / 2)
    bandwidth, flops = (rate * cost / limit for cost, limit in zip(costs, machine, strict=True))
    benchmark.extra_info.update(ours=our_rates[1:], peer=peer_rates[1:])
    report(
        f"{workload.name:<20} {rate:7.1f} against {peer_rate:7.1f} tokens/s: "
        f"{rate / peer_rate:.2f} times; {bandwidth:.0%} of bandwidth, {flops:.0%} of FLOPs"
    )
