"""NVIDIA's driver, through a stand-in library with its C interface."""

import os
import subprocess
import sys

import jax
import pytest

from jaxinfer.platform import cuda, devices, host, private
from jaxinfer.platform.cluster import Cluster

DRIVER = """
#include <stddef.h>
static char contexts[2], *current;
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return flags; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(char **context, int device) { *context = contexts + device; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return current != NULL; }
int cuCtxPushCurrent_v2(char *context) { current = context; return 0; }
int cuCtxPopCurrent_v2(char **context) { *context = current; current = NULL; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) {
  *total = 24ul << 30;
  *free = (current == contexts + 1 ? FREE_MIB : 24000ul) << 20;
  return current ? 0 : 201;
}
"""


@pytest.fixture
def install_driver(tmp_path, monkeypatch):
    def install(device_file, version=13000, free_mib=24000):
        library, values = (
            tmp_path / "libcuda.so",
            [f"-DVERSION={version}", f"-DFREE_MIB={free_mib}"],
        )
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library, *values]
        subprocess.run(command, input=DRIVER, text=True, check=True)
        (tmp_path / device_file).touch()
        monkeypatch.setattr(cuda, "LIBRARY", str(library))
        monkeypatch.setattr(host, "DEV", tmp_path)

    return install


@pytest.mark.parametrize(
    ("device_file", "version", "extra"),
    [
        ("nvidia0", 13010, "cuda"),
        ("nvidia3", 12040, "cuda12"),
        ("dxg", 12080, "cuda12"),  # WSL2
        ("dxg", 0, None),  # with another maker's GPU
        ("null", 13000, None),  # a driver, and no GPU
    ],
)
def test_the_extra_follows_the_driver(install_driver, device_file, version, extra):
    install_driver(device_file, version)
    assert host.accelerator() == extra


@pytest.mark.parametrize(
    ("asked", "used", "free_mib", "taken"),
    [(0.95, None, 24000, 0.95), (0.9, None, 13312, 0.5), (0.9, 1, 13312, 0.9)],
)
def test_a_gpu_that_is_partly_in_use_gives_what_is_free(
    install_driver, monkeypatch, caplog, asked, used, free_mib, taken
):
    install_driver("nvidia0", free_mib=free_mib)
    monkeypatch.setattr(devices, "_asked_for_cpu", lambda: False)
    monkeypatch.setattr(private, "backends_are_initialized", lambda: False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "")
    devices.configure_jax(asked, used)
    assert float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == taken
    assert ("GPU 1 has only 13.0 of its 24.0 GiB" in caplog.text) == (taken < asked)


def test_gpu_hosts_never_wait_for_each_others_autotuning(install_driver, monkeypatch):
    install_driver("nvidia0")
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_hlo_as_text")
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    Cluster("127.0.0.1:1", 2, 0).join()
    assert os.environ["XLA_FLAGS"] == "--xla_dump_hlo_as_text --xla_gpu_shard_autotuning=false"
    # XLA ends a process that has a flag which it does not know.
    subprocess.run([sys.executable, "-c", "import jax; jax.numpy.ones(1) + 1"], check=True)
