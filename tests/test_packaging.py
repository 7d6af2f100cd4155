import subprocess
import sys
from pathlib import Path

import pytest

from serving import SMALL, Server

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_it_installs_and_serves_outside_the_checkout(tmp_path, tiny_folder, form):
    package = f"git+{ROOT.as_uri()}"
    if form == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*-py3-none-any.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "--quiet", package], check=True)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/server"))
    fresh = {"cwd": tmp_path, "JAXINFER_CACHE": str(tmp_path / "cache")}
    with Server(tiny_folder, *SMALL, command=[tmp_path / "venv/bin/jaxinfer"], **fresh) as server:
        assert server.complete("a", ignore_eos=True)["usage"]["completion_tokens"] == 16
        assert "with the cpu kernels" in server.log
