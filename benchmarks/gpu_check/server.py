"""A real model's shape over HTTP at the default flags: a cold start, a warm one, and its speed."""

import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import published
from block_models import in_blocks
from gpu_check import common
from gpu_check.common import PREFILL, PROMPT, STREAMS
from gpu_check.random_server import IN_BLOCKS, write_folder
from jaxinfer.executor.forecast import cost_of_a_token
from serving import Server, in_new_process
from workloads import Workload

# The least shares of the measured limits that are accepted.
DECODE_TARGET, PREFILL_TARGET = 0.8, 0.55


def measure(is_tiny, shape, bits):
    limits = in_new_process(common.measure_limits, is_tiny)  # which then frees the device
    config, flags = common.config_of(shape, is_tiny), []
    if bits == "8" and shape == "qwen":  # as it is published
        config = config | published.BLOCK_FP8
    elif bits == "8":
        flags = ["--quantization", "fp8" if limits.has_fp8 else "int8"]
    if is_tiny:
        flags += ["--max-num-batched-tokens", "16"]
    spec = published.spec_of(config)
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), config)
        if bits == "4":
            (Path(folder) / IN_BLOCKS).touch()
            spec = in_blocks(spec)
        replies, command = [], (sys.executable, "-m", "gpu_check.random_server")
        for start in ("cold", "warm"):
            began = time.monotonic()
            with Server(folder, *flags, command=command) as server:
                print(server.log, f"A {start} start took {time.monotonic() - began:.0f} s", sep="")
                assert "portable XLA path" not in server.log
                replies.append(server.complete(list(range(1, 100)))["choices"])
                if start == "warm":
                    assert re.search(r" 0 misses", server.log), "the warm start compiled"
                    assert replies[0] == replies[1], "the warm server's greedy reply differs"
                    report_speed(server, spec, 1 if bits == "8" else 2, limits, is_tiny)


def report_speed(server, spec, width, limits, is_tiny):
    reply, draw = common.TINY_REPLY if is_tiny else common.REPLY, np.random.default_rng(0)
    workloads = [Workload(f"decode, {n} streams", n, PROMPT, reply) for n in STREAMS]
    print(f"{'':<22}{'tokens/s':>10}{'bandwidth':>11}{'FLOPs':>8}")
    for work in [*workloads, Workload(f"prefill of {PREFILL}", 4, PREFILL, 1)]:
        rounds = draw.integers(spec.vocab_size, size=(4, work.streams, work.prompt_tokens)).tolist()
        rate = statistics.median([work.tokens_a_second(server.url, each) for each in rounds][1:])
        batch, context = (
            (PREFILL, PREFILL / 2) if work.is_prefill else (work.streams, PROMPT + reply / 2)
        )
        read, done = cost_of_a_token(spec, batch, context, work.is_prefill, width)
        bandwidth = rate * read / limits.bandwidth / limits.devices
        flops = rate * done / limits.flops / limits.devices
        share, target = (flops, PREFILL_TARGET) if work.is_prefill else (bandwidth, DECODE_TARGET)
        verdict = f"  under {target:.0%}" if share < target and work.streams <= 32 else ""
        print(f"{work.name:<22}{rate:>10.1f}{bandwidth:>11.0%}{flops:>8.0%}{verdict}")
