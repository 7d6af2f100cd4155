"""The whole step, through the real TPU and GPU compilers."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import published
from jaxinfer.config.options import EngineOptions
from jaxinfer.config.resolved import resolve
from jaxinfer.executor.builder import ReplicaBuilder
from jaxinfer.executor.memory import MemoryPlan
from jaxinfer.model.sharding import build_meshes
from jaxinfer.platform.devices import describe_hardware
from jaxinfer.platform.targets import Target
from serving import environment, in_new_process, run_cli

pytestmark = pytest.mark.accelerators

KERNEL_CALLS = {"tpu": "tpu_custom_call", "gpu": "mosaic_gpu"}
TARGETS = [
    ("v5e-4", published.LLAMA_8B),
    ("v6e-1", published.LLAMA_8B),
    ("a100-1", published.LLAMA_8B),
    ("h100-1", published.LLAMA_8B),
    ("v6e-8", published.LLAMA_70B),
    ("h100-4", published.LLAMA_70B),
]


def shallow(config):
    depth = next(key for key in ("num_hidden_layers", "n_layers", "n_layer") if key in config)
    return config | {depth: 2}


def compile_step(target, config, tokens, **options):
    spec = published.spec_of(config)
    with target.devices() as devices:
        resolved = resolve(EngineOptions(**options), spec, describe_hardware(devices))
        (mesh,) = build_meshes(resolved.parallel, devices)
        builder = ReplicaBuilder(resolved, mesh, spec.vocab_size)
        blocks = 65536 // resolved.model.kernels.block_size + 3
        (programs,) = builder.programs(MemoryPlan(spec.context, blocks))
        forward, sample = programs.forward(tokens), programs.sample(16)
        return builder.model, programs, forward.executable, sample.executable


def operations(program, *names, dtype=""):
    """The element count of each result of these HLO operations, outside the fusions."""
    text = re.sub(r"(?ms)^%?(fused|wrapped)\S* .*?^}", "", program.as_text())
    found = re.findall(rf"= (.*?) (?:{'|'.join(names)})(?:-start)?\(", text)
    return [
        max(
            math.prod(map(int, re.findall(r"\d+", dims)))
            for dims in re.findall(r"\[(.*?)\]", shapes)
        )
        for shapes in found
        if dtype in shapes and "S(1)" not in shapes  # a prefetch into a TPU's on-chip memory
    ]


def on_device(leaf):
    return math.prod(leaf.sharding.shard_shape(leaf.shape))


@pytest.mark.parametrize("deep", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "config"), TARGETS, ids=[name for name, _ in TARGETS])
def test_the_step_runs_the_kernel_in_place(name, config, deep):
    in_new_process(check_step, name, config, deep)


@pytest.mark.parametrize("name", ["v6e-1", "h100-1"])
def test_full_and_windowed_layers_share_one_pool_in_place(name):
    config = published.GEMMA_27B | {"num_hidden_layers": 3, "sliding_window_pattern": 2}
    in_new_process(check_step, name, config, True)


def check_step(name, config, deep):
    target = Target.parse(name)
    served, programs, forward, sample = compile_step(
        target, config if deep else shallow(config), 32
    )
    layers = len(served.spec.layers)
    assert (served.backends.attention_names, served.mesh.size) == (target.platform, target.count)
    assert forward.as_text().count(KERNEL_CALLS[target.platform]) >= layers

    pool = on_device(programs.buffers["pools"][0][0])
    arrays = len(programs.buffers["pools"][0])
    assert forward.memory_analysis().alias_size_in_bytes >= 2 * pool * arrays
    assert arrays * served.cache_layout.num_tables == layers
    weights = jax.tree.leaves(served.store.shapes)
    smallest = min(pool, *(on_device(leaf) for leaf in weights if leaf.ndim > 1))
    assert forward.memory_analysis().temp_size_in_bytes < 2 * pool
    for program in (forward, sample):
        moved = operations(program, "copy", "transpose", "all-gather", "all-to-all")
        # No fusion yields a weight, and the scratch shows that the pool is written in place.
        moved += [size for size in operations(program, "fusion", dtype="bf16") if size != pool]
        assert max(moved, default=0) < smallest, moved
    sums = len(operations(forward, "all-reduce")) if target.count > 1 else 0
    assert sums <= 2 * layers + 1  # and one for the embedding
    assert ("all-reduce" in forward.as_text()) == (target.count > 1)


@pytest.mark.parametrize(
    ("name", "model", "weights", "kv"),
    [
        ("h100-1", None, "fp8", "fp8"),
        ("v6e-4", None, "int8", "fp8"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("h100-2", None, "int8", "auto"),
                ("a100-1", None, "int8", "auto"),
                ("v5e-1", None, "fp8", "auto"),
                ("v6e-1", "Mixtral-8x7B", "int8", "auto"),
                ("h100-1", "Mixtral-8x7B", "fp8", "auto"),
            ]
        ),
    ],
)
def test_8_bit_weights_get_no_wide_copy(name, model, weights, kv):
    in_new_process(check_narrow, name, published.OTHERS.get(model, published.LLAMA_8B), weights, kv)


def check_narrow(name, config, weights, kv):
    target = Target.parse(name)
    served, programs, *compiled = compile_step(
        target, shallow(config), 32, quantization=weights, kv_cache_dtype=kv
    )
    assert served.backends.attention_names == target.platform
    assert programs.buffers["pools"][0][0].dtype.itemsize == (1 if kv == "fp8" else 2)
    narrow = [leaf for leaf in jax.tree.leaves(served.store.shapes) if leaf.dtype.itemsize == 1]
    assert len(narrow) == 2 * 4 + 2
    smallest, in_place = (
        min(map(on_device, narrow)),
        set(map(on_device, jax.tree.leaves(programs.buffers))),
    )
    for program in compiled:
        made = [
            operations(program, "fusion", "convert", "copy", dtype=wide) for wide in ("bf16", "f32")
        ]
        assert max(size for sizes in made for size in sizes if size not in in_place) < smallest, (
            made
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v6e-1", "h100-2"])
def test_llava_s_tower_is_compiled_and_budgeted(tmp_path, name):
    config = {
        "model_type": "llava",
        "text_config": {"vocab_size": 32064, "num_hidden_layers": 2},
        "vision_config": {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
        | {"image_size": 336, "patch_size": 14, "num_hidden_layers": 24},
    }
    report = json.loads(plan(tmp_path, config, "--target", name, "--json").stdout)
    assert (report["fits"], report["compiled"]) == (True, True)
    text = 2 * (2 * 32064 * 4096 + 2 * 4096 * (4 * 4096 + 3 * 11008)) / report["devices_used"]
    assert report["weight_bytes_per_device"] - text == pytest.approx(2 * 312e6, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v5e-4", "h100-2"])
@pytest.mark.parametrize("model", published.OTHERS)
def test_each_family_compiles(caplog, name, model):
    target = Target.parse(name)
    served, _, forward, _ = compile_step(target, shallow(published.OTHERS[model]), 256)
    if served.backends.attention_names == "xla":
        assert model in ("mpt-7b", "Phi-3-mini-4k")  # for ALiBi, and for heads of 96
        assert "portable XLA path serves" in caplog.text
    else:
        assert KERNEL_CALLS[target.platform] in forward.as_text()


def plan(folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    return run_cli("plan", folder, *flags)


def test_plan_needs_only_a_config(tmp_path):
    result = plan(tmp_path, shallow(published.LLAMA_8B), "--target", "h200-2", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["fits"], report["compiled"], report["attention"]) == (True, True, "gpu")
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert report["weight_bytes_per_device"] == pytest.approx(2 * 128256 * 4096 + 2 * layer, 0.01)
    assert 0 < report["scratch_bytes_per_device"] < 2 << 30
    assert report["kv_bytes_per_device"] == report["kv_tokens"] * 2 * 2 * 4 * 128 * 2


@pytest.mark.slow
def test_plan_counts_only_the_windows_of_gemma_3(tmp_path):
    flags = "--target", "h100-1", "--max-model-len", "32768", "--json"
    report = json.loads(plan(tmp_path, published.GEMMA_27B, *flags).stdout)
    without_windows = report["kv_bytes_per_device"] / (62 * 2 * 16 * 128 * 2)
    assert report["fits"]
    assert report["kv_tokens"] > 4.5 * without_windows


def test_plan_says_what_would_fit(tmp_path):
    result = plan(tmp_path, published.LLAMA_70B, "--target", "v5e-8")
    assert result.returncode == 1
    assert re.search(r"Fits +no", result.stdout)
    assert "it fits on v5e-16" in result.stdout
    assert "roofline bounds" in result.stdout


def test_gpu_check_runs_from_a_bare_checkout_on_a_tiny_shape():
    root = Path(__file__).parents[2]
    command = ["make", "-C", root, "gpu-check", f"PYTHON={sys.executable}", "ARGS=--tiny"]
    printed = subprocess.check_output(command, text=True, env=environment())
    assert "agrees with the portable path" in printed
    assert len(re.findall(r"^(?:decode|prefill).* \d+\.\d .*%", printed, re.MULTILINE)) == 4
