"""From the command to ready, with empty caches and with full ones."""

import re
import time
from pathlib import Path


def test_start(alternate, report, serve, tmp_path):
    def memory(server):
        """Once the pool has been claimed."""
        sizes = [0, 1]
        while sizes[-1] != sizes[-2]:
            time.sleep(2)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            sizes.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10)
        return f"{sizes[-1]} MiB at most, with a pool of {re.search(r'pool (.*?B)', server.log)[1]}"

    def start(number):
        began = time.perf_counter()
        with serve(JAXINFER_CACHE=str(tmp_path)) as server:
            seconds = time.perf_counter() - began
            if not number:
                report(f"cold start: {seconds:.1f} s; {memory(server)}")
        return seconds

    report(f"warm start: {alternate(start)[0]:.1f} s")
