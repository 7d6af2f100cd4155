"""What the machine has, and which chips can be planned for."""

import jax
import pytest

from jaxinfer import StartupError
from jaxinfer.platform import host
from jaxinfer.platform.devices import refuse_idle_accelerator
from jaxinfer.platform.targets import Target


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096", "cpu.max": "100 100"}),
        (
            "3:memory:/not/mounted\n2:cpu,cpuacct:/",
            {
                "memory/memory.limit_in_bytes": "4096",
                "cpu,cpuacct/cpu.cfs_quota_us": "50",
                "cpu,cpuacct/cpu.cfs_period_us": "100",
            },
        ),
    ],
)
def test_cgroup_limits_count(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.delenv("JAXINFER_CPU_THREADS", raising=False)
    assert (host.memory_limit(), host.cpu_threads()) == (4096, 1)


@pytest.mark.parametrize(
    ("files", "extra"),
    [({"nvidia0": ""}, "cuda"), ({"card/vendor": "0x1ae0\n", "card/device": "0x006f\n"}, "tpu")],
)
def test_an_idle_accelerator_is_refused_unless_the_cpu_was_asked_for(
    tmp_path, monkeypatch, files, extra
):
    (tmp_path / "card").mkdir()
    monkeypatch.setattr(host, "DEV", tmp_path)
    monkeypatch.setattr(host, "PCI", tmp_path)
    assert host.accelerator() is None
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    refuse_idle_accelerator()
    assert jax.default_backend() == "cpu"  # from here on, JAX opens no other platform
    jax.config.update("jax_platforms", "")
    try:
        with pytest.raises(StartupError, match=rf"backend.*pip install 'jaxinfer\[{extra}\]'"):
            refuse_idle_accelerator()
    finally:
        jax.config.update("jax_platforms", "cpu")


@pytest.mark.parametrize("text", ["v5e", "v9-8", "h100-0", "h100-x"])
def test_an_unknown_target_lists_the_known_ones(text):
    with pytest.raises(StartupError, match="v5e, v5p, v6e, tpu7x, a100, h100, h200"):
        Target.parse(text)


@pytest.mark.parametrize(
    ("text", "chips", "hosts", "gcloud_type"),
    [
        ("v5litepod-8", 8, 1, "v5litepod-8"),
        ("v6e-16", 16, 4, "v6e-16"),
        ("v5p-8", 8, 2, "v5p-16"),
        ("tpu7x-16", 8, 2, None),
        ("A100-40GB-16", 16, 2, None),
    ],
)
def test_what_a_target_means(text, chips, hosts, gcloud_type):
    target = Target.parse(text)
    assert (target.chips, target.gcloud_type) == (chips, gcloud_type)
    assert len(set(target.hardware.device_hosts)) == hosts


@pytest.mark.parametrize(
    ("allowed", "cores", "threads"),
    [(range(128), 64, 64), (range(10), 64, 10), (range(2), 1, 2), (range(6), 3, 4)],
)
def test_a_core_with_two_hardware_threads_counts_once(
    tmp_path, monkeypatch, allowed, cores, threads
):
    for cpu in allowed:
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % cores},{cpu % cores + cores}\n")
    monkeypatch.setattr(host, "CPUS", tmp_path)
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed))
    monkeypatch.delenv("JAXINFER_CPU_THREADS", raising=False)
    assert host.cpu_threads() == threads
