"""What the configs of today's families are read as, and why some are refused."""

import copy
import json

import pytest

import families
from converting import converted
from jaxinfer import CheckpointError
from jaxinfer_convert.families import FAMILIES
from jaxinfer_convert.families.lacking import LACKING
from published import spec_of

GEMMA = families.TINY["gemma4_e2b"].config["text_config"]
SVD = {"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "deepseek_v32"}, "DeepSeek V3.2 needs sparse attention"),
        ({"model_type": "deepseek_v4"}, "DeepSeek V4 needs .* residual streams"),
        ({"model_type": "glm_moe_dsa"}, "GLM-5 needs sparse attention"),
        (
            {"model_type": "kimi_k25", "text_config": {"model_type": "kimi_k2"}},
            "K2.5 needs a vision",
        ),
        ({"model_type": "kimi_k3", "text_config": {"model_type": "kimi_linear"}}, "K3 needs"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "Mistral Small 4"),
        ({"model_type": "qwen4_exp_text"}, "Qwen3.8-Flash-Next needs"),
        (families.PUBLISHED["gemma-4-31B"].config | {"quantization_config": SVD}, "NVFP4_SVD"),
    ],
)
def test_a_model_that_we_lack_is_refused_by_name(config, words):
    with pytest.raises(CheckpointError, match=words):
        spec_of(config)


def test_no_family_is_listed_as_lacking():
    assert not LACKING.keys() & FAMILIES.keys()


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (GEMMA, "use_bidirectional_attention", "all"),
        (GEMMA, "num_kv_shared_layers", 5),  # no full layer would have keys
        (GEMMA, "num_kv_shared_layers", 7),
        (GEMMA, "vocab_size_per_layer_input", 100),
        (GEMMA, "per_layer_config", {"1": {"intermediate_size": 8}}),
        (GEMMA, "per_layer_config", {"5": {"head_dim": 32}}),  # unlike layer 1, whose KV it reads
        (GEMMA, "per_layer_config", {"6": {"head_dim": 32}}),
        (GEMMA, "rope_parameters", {"rope_theta": 100.0}),
        (GEMMA | {"model_type": "gemma4_unified_text"}, "hidden_size_per_layer_input", 10),
        (families.TINY["deepseek_v3"].config, "scoring_func", "softmax"),
        (families.TINY["glm4_moe_lite"].config, "mlp_layer_types", ["dense"]),
        (families.TINY["granite"].config, "logits_scaling", 0),
        (families.TINY["smollm3"].config, "no_rope_layers", [1]),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(config, key, value):
    with pytest.raises(CheckpointError, match=f"`{key}` is"):
        spec_of(config | {key: value})


@pytest.mark.oracle
@pytest.mark.parametrize(
    "name",
    ["gemma-4-E2B", "gemma-4-12B", "gemma-4-26B-A4B", "DeepSeek-V3", "GLM-4.7-Flash", "SmolLM3-3B"],
)
def test_a_config_means_the_same_once_transformers_has_saved_it(name):
    import transformers

    config = families.PUBLISHED[name].config
    saved = transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_json_string()
    assert spec_of(json.loads(saved)) == spec_of(config)


@pytest.mark.parametrize(
    ("name", "unread", "misplaced"),
    [
        ("gemma4_e2b", "layers.3.self_attn.k_proj", "layers.2.self_attn.v_norm"),
        ("deepseek_v3", "layers.2.eh_proj", "layers.3.eh_proj"),
    ],
)
def test_only_the_tensors_that_transformers_drops_may_be_unread(tmp_path, name, unread, misplaced):
    shapes = families.recorded(name)["shapes"]
    (stored,) = (key for key in shapes if unread in key)
    folder = families.write_case(tmp_path, name, shapes | {stored.replace(unread, misplaced): [4]})
    with pytest.raises(CheckpointError, match=f"unknown tensor model.{misplaced}"):
        converted(folder)
