"""scripts/tpu_vm against a recording stand-in for gcloud.

The stand-in runs what is sent over SSH for real, in one home folder for each worker, where sudo,
systemctl, uv, jaxinfer and the like are recording stand-ins too.
"""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts/tpu_vm"
SECRETS = {"HF_TOKEN": "hf_not-a-real-token", "JAXINFER_API_KEY": 'key with $dollar and "quotes"'}
OPERANDS = {"convert": ["org/model", "gs://bucket/model"], "serve": ["org/model"]}
ACTIONS = sorted(script.stem for script in SCRIPTS.glob("*.sh") if script.stem != "lib")

# One file under many names. A file $CLOUD/fail-WORD makes calls that contain the word fail.
STAND_IN = r"""#!/usr/bin/env bash
set -e
program=${0##*/}
printf '%s\37' "${WORKER:-here}" "$program" "$@" $'\36' >>"$CLOUD/calls"
for word in "$program" "$@"; do
  if [[ -f $CLOUD/fail-$word ]]; then echo "$word failed" >&2; exit 1; fi
  case $word in
    --worker=*) workers=${word#*=} ;;
    --command=*) command=${word#*=} ;;
    --accelerator-type=*) type=${word#*=} ;;
  esac
done
[[ $workers != all ]] || workers=$(ls "$CLOUD/workers")
show() { if [[ -f $1 ]]; then echo "$(<"$1")"; else echo "ERROR: $2" >&2; exit 1; fi; }
make_tpu() { printf 'READY\t%s\t1' "$type" >"$CLOUD/tpu"; }
last=${*: -1}
case "$program $*" in
  "gcloud compute tpus tpu-vm describe "*) show "$CLOUD/tpu" NOT_FOUND ;;
  "gcloud compute tpus tpu-vm create "*) make_tpu ;;
  "gcloud compute tpus tpu-vm delete "*) rm "$CLOUD/tpu" ;;
  "gcloud compute tpus queued-resources describe "*) show "$CLOUD/queue" NOT_FOUND ;;
  "gcloud compute tpus queued-resources create "*)
    echo WAITING_FOR_RESOURCES >"$CLOUD/queue"; echo "$type" >"$CLOUD/type" ;;
  "gcloud compute tpus queued-resources delete "*) rm -f "$CLOUD/queue" "$CLOUD/tpu" ;;
  "gcloud compute tpus tpu-vm scp "*)
    for worker in $workers; do cp -p "${@: -2:1}" "$CLOUD/workers/$worker/${last#*:}"; done ;;
  "gcloud compute tpus tpu-vm ssh "*)
    for worker in $workers; do
      cd "$CLOUD/workers/$worker"
      env -i PATH="$PATH" CLOUD="$CLOUD" HOME="$PWD" WORKER="$worker" sh -c "$command"
    done ;;
  "gcloud storage ls "*) show "$CLOUD/manifest" "One or more URLs matched no objects." ;;
  "gcloud storage rsync "*) ;;
  "gcloud storage cp "*) cp "$3" "$CLOUD/manifest" ;;
  "sleep 30") type=$(<"$CLOUD/type"); make_tpu; echo ACTIVE >"$CLOUD/queue" ;;
  "sleep 5") echo 1 >"$HOME/restarts" ;;
  "sudo systemctl enable --now "* | "sudo systemctl start "*) : >"$HOME/active" ;;
  "sudo systemctl disable --now "* | "sudo systemctl stop "*) rm -f "$HOME/active" ;;
  "sudo journalctl "*) echo "log of worker $WORKER" ;;
  "sudo install "* | "sudo systemctl daemon-reload") ;;
  "systemctl is-active --quiet "*) [[ -f $HOME/active ]] ;;
  "systemctl is-active "*) [[ -f $HOME/active ]] && echo active || { echo inactive; exit 3; } ;;
  "systemctl show "*) cat "$HOME/restarts" 2>/dev/null || echo 0 ;;
  "curl --fail "*) [[ -f $HOME/active ]] ;; # without that flag, a loading server's 503 would pass
  "make "*) [[ ! -f $HOME/active ]] ;;
  "python3 -m pip install "*) mkdir -p tools/bin; ln -s "$0" tools/bin/uv ;;
  "uv venv "*) mkdir -p venv/bin; ln -s "$CLOUD/bin/gcloud" venv/bin/python ;;
  "uv pip install "*) ln -sf "$CLOUD/bin/gcloud" venv/bin/jaxinfer ;;
  "jaxinfer convert "*) mkdir "$3"; printf %s "$HF_TOKEN" >"$3/jaxinfer.json" ;;
  "jaxinfer serve "*) echo "$JAXINFER_API_KEY"; echo "$JAX_COMPILATION_CACHE_DIR" ;;
  "jaxinfer --version") ;;
  *) echo "unexpected: $program $*" >&2; exit 99 ;;
esac
"""


