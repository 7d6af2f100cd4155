"""From the command to ready, with empty caches and with full ones."""

import re
import time
from pathlib import Path

from serving import Server


def test_start(benchmark, pytestconfig, report, tmp_path):
    def start():
        began = time.perf_counter()
        with Server(pytestconfig.getoption("model"), JAXINFER_CACHE=str(tmp_path)) as server:
            seconds = time.perf_counter() - began
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            now, peak = (
                int(re.search(rf"{n}:\s*(\d+)", status)[1]) >> 10 for n in ("VmRSS", "VmHWM")
            )
            pool = re.search(r"KV pool ([\d.]+ \w+)", server.log)[1]
        return f"{seconds:.1f} s, {now} MiB resident and {peak} MiB at most, with a pool of {pool}"

    report(f"cold start: {start()}")
    report(f"warm start: {benchmark.pedantic(start, rounds=3)}")
