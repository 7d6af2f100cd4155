"""The configs and tensors of the families with recurrent layers."""

import copy
import json
import math
import re

import pytest

import families
import tiny
from converting import assert_converts_alike, converted
from families import recurrent
from jaxinfer import CheckpointError
from published import spec_of

MODEL_TYPES = "lfm2", "nemotron_h", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("lfm2", "layer_types", ["conv", "conv", "conv"]),
        ("lfm2", "layer_types", ["conv", "full_attention"]),
        ("lfm2", "layer_types", ["conv", "full_attention", "sliding_attention"]),
        ("lfm2", "conv_L_cache", 1),
        ("lfm2", "block_use_swiglu", False),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("qwen3_5_text", "linear_num_key_heads", 2),
        ("qwen3_next", "hidden_act", "gelu"),
        ("nemotron_h", "hybrid_override_pattern", "M*X"),
        ("nemotron_h", "mamba_hidden_act", "relu2"),
        ("nemotron_h", "n_groups", 2),
        ("nemotron_h", "sliding_window", 128),
        ("nemotron_h", "time_step_limit", [2, 1]),
        ("nemotron_h_moe", "n_shared_experts", 2),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(name, key, value):
    with pytest.raises(CheckpointError, match=f"`{key}` is"):
        spec_of(families.TINY[name].config | {key: value})


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}])
def test_a_time_step_may_have_only_a_lower_limit(infinity):
    config = families.TINY["nemotron_h"].config | {"mamba_dt_limit": [0.25, infinity]}
    mamba = spec_of(config).layers[0].mixer
    assert (mamba.min_dt, mamba.max_dt) == (0.25, 0)


@pytest.mark.oracle
@pytest.mark.parametrize(
    "config",
    [
        *(pytest.param(case.config, id=name) for name, case in recurrent.TINY.items()),
        *({"model_type": model_type} for model_type in MODEL_TYPES),
        {"model_type": "lfm2_moe", "layer_types": ["conv", "full_attention"] * 16},
    ],
)
def test_absent_keys_mean_what_transformers_writes_for_them(tmp_path, config):
    import transformers

    transformers.AutoConfig.for_model(**copy.deepcopy(config)).save_pretrained(tmp_path)
    assert spec_of(config) == spec_of(json.loads((tmp_path / "config.json").read_text()))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("qwen3_5_text", "^model", "model.language_model"),
        ("qwen3_5_text", r"^model\.", ""),
        ("qwen3_5", r"^model\.(?=language_model)", ""),
        ("nemotron_h", "^backbone", "model"),
        ("nemotron_h", r"^backbone\.", ""),
    ],
)
def test_tensors_are_found_under_their_other_prefixes(tmp_path, name, old, new):
    case = families.TINY[name]

    def rename(tensors):
        case.edit(tensors)
        for key in list(tensors):
            tensors[re.sub(old, new, key)] = tensors.pop(key)

    shapes = families.recorded(name)["shapes"]
    renamed = tiny.write_model(tmp_path / "renamed", rename, shapes, **case.config)
    assert_converts_alike(renamed, families.write_case(tmp_path / "usual", name))


def test_decays_stay_in_float32_when_the_rest_is_narrowed(tmp_path):
    _, parameters, _ = converted(families.write_case(tmp_path / "in", "nemotron_h"), "bfloat16")
    wide = {path.rpartition("/")[2] for path, array in parameters.items() if array.itemsize == 4}
    assert wide == {"a_log", "dt_bias", "skip"}
