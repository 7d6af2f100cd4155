"""The acceptance run for a GPU or a single-host TPU. It needs no network.

Each section runs in a process of its own, so a crash or a hang loses only that section.
"""

import argparse
import contextlib
import importlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import cases
from gpu_check.shapes import ATTENTIONS, BLOCK_FORMATS, WIDE_MODELS

PART_SECONDS = 8 * 60
SMALL_MODELS = [
    *("llama", "odd-sizes", *cases.FAMILIES),
    *("deepseek_v3", "gpt_oss_mxfp4", "gemma4_e2b", "gemma4_experts", "minimax_m2", "lfm2_moe"),
]
# A section is a module, its function and that function's arguments.
PARTS = {
    "kernels": [
        *(f"kernels check_attention {name}" for name in ATTENTIONS),
        "kernels check_large_pool",
        "kernels check_experts",
        *(f"blocks check {name}" for name in BLOCK_FORMATS),
        "kernels check_recurrence",
    ],
    "models": [
        *(f"models compare {name}" for name in SMALL_MODELS),
        "models compare_images qwen3_vl",
        "models check_sampling",
    ],
    "tasks": [f"tasks check_{name}" for name in ("adapters", "beams", "embeddings")],
    "widths": [f"widths compare {name}" for name in WIDE_MODELS],
    "invariance": [f"invariance check {name}" for name in WIDE_MODELS],
    "layers": [
        "kernels time_attention",
        "kernels time_experts",
        "kernels time_recurrence",
        "blocks time_products",
    ],
    "llama-16": ["server measure llama 16", "peer measure llama"],
    "llama-8": ["server measure llama 8"],
    "llama-4": ["server measure llama 4"],
    "llama-invariant": ["invariance measure llama"],
    "qwen-16": ["server measure qwen 16", "peer measure qwen"],
    "qwen-8": ["server measure qwen 8"],
}
UNTIMED = "kernels", "models", "tasks", "widths", "invariance"


def main():
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--tiny", action="store_true", help="shapes that any CPU can run")
    parser.add_argument("--jobs", type=int, default=1, help="untimed sections at once, on a GPU")
    parser.add_argument("--section", help="run only this one, in this process")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is no part. Choose from {', '.join(PARTS)}.")
    if args.section:
        module, function, *arguments = args.section.split()
        getattr(importlib.import_module(f"gpu_check.{module}"), function)(args.tiny, *arguments)
        return 0
    failed = []
    for part in args.parts or PARTS:
        failed += run_part(part, args.tiny, args.jobs if part in UNTIMED else 1)
    print(f"\nFailed: {'; '.join(failed)}" if failed else "\nEvery section passed.")
    return int(bool(failed))


def run_part(part, is_tiny, jobs):
    """The sections that fail. Its cache starts empty, so that a first start is cold."""
    deadline, sections = time.monotonic() + PART_SECONDS, PARTS[part]
    if is_tiny:  # one for each function
        sections = list({tuple(section.split()[:2]): section for section in sections}.values())

    def fails(section):
        command = [sys.executable, "-u", "-m", "gpu_check", "--section", section]
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(
                command + ["--tiny"] * is_tiny, env=env, stdout=out, stderr=errors, process_group=0
            )
            try:
                process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                print(f"Stopped: the part has used its {PART_SECONDS} s.", file=out)
            finally:
                with contextlib.suppress(ProcessLookupError):  # with any server that it started
                    os.killpg(process.pid, signal.SIGKILL)
            out.seek(0), errors.seek(0)
            print(f"\n== {part}: {section}\n{out.read()}", end="", flush=True)
            print(errors.read(), end="", file=sys.stderr, flush=True)
        return process.wait() != 0

    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(jobs) as pool:
        env = os.environ | {"JAXINFER_CACHE": cache}
        if part in UNTIMED:  # so that they can share a GPU, with each other and with torch
            env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        return list(itertools.compress(sections, pool.map(fails, sections)))


if __name__ == "__main__":
    sys.exit(main())
