"""The acceptance run for a GPU or a single-host TPU. It needs no network.

Each section runs in a process of its own, so a crash or a hang loses only that section.
"""

import argparse
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time

PART_SECONDS = 8 * 60
# Between them, these have every kind of norm and position. `kernels` checks the other layers.
MODELS = "llama", "gemma2", "gemma3", "phi3", "mpt", "gpt2", "mixtral", "qwen3_moe"
# A section is a module, its function and that function's arguments.
PARTS = {
    "kernels": [
        "kernels check_attention",
        "kernels check_experts",
        "kernels check_recurrence",
        "kernels time_attention",
        "kernels time_experts",
        "kernels time_recurrence",
    ],
    "models": [*(f"models compare {name}" for name in MODELS), "models check_sampling"],
    "llama-16": ["server measure llama 16", "peer measure llama"],
    "llama-8": ["server measure llama 8"],
    "qwen-16": ["server measure qwen 16", "peer measure qwen"],
    "qwen-8": ["server measure qwen 8"],
}


def main():
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--tiny", action="store_true", help="shapes that any CPU can run")
    parser.add_argument("--section", help="run only this one, in this process")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is no part. Choose from {', '.join(PARTS)}.")
    if args.section:
        module, function, *arguments = args.section.split()
        getattr(importlib.import_module(f"gpu_check.{module}"), function)(args.tiny, *arguments)
        return 0
    failed = [section for part in args.parts or PARTS for section in run_part(part, args.tiny)]
    print(f"\nFailed: {'; '.join(failed)}" if failed else "\nEvery section passed.")
    return int(bool(failed))


def run_part(part, is_tiny):
    """Yields the sections that fail. Its cache starts empty, so that a first start is cold."""
    deadline = time.monotonic() + PART_SECONDS
    with tempfile.TemporaryDirectory() as cache:
        for section in PARTS[part]:
            print(f"\n== {part}: {section}", flush=True)
            command = [sys.executable, "-u", "-m", "gpu_check", "--section", section]
            env = os.environ | {"JAXINFER_CACHE": cache}
            process = subprocess.Popen(command + ["--tiny"] * is_tiny, env=env, process_group=0)
            try:
                process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                print(f"Stopped: the part has used its {PART_SECONDS} s.", flush=True)
            finally:
                with contextlib.suppress(ProcessLookupError):  # with any server that it started
                    os.killpg(process.pid, signal.SIGKILL)
            if process.wait():
                yield section


if __name__ == "__main__":
    sys.exit(main())
