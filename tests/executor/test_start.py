"""What a start overlaps, what a second one reuses, and `--profile`."""

import re

import jax

import tiny
from caches import with_only_kernels
from jaxinfer.model import loader
from jaxinfer_convert.store import Checkpoint
from serving import SMALL, Server


def test_a_warm_start_traces_nothing_and_mends_a_damaged_program(tiny_folder, tmp_path):
    cache = with_only_kernels(tmp_path)

    def start(*flags):
        with Server(
            tiny_folder, *SMALL, *flags, JAXINFER_CACHE=cache, JAX_LOG_COMPILES="1"
        ) as server:
            return server.complete("Hello")["choices"], server.log

    cold, cold_log = start()
    work = "Finished tracing", "Compiling jit"
    assert all(words in cold_log for words in work)
    warm, warm_log = start("--profile", tmp_path / "trace")
    assert warm == cold
    assert re.search(r"[1-9]\d* hits, 0 misses", warm_log)
    assert not any(words in warm_log for words in (*work, "Compiling the CPU kernels"))
    assert list(tmp_path.glob("trace/**/*.xplane.pb"))

    damaged = max((tmp_path / "executables").iterdir(), key=lambda path: path.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    mended, log = start()
    assert mended == cold
    assert "compiled again" in log


def test_a_batch_is_read_while_the_last_is_arranged(tiny_folder, monkeypatch):
    events, restore, wait = [], Checkpoint.restore, jax.block_until_ready

    def noted_restore(*arguments):
        events.append("read")
        return restore(*arguments)

    def noted_wait(weights):
        events.extend(["wait"] * (isinstance(weights, dict) and "embed/embedding" in weights))
        return wait(weights)

    monkeypatch.setattr(loader, "BATCH_BYTES", 1)
    monkeypatch.setattr(Checkpoint, "restore", noted_restore)
    monkeypatch.setattr(jax, "block_until_ready", noted_wait)
    tiny.start(tiny_folder)
    assert events[:3] == ["read", "read", "wait"]
