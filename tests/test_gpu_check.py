"""`make gpu-check`, on shapes that a CPU can run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from serving import environment

pytestmark = pytest.mark.accelerators


def gpu_check(*arguments, **env):
    root, words = Path(__file__).parents[1], " ".join(["--tiny", *arguments])
    command = ["make", "-C", root, "gpu-check", f"PYTHON={sys.executable}", f"ARGS={words}"]
    return subprocess.run(command, capture_output=True, text=True, env=environment(**env))


@pytest.mark.parametrize(
    ("parts", "rows"), [(["qwen-8"], 4), pytest.param([], 25, marks=pytest.mark.slow)]
)
def test_it_runs_from_a_bare_checkout(parts, rows):
    result = gpu_check(*parts)
    assert "Every section passed" in result.stdout, result.stdout + result.stderr
    assert len(re.findall(r"(?m)^(?:decode|prefill).* \d+\.\d .*%", result.stdout)) == rows


def test_a_failure_prints_its_traceback_and_the_next_section_runs():
    result = gpu_check("llama-16", JAXINFER_CPU_THREADS="none")
    assert result.returncode != 0
    assert re.search(r"(?s)Traceback.*JAXINFER_CPU_THREADS must be", result.stderr)
    assert "== llama-16: peer measure" in result.stdout
    assert "Failed: server measure llama 16\n" in result.stdout
