"""Cache entries of a chosen size and age, and a process that uses one."""

import hashlib
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

# The CPU's kernels take most of a minute to compile, so runs share them. A library's name covers
# its sources, its compiler and jaxlib's version.
KERNELS = Path(__file__).parents[2] / ".pytest_cache/kernels"


def with_only_kernels(root):
    """A new cache, as JAXINFER_CACHE takes it."""
    for folder in (KERNELS, Path(root)):
        folder.mkdir(parents=True, exist_ok=True)
    Path(root, "kernels").symlink_to(KERNELS)
    return str(root)


def _key(name):
    return hashlib.sha256(name.encode()).hexdigest()


def add_file(path, data=b"", days=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return aged(path, days)


def aged(path, days):
    os.utime(path, (time.time() - days * 86_400,) * 2)
    return path


def add_checkpoint(root, model, size=1000, days=0):
    path = root / "checkpoints" / f"{model.replace('/', '--')}-{_key(model):.24}-v2"
    manifest = json.dumps({"source": model}).encode()
    add_file(path / "jaxinfer.json", manifest)
    add_file(path / "params/weights", bytes(size - len(manifest)))
    return aged(path, days)


def add_program(root, name, size=1000, days=0):
    """With JAX's copy."""
    key = _key(name)
    add_file(root / "programs" / f"jit_step_{key:.8}-{key}-cache", bytes(50), days)
    return add_file(root / "executables" / key[:32], bytes(size - 50), days)


def add_library(root, days=0):
    return add_file(root / "kernels" / f"{'a' * 24}-{'b' * 16}.so", bytes(1000), days)


@contextmanager
def process(code, *arguments):
    """It has run `code`, and is killed at the end."""
    script = f"import sys\n{code}\nprint(flush=True)\nsys.stdin.read()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"\n"
            yield child
        finally:
            child.kill()


def holder(checkpoint):
    code = "from jaxinfer_convert.upkeep import locks; from pathlib import Path\n"
    code += "locks.hold(Path(sys.argv[1]), sys.argv[2])"
    return process(code, checkpoint.parents[1], checkpoint.name)
