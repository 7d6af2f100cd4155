"""The files in deploy/ against other people's linters and schemas."""

import math
import subprocess
import sys

import pytest
import yaml

from deployment import DEPLOY, OVERLAYS, ROOT, container, pods, program, rendered

pytestmark = pytest.mark.slow

OLDEST_KUBERNETES = "1.30"  # the first with preStop's sleep by default


def lint(name, *arguments):
    result = subprocess.run([program(name), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_the_dockerfile():
    """With BuildKit's, hadolint's and ShellCheck's rules. The slow checks would ask a registry."""
    flags = "--slow-checks=off", "--fail-level=warning", "--ignore=tally/no-unreachable-stages"
    lint("tally", "lint", *flags, "--context", ROOT, DEPLOY / "Dockerfile")
    lint("shellcheck", DEPLOY / "vllm")


def test_the_systemd_unit(tmp_path):
    text = (DEPLOY / "jaxinfer.service").read_text()
    unit = tmp_path / "jaxinfer.service"
    unit.write_text(text.replace("/opt/jaxinfer/bin/jaxinfer", sys.executable))
    assert unit.name not in lint("systemd-analyze", "verify", unit)  # a bad line is only a warning


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_manifests_fit_kubernetes_schemas(tmp_path, overlay):
    """A LeaderWorkerSet has no schema here, so only its pods are checked."""
    objects = rendered(overlay)
    checked = [each for kind, each in objects.items() if kind != "LeaderWorkerSet"]
    header = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}}
    checked += [header | {"template": pod} for pod in pods(objects)]
    (file := tmp_path / "objects.yaml").write_text(yaml.safe_dump_all(checked))
    output = lint("kubernetes-validate", "--strict", "-k", OLDEST_KUBERNETES, file)
    assert output.count("INFO") == len(checked), output


@pytest.mark.parametrize("overlay", [name for name in OVERLAYS if "tpu" in name])
def test_the_pods_take_every_chip_of_their_topology(overlay):
    objects = rendered(overlay)
    group = objects.get("LeaderWorkerSet")
    hosts = group["spec"]["leaderWorkerTemplate"]["size"] if group else 1
    for pod in pods(objects):
        sides = pod["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"].split("x")
        chips = container(pod)["resources"]["limits"]["google.com/tpu"]
        assert hosts * chips == math.prod(map(int, sides))