class Cloud:
    def __init__(self, root, checkout):
        self.root, self.checkout = root, checkout
        for folder in ("bin", "tmp", "workers"):
            (root / folder).mkdir()
        (root / "calls").touch()
        (root / "bin/gcloud").write_text(STAND_IN)
        (root / "bin/gcloud").chmod(0o755)
        for program in ("sudo", "systemctl", "curl", "make", "python3", "sleep"):
            (root / "bin" / program).symlink_to("gcloud")
        self.env = SECRETS | {
            "PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "CLOUD": str(root),
            "TMPDIR": str(root / "tmp"),
            "JAXINFER_ZONE": "test-zone",
        }

    def add_tpu(self, workers=1, state="READY"):
        (self.root / "tpu").write_text(f"{state}\tv5litepod-{8 * workers}\t{workers}")
        self.homes = [self.root / f"workers/{worker}" for worker in range(workers)]
        for home in self.homes:
            home.mkdir()

    def install(self, workers=1):
        self.add_tpu(workers)
        self.run("install")

    def run(self, action, *arguments, fails=False, answer="", shell=()):
        """Returns the output. No run may show a secret or leave a temporary file."""
        (self.root / "calls").write_text("")
        result = subprocess.run(
            [*shell, self.checkout / f"scripts/tpu_vm/{action}.sh", *arguments],
            env=self.env,
            cwd=self.root,
            input=answer,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )
        assert result.returncode == int(fails), result.stdout
        seen = result.stdout + (self.root / "calls").read_text()
        assert not [part for part in ("not-a-real-token", "dollar") if part in seen]
        assert not list((self.root / "tmp").iterdir())
        return result.stdout

    def calls(self, start=""):
        """The last run's calls that begin with `start`, as 'WORKER PROGRAM ARGUMENTS'."""
        records = (self.root / "calls").read_text().split("\x1f\x1e\x1f")[:-1]
        lines = [record.replace("\x1f", " ") for record in records]
        return [line for line in lines if line.partition(" ")[2].startswith(start)]

    def changes(self):
        calls = [call.removeprefix("here gcloud compute tpus ") for call in self.calls()]
        return [call for call in calls if call.split()[1] not in ("describe", "sleep")]


def commit(checkout):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test", "--allow-empty"]):
        git = ["git", "-C", checkout, *identity, *command]
        subprocess.run(git, check=True, env={"PATH": os.environ["PATH"]})


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(SCRIPTS, folder / "scripts/tpu_vm")
    commit(folder)
    return folder


@pytest.fixture
def cloud(tmp_path, checkout):
    return Cloud(tmp_path, checkout)


