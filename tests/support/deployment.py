"""What the files in deploy/ would run, read without Docker or a cluster."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
TARGETS = "cpu", "gpu", "tpu"
OVERLAYS = sorted({path.name for path in (DEPLOY / "kubernetes").iterdir()} - {"base"})


@dataclass
class Image:
    runs: list = field(default_factory=list)  # each RUN, with its ARGs filled in
    env: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)  # the last value of each other instruction

    @property
    def entrypoint(self):
        return json.loads(self.settings["ENTRYPOINT"])

    @property
    def pip_install(self):
        (command,) = (shlex.split(run) for run in self.runs if run.startswith("pip "))
        return command


def image(target):
    stages, arguments = {}, {}
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        match line.split(maxsplit=1):
            case ["FROM", value]:
                parent, _, name = value.split()
                stage = stages[name] = replace(stages.get(parent, Image()))
            case ["ARG", value]:
                arguments.update([value.split("=")])
            case ["RUN", value]:
                stage.runs = [*stage.runs, re.sub(r"\$\{(\w+)}", lambda m: arguments[m[1]], value)]
            case ["ENV", value]:
                stage.env = stage.env | dict(pair.split("=") for pair in value.split())
            case [instruction, value] if instruction.isupper():
                stage.settings = stage.settings | {instruction: value}
    return stages[target]


def program(name):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    found = shutil.which(name, path=path)
    assert found, f"{name} is missing. docs/contributing.md lists what the slow tests need."
    return found


def rendered(overlay):
    """Its objects by kind, as `kubectl apply -k` would send them."""
    command = [program("kubectl"), "kustomize", DEPLOY / "kubernetes" / overlay]
    return {each["kind"]: each for each in yaml.safe_load_all(subprocess.check_output(command))}


def written(name):
    """A file's objects by kind, with no patches."""
    text = (DEPLOY / "kubernetes" / name).read_text()
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


def pods(objects):
    """The pod templates, that of the one that serves first."""
    if "StatefulSet" in objects:
        return [objects["StatefulSet"]["spec"]["template"]]
    group = objects["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    return [group["leaderTemplate"], group["workerTemplate"]]


def container(pod):
    (only,) = pod["spec"]["containers"]
    return only


def serve_arguments(args, index=0, size=1):
    """What `jaxinfer` gets, with the variables that LeaderWorkerSet gives the pod of that index."""
    given = {"LWS_LEADER_ADDRESS": "127.0.0.1", "LWS_GROUP_SIZE": size, "LWS_WORKER_INDEX": index}
    entrypoint = image("cpu").entrypoint
    expanded = [re.sub(r"\$\((\w+)\)", lambda m: str(given[m[1]]), word) for word in args]
    return [*entrypoint[entrypoint.index("jaxinfer") + 1 :], *expanded]
