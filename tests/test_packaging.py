"""The README's commands and programs, from each kind of install."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from serving import SMOLLM, Server, environment

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()
QUESTION = "What is the capital of France?"


def package_of(form, folder):
    if form == "git":
        return f"git+{ROOT.as_uri()}"
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    if form == "clone":
        return folder / "clone"
    subprocess.run([sys.executable, "-m", "build", "-o", folder, folder / "clone"], check=True)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    return wheel


@pytest.mark.parametrize("form", ["clone", "wheel", "git"])
def test_the_readme_works_outside_the_checkout(tmp_path, form):
    package, programs = package_of(form, tmp_path), tmp_path / "venv/bin"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([programs / "pip", "install", "--quiet", package], check=True)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/server"))
    cache, used = str(tmp_path / "cache"), {"serve"}

    def run(*command, status=0):
        options = {"cwd": tmp_path, "env": environment(JAXINFER_CACHE=cache), "text": True}
        done = subprocess.run(command, input=QUESTION, capture_output=True, **options)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    def jaxinfer(*arguments, **options):
        used.add(arguments[0])
        return run(programs / "jaxinfer", *arguments, **options)

    client, offline = re.findall(r"(?s)```python\n(.*?)```", README)
    installed = {"command": [programs / "jaxinfer"], "cwd": tmp_path, "JAXINFER_CACHE": cache}
    with Server(SMOLLM, **installed) as server:
        assert "with the cpu kernels" in server.log
        assert "<html" in server.call("/")[1]
        client = client.replace("http://127.0.0.1:8000", server.url)
        assert "Paris" in run(sys.executable, "-c", client.replace("stream=", "seed=0, stream="))
        assert "Paris" in jaxinfer("chat", "--url", server.url, "--temperature=0")
        jaxinfer("bench", "--url", server.url, "--num-prompts=2", "--input-len=32")
        assert re.search(f"{SMOLLM} .* yes", jaxinfer("cache", "list"))

    assert "Paris" in jaxinfer("chat", SMOLLM, "--temperature=0")
    assert "Paris" in run(programs / "python", "-c", offline)
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    jaxinfer("run-batch", "--model", SMOLLM, "-i", "in.jsonl", "-o", "out.jsonl")
    assert "Paris" in (tmp_path / "out.jsonl").read_text()
    jaxinfer("convert", SMOLLM, "converted")
    assert (tmp_path / "converted/jaxinfer.json").exists()
    # tests/cli/test_plan.py has it with the extra.
    assert "[tpu]" in jaxinfer("plan", SMOLLM, "--target", "v5e-8", status=1)
    assert SMOLLM in jaxinfer("cache", "prune", "--all")
    assert used == set(re.findall(r"\| `jaxinfer ([\w-]+)", README))