def test_shellcheck_finds_nothing():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    shellcheck = shutil.which("shellcheck", path=path)
    assert shellcheck, "shellcheck is missing. Install the dev extra."
    command = [shellcheck, "--external-sources", *SCRIPTS.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("action", ACTIONS)
def test_help_and_dry_run_change_nothing(cloud, action):
    assert cloud.run(action, "--help").startswith(f"Usage: {action}.sh")
    assert not cloud.calls()
    if action == "delete":
        cloud.add_tpu()
    output = cloud.run(action, *OPERANDS.get(action, []), "--dry-run", "--project=mine")
    printed = [line for line in output.splitlines() if line.startswith("gcloud compute tpus")]
    assert printed
    assert all("--zone=test-zone --project=mine" in line for line in printed)
    assert not cloud.changes()


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (["create", "--type", "v9-8"], "--runtime-version"),
        (["create", "--type", "tpu7x-8"], "docs/deployment.md"),
        (["create", "--type", "--spot"], "--type needs a value"),
        (["create", "--name", "My TPU"], "lower-case"),
        (["create", "--cheap"], "Unknown option --cheap"),
        (["install"], "Run create.sh"),
        (["convert", "org/model"], "Expected SOURCE OUT"),
        (["convert", "org/model", "gs://bucket/"], "gs://BUCKET/PATH"),
        (["serve", "m", "--", "--api_key=dollar"], "Export JAXINFER_API_KEY"),
        (["serve", "m", "--", "--hf-token", "dollar"], "Export HF_TOKEN"),
        (["serve", "m", "--", "--port", "70000"], "1 to 65535"),
        (["serve", "m", "--", "--ssl_certfile=cert.pem"], "Leave out --ssl_certfile"),
        (["serve", "m", "--", "--uds", "socket"], "plain HTTP"),
        (["serve", "m", "--", "--config", "flags.yaml"], "Give its flags"),
        (["logs", "--lines", "many"], "whole number"),
        (["delete", "other-tpu"], "Expected only options"),
    ],
)
def test_bad_input_is_refused_with_its_cure(cloud, arguments, cure):
    assert cure in cloud.run(*arguments, fails=True)
    assert not cloud.changes()


def test_bad_environment_is_refused(cloud):
    cloud.env["HF_TOKEN"] += "\n"
    assert "HF_TOKEN holds" in cloud.run("serve", "m", fails=True)
    del cloud.env["JAXINFER_ZONE"]
    assert "JAXINFER_ZONE" in cloud.run("status", fails=True)
    assert not cloud.calls()


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ([], "--version=v2-alpha-tpuv5-lite --accelerator-type=v5litepod-8"),
        (["--type=v6e-4", "--spot"], "--version=v2-alpha-tpuv6e --accelerator-type=v6e-4 --spot"),
        (
            ["--type", "v5p-8", "--", "--network=mine"],
            "--version=v2-alpha-tpuv5 --accelerator-type=v5p-8 --network=mine",
        ),
    ],
)
def test_create_and_delete_twice(cloud, arguments, flags):
    cloud.run("create", *arguments)
    assert cloud.changes() == [f"tpu-vm create --zone=test-zone jaxinfer {flags}"]
    assert "is ready" in cloud.run("create", *arguments)
    assert not cloud.changes()
    assert "--yes" in cloud.run("delete", fails=True)
    assert not cloud.changes()
    cloud.run("delete", answer="y\n")
    assert cloud.changes() == ["tpu-vm delete --zone=test-zone jaxinfer --quiet"]
    assert "nothing to delete" in cloud.run("delete")
    assert not cloud.changes()


def test_a_queued_request_is_made_once_awaited_and_deleted(cloud):
    arguments = ["--queued", "--spot", "--type", "v5e-16"]
    cloud.run("create", *arguments, "--no-wait")
    assert cloud.changes() == [
        "queued-resources create --zone=test-zone jaxinfer --node-id=jaxinfer "
        "--runtime-version=v2-alpha-tpuv5-lite --accelerator-type=v5litepod-16 --spot"
    ]
    assert "WAITING_FOR_RESOURCES" in cloud.run("status", fails=True)
    assert "is ready" in cloud.run("create", *arguments)
    assert not cloud.changes()
    (cloud.root / "queue").write_text("SUSPENDED")
    assert "Run delete.sh" in cloud.run("create", *arguments, fails=True)
    cloud.run("delete", "--yes")
    assert cloud.changes() == ["queued-resources delete --zone=test-zone jaxinfer --force --quiet"]


