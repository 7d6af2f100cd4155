"""`jaxinfer cache`, beside real processes."""

import re
import shutil
import subprocess
import sys

import pytest

from caches import add_checkpoint, add_file, add_library, add_program, aged, holder, process
from jaxinfer.cli.main import main
from jaxinfer_convert.upkeep import entries, locks
from serving import SMALL, Server


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        assert main(["cache", *map(str, arguments)]) == status
        return re.sub(r"  +", " | ", "".join(capsys.readouterr()))

    return run


@pytest.fixture
def filled(root):
    return {
        "new": add_checkpoint(root, "owner/new", 4000, days=1),
        "old": add_checkpoint(root, "old", 2000, days=40),
        "step": add_program(root, "step", days=2),
        "stale": add_program(root, "stale", days=50),
        "library": add_library(root, days=60),
        "note": add_file(root / "revisions" / ("c" * 64), days=70),
        "leftover": add_file(root / f"checkpoints/.x-{'d' * 24}-v2.partial/a", bytes(500)),
    }


def files(root):
    return {path for path in root.rglob("*") if path.is_file() and path.name != locks.FILE}


def test_the_list(root, filled, cli, monkeypatch):
    monkeypatch.setenv("JAXINFER_CACHE_MAX_SIZE", "50G")
    add_checkpoint(root, "\x1b[2J\n", days=99)
    with holder(filled["old"]):
        assert cli("list").splitlines() == [
            "KIND | MODEL | SIZE | LAST USED | IN USE",
            "checkpoint | old | 2 kB | now | yes",
            "checkpoint | owner/new | 4 kB | 1 day ago | no",
            r"checkpoint | '\x1b[2J\n' | 1 kB | 99 days ago | no",
            "2 programs | - | 2 kB | 2 days ago | no",
            "1 kernel build | - | 1 kB | 60 days ago | no",
            "1 note | - | 0 B | 70 days ago | no",
            "1 unfinished write | - | 500 B | just now | no",
            "",
            f"Total: 10.5 kB in {root}. The limit is 50 GB (JAXINFER_CACHE_MAX_SIZE).",
        ]
    assert "yes" not in cli("list")


def test_it_needs_no_jax_and_creates_no_cache(root):
    code = "import sys; from jaxinfer.cli.main import main; main(['cache', 'list']); "
    code += "main(['cache', 'prune', '--all']); assert 'jax' not in sys.modules"
    assert subprocess.check_output([sys.executable, "-c", code]).count(b"is empty") == 2
    assert not root.exists()


@pytest.mark.parametrize(
    ("arguments", "gone", "freed"),
    [
        ("", "", "500 B"),
        ("Owner/New", "new", "4.5 kB"),
        ("/models/old/", "old", "2.5 kB"),
        ("--older-than 30d", "old stale library", "4.5 kB"),
        ("old owner/new --older-than 2w", "old", "2.5 kB"),
        ("--max-size 8k", "stale", "1.5 kB"),
        ("--max-size 0", "new old step stale", "8.5 kB"),
        ("--all", "new old step stale library note", "9.5 kB"),
    ],
)
def test_what_is_pruned(root, filled, cli, arguments, gone, freed):
    before = files(root)
    assert f"Would free {freed}," in cli("prune", *arguments.split(), "--dry-run")
    assert files(root) == before
    assert f"Freed {freed}," in cli("prune", *arguments.split())
    assert {name for name in filled if not filled[name].exists()} == {"leftover", *gone.split()}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("old typo", "no checkpoint of 'typo'"),
        ("old --all", "--all takes no MODEL"),
        ("--all --download-dir ./no/such", "is no folder"),
    ],
)
def test_a_mistake_removes_nothing(root, filled, cli, arguments, words):
    before = files(root)
    assert words in cli("prune", *arguments.split(), status=1)
    assert files(root) == before


def test_only_the_caches_own_files_go(tmp_path, cli):
    shared, outside = tmp_path / "shared", add_checkpoint(tmp_path / "outside", "linked")
    for name in (
        "models--a--b/blobs/" + "a" * 64,
        "checkpoints/step-100/jaxinfer.json",
        "checkpoints/.mine.partial/a",
        f"checkpoints/file-{'a' * 24}-v2",
        "programs/train.py",
        "kernels/mine.so",
        "hashes/sums.txt",
    ):
        add_file(shared / name)
    (shared / "checkpoints" / outside.name).symlink_to(outside)
    (shared / "executables").symlink_to(add_program(tmp_path / "outside", "step").parent)
    before = files(tmp_path)
    (add_checkpoint(shared, "ours") / "link").symlink_to(outside)
    output = cli("prune", "--all", "--download-dir", shared)
    assert "Freed 1 kB, leaving 0 B" in output
    assert "executables is a symbolic link" in output
    assert files(tmp_path) == before


def test_a_model_in_use_stays_until_its_last_user_is_killed(filled, cli):
    with holder(filled["old"]):
        with holder(filled["old"]):
            cli("prune", "--all")
        assert "Kept, in use | checkpoint | old" in cli("prune", "old", status=1)
        assert [name for name in filled if filled[name].exists()] == ["old", "note"]
    assert "Removed | checkpoint | old" in cli("prune", "old")


def test_a_conversion_stays_until_it_is_killed(root, tiny_folder, cli):
    code = """
from jaxinfer_convert import locate, store
store._flush_to_disk = lambda _: (print(flush=True), sys.stdin.read())
locate.open_model(sys.argv[1])"""
    with process(code, tiny_folder):
        written = files(root / "checkpoints")
        assert "Kept, in use | 1 unfinished write" in cli("prune", "--all")
        assert files(root / "checkpoints") == written
    assert "Removed | 1 unfinished write" in cli("prune")
    assert not files(root)


@pytest.mark.slow
def test_a_cache_from_elsewhere_serves_with_no_compiler_and_is_held(root, tiny_folder, cli):
    first = root.with_name("first")
    with Server(tiny_folder, *SMALL, JAXINFER_CACHE=str(first)) as server:
        reply = server.complete("Hello")["choices"]
    shutil.move(first, root)
    used = files(root)
    for path in root.glob("*/*"):
        aged(path, 9)
    add_checkpoint(root, "owner/newer")
    add_program(root, "newer")
    with Server(tiny_folder, *SMALL, PATH="/no/tools", JAXINFER_CACHE_MAX_SIZE="1k") as server:
        assert "with the cpu kernels" in server.log
        assert re.search(r"[1-9]\d* hits, 0 misses", server.log)
        assert re.search(r"Evicted owner/newer .*\n.*Evicted 1 compiled program", server.log)
        assert "Freed 0 B" in cli("prune", "--all")
        assert files(root) >= used
        assert server.complete("Hello")["choices"] == reply
    cli("prune", "--all")
    assert not files(root)


@pytest.mark.slow
def test_an_llm_holds_what_it_uses_and_marks_it_at_its_exit(root, tiny_folder, cli):
    code = "from jaxinfer import LLM\n"
    code += "LLM(sys.argv[1], num_blocks=64, max_num_batched_tokens=16, attention_backend='xla')"
    with process(code, tiny_folder) as child:
        for path in root.glob("*/*"):
            aged(path, 9)
        assert "Freed 0 B" in cli("prune", "--all")
        child.stdin.close()
        child.wait()
    assert "Freed 0 B" in cli("prune", "--older-than", "1d")
    assert {"checkpoint", "program"} <= {entry.kind for entry in entries.scan(root)}
