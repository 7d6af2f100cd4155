"""The files in deploy/ against the real parser and routes. They need no other program."""

import re
import shlex
import subprocess
import tomllib

import pytest
import yaml

from deployment import DEPLOY, ROOT, TARGETS, container, image, pods, serve_arguments, written
from jaxinfer.cli.main import parse as parse_only
from jaxinfer_server import command, lifecycle, options

WORKLOADS = "base/server.yaml", "tpu-slice/slice.yaml"
# After the drain: for errors to reach their clients, traces to be sent, and the engine to close.
EXIT_SECONDS = 3 * lifecycle.GRACE_SECONDS


def parse(arguments):
    command.read_options(args := parse_only(arguments))
    return args


@pytest.mark.parametrize("target", TARGETS)
def test_an_image_takes_vllms_arguments_and_keeps_its_files_on_one_volume(target):
    built = image(target)
    assert built.entrypoint == image("cpu").entrypoint
    args = parse(serve_arguments(["--model", "org/model"]))
    assert (args.host, args.port) == ("0.0.0.0", int(built.settings["EXPOSE"]))
    assert parse(serve_arguments(["org/model", "--host", "::1"])).host == "::1"
    assert re.fullmatch(r"[1-9]\d*:\d+", built.settings["USER"])  # runAsNonRoot needs a number
    for name in ("HOME", "HF_HOME", "JAXINFER_CACHE"):
        assert built.env[name].startswith(built.settings["VOLUME"])


@pytest.mark.parametrize("target", TARGETS)
def test_an_images_extras_exist(target):
    """pip only warns about one that does not."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.fullmatch(r"/src\[(.*)]", image(target).pip_install[-1])[1].split(",")
    assert set(extras) <= set(project["optional-dependencies"])


def test_the_vllm_command_serves_like_the_entrypoint(tmp_path):
    (tmp_path / "tini").write_text('#!/bin/sh\nshift 3\nprintf "%s\\n" "$@"\n')
    (tmp_path / "tini").chmod(0o755)

    def passed_on(*arguments):
        output = subprocess.check_output([DEPLOY / "vllm", *arguments], env={"PATH": tmp_path})
        return output.decode().splitlines()

    assert passed_on("serve", "my model") == serve_arguments(["my model"])
    assert passed_on("--version") == ["--version"]


@pytest.mark.parametrize("overlay", TARGETS)
def test_an_overlays_arguments_parse(overlay):
    (patch,) = written(f"{overlay}/kustomization.yaml")["Kustomization"]["patches"]
    (pod,) = pods({"StatefulSet": yaml.safe_load(patch["patch"])})
    assert parse(serve_arguments(container(pod)["args"])).max_model_len


@pytest.mark.parametrize("name", WORKLOADS)
def test_probes_and_the_service_reach_the_server(server, name):
    objects = written(name)
    serving = container(pods(objects)[0])
    ports = {port["name"]: port["containerPort"] for port in serving["ports"]}
    port = parse(serve_arguments(serving.get("args", ["org/model"]))).port
    assert ports[objects["Service"]["spec"]["ports"][0]["targetPort"]] == port
    for probe in ("livenessProbe", "readinessProbe"):
        assert ports[serving[probe]["httpGet"]["port"]] == port
        assert server.call(serving[probe]["httpGet"]["path"])[0] == 200


@pytest.mark.parametrize("name", WORKLOADS)
def test_pods_have_a_key_and_time_to_drain(name):
    for pod in pods(written(name)):
        server = container(pod)
        drain = parse(serve_arguments(server.get("args", ["org/model"]))).shutdown_timeout
        pause = server["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert pod["spec"]["terminationGracePeriodSeconds"] > pause + drain + EXIT_SECONDS
        (key,) = (each for each in server["env"] if each["name"] in options.KEY_VARIABLES)
        assert not key["valueFrom"]["secretKeyRef"].get("optional")


def test_only_process_0_of_a_slice_gets_requests_and_probes():
    objects = written("tpu-slice/slice.yaml")
    leader, worker = map(container, pods(objects))
    selector = objects["Service"]["spec"]["selector"]
    name = objects["LeaderWorkerSet"]["metadata"]["name"]
    assert selector["leaderworkerset.sigs.k8s.io/name"] == name
    assert objects["Service"]["metadata"]["name"] != name  # the controller's own Service has that
    index = selector["leaderworkerset.sigs.k8s.io/worker-index"]
    assert parse(serve_arguments(leader["args"], index, size=4)).process_id == 0
    last = parse(serve_arguments(worker["args"], index=3, size=4))
    assert (last.process_id, last.num_processes) == (3, 4)
    assert not [field for field in worker if field.endswith("Probe")]


def test_the_systemd_unit_parses_and_has_time_to_drain():
    unit = dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / "jaxinfer.service").read_text(), re.M))
    args = parse(shlex.split(unit["ExecStart"])[1:])
    assert int(unit["TimeoutStopSec"]) > args.shutdown_timeout + EXIT_SECONDS
    assert f"proxy_pass http://{args.host}:{args.port};" in (DEPLOY / "nginx.conf").read_text()