def test_an_unfit_tpu_is_reported_and_kept(cloud):
    cloud.add_tpu(state="PREEMPTED")
    assert "not a v6e-8" in cloud.run("create", "--type", "v6e-8", fails=True)
    assert "PREEMPTED. Run delete.sh" in cloud.run("create", fails=True)
    assert not cloud.changes()
    assert "PREEMPTED, not READY" in cloud.run("logs", fails=True)


@pytest.mark.parametrize("action", ["create", "delete"])
def test_a_failed_look_up_is_not_taken_for_a_missing_tpu(cloud, action):
    (cloud.root / "fail-describe").touch()
    assert "gcloud auth list" in cloud.run(action, fails=True)
    assert not cloud.changes()


def test_install_reaches_every_worker_once_for_each_commit(cloud):
    cloud.add_tpu(workers=2)
    (cloud.root / "fail-uv").touch()
    assert "install.sh again" in cloud.run("install", fails=True)
    assert "Run install.sh" in cloud.run("serve", "m", fails=True)
    (cloud.root / "fail-uv").unlink()
    cloud.run("install")
    assert [call[0] for call in cloud.calls("uv pip") if call.endswith("[tpu]")] == ["0", "1"]
    for home in cloud.homes:
        assert (home / ".jaxinfer-vm/source/scripts/tpu_vm/lib.sh").exists()
        assert (home / ".jaxinfer-vm").stat().st_mode & 0o777 == 0o700
    cloud.run("install")
    assert not cloud.calls("uv")
    cloud.run("serve", "m")
    commit(cloud.checkout)
    cloud.run("install")
    assert len(cloud.calls("uv")) == 2
    cloud.run("serve", "m")
    assert len(cloud.calls("sudo systemctl enable")) == 2


def test_convert_to_a_folder_on_every_worker(cloud):
    cloud.install(workers=2)
    for conversions in (2, 0):
        cloud.run("convert", "org/model", "my model", "--", "--dtype", "bfloat16")
        call = "jaxinfer convert org/model my model --dtype bfloat16"
        assert len(cloud.calls(call)) == conversions
    for home in cloud.homes:
        assert (home / "my model/jaxinfer.json").read_text() == SECRETS["HF_TOKEN"]
        assert not (home / ".jaxinfer-vm/convert.env").exists()


def test_convert_to_a_bucket_resumes_and_sends_the_manifest_last(cloud):
    cloud.install(workers=2)
    arguments = ["convert", *OPERANDS["convert"]]
    (cloud.root / "fail-ls").touch()
    assert "service account" in cloud.run(*arguments, fails=True)
    assert not cloud.calls("jaxinfer")
    (cloud.root / "fail-ls").rename(cloud.root / "fail-rsync")
    cloud.run(*arguments, fails=True)
    assert [call[0] for call in cloud.calls("jaxinfer convert")] == ["0"]
    assert not (cloud.root / "manifest").exists()
    (cloud.root / "fail-rsync").unlink()
    cloud.run(*arguments)
    assert not cloud.calls("jaxinfer")
    _, rsync, copy = cloud.calls("gcloud storage")
    assert r"--exclude=^jaxinfer\.json$" in rsync
    assert copy.endswith(" gs://bucket/model/jaxinfer.json")
    assert not list(cloud.homes[0].glob(".jaxinfer-vm/convert*"))
    assert "already" in cloud.run(*arguments)
    assert len(cloud.calls("gcloud storage")) == 1


