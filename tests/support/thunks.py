"""What XLA launches for a GPU program."""

import os
import re

from jaxinfer.platform.targets import Target


def dump_thunks(name, folder):
    """Before JAX starts. Returns the target's platform."""
    if (platform := Target.parse(name).platform) == "gpu":
        os.environ["XLA_FLAGS"] = f"--xla_dump_to={folder}"
    return platform


def assert_the_host_never_waits(dumps, programs):
    """XLA lists what it will launch. What lies inside a CUDA graph is indented."""
    first_versions = list(dumps.glob("*.thunk_sequence.txt"))
    assert len(first_versions) == programs
    for first in first_versions:
        graphed = first.with_stem(f"{first.stem}_after_thunk_passes")  # if they changed anything
        sequence = (graphed if graphed.exists() else first).read_text()
        outside = set(re.findall(r"(?m)^\d+: k(\w+)", sequence))
        assert outside
        assert not outside & {"While", "Conditional"}, outside
