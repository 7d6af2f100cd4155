"""`jaxinfer plan`, through the real compilers."""

import json
import re
from pathlib import Path

import pytest

import published
from jaxinfer.platform.targets import CHIPS
from published import shallow
from serving import run_cli

pytestmark = pytest.mark.accelerators

ROOT = Path(__file__).parents[2]
MANUAL = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
PLANNED = sorted(set(re.findall(r"jaxinfer plan (\S+/\S+) --target ([\w-]+)", MANUAL)))
CONFIGS = {
    "meta-llama/Llama-3.1-8B": published.LLAMA_8B,
    "Qwen/Qwen3-8B": published.OTHERS["Qwen3-8B"],
    "Qwen/Qwen3-14B": published.QWEN_14B,
}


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
def test_plan_follows_overrides(tmp_path):
    rope = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 131072}
    overrides = json.dumps({"num_hidden_layers": 1, "rope_scaling": rope})
    flags = "--target", "h100-1", "--json", "--max-model-len", "200k", "--hf-overrides", overrides
    report = json.loads(plan(tmp_path, published.LLAMA_8B, *flags).stdout)
    assert report["max_model_len"] == 200_000
    assert report["weight_bytes_per_device"] < 3e9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stated", "flags", "bits", "head_bits"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, ["-q", "awq"], 4 + 24 / 128, (16, 16)),
        ({}, ["-q", "int4"], 4.85, (4.5, 6.5)),
    ],
)
def test_plan_counts_4_bit_weights(tmp_path, stated, flags, bits, head_bits):
    config = shallow(published.LLAMA_8B) | stated
    result = plan(tmp_path, config, "--target", "h200-1", "--json", *flags)
    assert result.returncode == 0, result.stderr
    report, layers = json.loads(result.stdout), 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) * bits
    embedding, head = (128256 * 4096 * own for own in head_bits)
    assert report["dtype"] == "int4"
    assert 8 * report["weight_bytes_per_device"] == pytest.approx(layers + embedding + head, 0.03)
    read = 8 * CHIPS["h200"].bandwidth / report["decode_bound"]
    assert read == pytest.approx(layers + head, 0.01)


@pytest.mark.slow
def test_plan_advises_int4_where_8_bits_are_too_many(tmp_path):
    result = plan(
        tmp_path, published.QWEN_14B, "--target", "l4-1", "--gpu-memory-utilization", ".55"
    )
    assert "it fits on l4-1 with --quantization int4." in result.stdout


@pytest.mark.slow
def test_plan_counts_only_the_windows_of_gemma_3(tmp_path):
    flags = "--target", "h100-1", "--max-model-len", "32768", "--json"
    report = json.loads(plan(tmp_path, published.GEMMA_27B, *flags).stdout)
    without_windows = report["kv_bytes_per_device"] / (62 * 2 * 16 * 128 * 2)
    assert report["fits"]
    assert report["kv_tokens"] > 4.5 * without_windows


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


@pytest.mark.parametrize(
    ("model", "target"),
    [pytest.param(*pair, marks=[] if "-16" in pair[1] else pytest.mark.slow) for pair in PLANNED],
)
def test_what_the_manual_names_fits_on_all_its_chips(tmp_path, model, target):
    result = plan(tmp_path, CONFIGS[model], "--target", target, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["devices_used"] == report["chips"] == int(target.rpartition("-")[2])
    assert (report["attention"], report["hosts"]) == ("tpu", {8: 1, 16: 4}[report["chips"]])
    assert report["max_model_len"] == CONFIGS[model]["max_position_embeddings"]
    assert report["code_bytes_per_device"] > 0


def test_the_manual_plans_each_walk_through():
    steps = r"(?s)create\.sh --type ([\w-]+).*?(?:serve|convert)\.sh (\S+)"
    walks = {(model, target) for target, model in re.findall(steps, MANUAL)}
    assert len(walks) == 2
    assert walks <= set(PLANNED)


@pytest.mark.parametrize(
    ("target", "advised"),
    [
        ("v5e-8", ["v5e-16", "v5e-8 with --quantization int8"]),
        ("h100-1", ["h100-2", "h100-1 with --quantization fp8"]),
        pytest.param("l4-1", ["l4-8", "l4-4 with --quantization fp8"], marks=pytest.mark.slow),
    ],
)
def test_plan_says_what_would_fit(tmp_path, target, advised):
    result = plan(tmp_path, published.LLAMA_70B, "--target", target)
    assert result.returncode == 1, result.stderr
    assert re.search(r"Fits +no", result.stdout)
    assert re.findall(r"it fits on (.*?)\.", result.stdout) == advised
    assert "raise --gpu-memory-utilization" not in result.stdout
    assert "roofline bounds" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("target", ["v5e-8", "h100-1"])
def test_the_advice_fits(tmp_path, target):
    advice = plan(tmp_path, published.LLAMA_70B, "--target", target).stdout
    first, second = re.findall(r"it fits on (.*?)\.", advice)
    for flags in (first, second.replace("with", "")):
        assert plan(tmp_path, published.LLAMA_70B, "--target", *flags.split()).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
def test_every_chip_compiles_8_bit_experts(tmp_path, chip):
    config = shallow(published.OTHERS["Qwen3-30B-A3B"], 1) | published.BLOCK_FP8
    result = plan(
        tmp_path, config, "--target", f"{chip}-1", "--json", "--max-num-batched-tokens", "16"
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["attention"] != "xla"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--target", "v5e-16", "-tp", "8"], "leaves whole hosts idle"),
        (["--target", "h100-16", "-dp", "2"], "on a single host"),
    ],
)
def test_plan_refuses_what_serve_would(tmp_path, flags, words):
    result = plan(tmp_path, published.QWEN_14B, *flags)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert words in result.stderr