def test_serve_passes_arguments_and_secrets_unchanged(cloud):
    cloud.install(workers=2)
    flags = ["--served-model-name", "it's 100% $HOME & more", "--port=9000"]
    flags += ["--shutdown_timeout", "100.5"]
    arguments = ["gs://b/m", "--compile-cache", "gs://b/c", "--", *flags]
    cloud.run("serve", *arguments, shell=["bash", "-x"])
    (health,) = cloud.calls("curl")
    assert health.startswith("0 ") and health.endswith("127.0.0.1:9000/health")
    for home in cloud.homes:
        lines = (home / ".jaxinfer-vm/jaxinfer.service").read_text().splitlines()
        unit = dict(line.split("=", 1) for line in lines if "=" in line)
        assert (unit["Restart"], unit["TimeoutStopSec"]) == ("always", "135")
        assert Path(unit["EnvironmentFile"]).stat().st_mode & 0o777 == 0o600
        start = f"set -a; . {unit['EnvironmentFile']}; {unit['ExecStart']}"
        env = {name: cloud.env[name] for name in ("PATH", "CLOUD")}
        output = subprocess.check_output(["sh", "-c", start], env=env, text=True)
        assert output.splitlines() == [SECRETS["JAXINFER_API_KEY"], "gs://b/c"]
        assert "\x1f".join(["serve", "gs://b/m", *flags]) in (cloud.root / "calls").read_text()


def test_serve_restarts_the_whole_slice_and_only_when_needed(cloud):
    def switches():
        return [call[0] + call.split()[3] for call in cloud.calls("sudo") if "--now" in call]

    restart = ["0disable", "1disable", "0enable", "1enable"]
    cloud.install(workers=2)
    cloud.run("serve", "m")
    assert switches() == ["0enable", "1enable"]
    cloud.run("serve", "m")
    assert switches() == []
    (cloud.homes[1] / "active").unlink()
    cloud.run("serve", "m")
    assert switches() == restart
    del cloud.env["JAXINFER_API_KEY"]
    assert "no key" in cloud.run("serve", "m")
    assert switches() == restart


def test_serve_shows_the_log_of_a_server_that_exits(cloud):
    cloud.install()
    (cloud.root / "fail-curl").touch()
    output = cloud.run("serve", "m", fails=True)
    assert "log of worker 0" in output and "The server exited" in output


def test_status_logs_and_stop_twice(cloud):
    cloud.install(workers=2)
    assert "Run serve.sh" in cloud.run("status", fails=True)
    cloud.run("serve", "m")
    for _ in range(2):
        assert cloud.run("status").count("service active") == 2
        assert cloud.run("logs") == "log of worker 0\n"
    assert "worker 1" in cloud.run("logs", "--worker", "all", "--lines", "7", "--follow")
    assert cloud.calls("sudo journalctl")[1].endswith("--lines=7 --follow")
    for _ in range(2):
        cloud.run("stop")
        assert cloud.run("status", fails=True).count("service inactive") == 2


def test_tunnel_forwards_loopback_to_worker_0(cloud):
    cloud.add_tpu(workers=2)
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        port = str(holder.getsockname()[1])
        for _ in range(2):
            cloud.run("tunnel", "--local-port", port)
            (call,) = cloud.changes()
            assert f"--worker=0 -- -N -L 127.0.0.1:{port}:127.0.0.1:8000" in call
        holder.listen()
        assert "in use" in cloud.run("tunnel", "--local-port", port, fails=True)
        assert not cloud.changes()


def test_bench_frees_the_chips_and_leaves_the_server_as_it_was(cloud):
    cloud.install()
    folder, active = cloud.homes[0] / ".jaxinfer-vm", cloud.homes[0] / "active"
    make = f"0 make -C {folder}/source gpu-check PYTHON={folder}/venv/bin/python"
    cloud.run("bench")
    assert cloud.calls("make") == [make] and not active.exists()
    cloud.run("serve", "m")
    cloud.run("bench")
    assert cloud.calls("make") == [make] and active.exists()
    (cloud.root / "fail-make").touch()
    cloud.run("bench", fails=True)
    assert active.exists()


def test_bench_refuses_a_slice(cloud):
    cloud.add_tpu(workers=2)
    assert "one host" in cloud.run("bench", fails=True)
    assert not cloud.changes()
