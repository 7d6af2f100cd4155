"""LoRA adapters, as peft saves them."""

import copy
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cases
import tiny
from converting import (
    DOWN,
    LORA,
    QUERY,
    UP,
    assert_converts_alike,
    converted,
    edit_json,
    write_adapter,
)
from jaxinfer import CheckpointError
from jaxinfer_convert import cache, source
from jaxinfer_convert.families import find_family
from jaxinfer_convert.locate import read_architecture
from jaxinfer_convert.tensors import read_tensors


def write_merged(folder, scale):
    return tiny.write_model(folder, lambda t: t[f"{QUERY}.weight"].__iadd__(scale * UP.T @ DOWN))


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6),
        ({"r": 9, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"proj": 1, r"1\..*": 2}}, 0.5),
    ],
)
def test_an_adapter_beside_the_weights_is_merged(tmp_path, settings, scale):
    folder = write_adapter(tiny.write_model(tmp_path / "tuned"), **settings)
    assert_converts_alike(folder, write_merged(tmp_path / "merged", scale), 1e-5)


def test_an_adapter_alone_is_merged_into_the_base_that_it_names(tiny_folder, tmp_path):
    folder = write_adapter(tmp_path / "adapter", base_model_name_or_path=str(tiny_folder))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert_converts_alike(folder, write_merged(tmp_path / "merged", 3), 1e-5)
    assets = converted(folder)[2]
    assert (assets["chat_template.jinja"].parent, assets["tokenizer.json"].parent) == (
        folder,
        tiny_folder,
    )
    assert read_architecture(str(folder), None, None).hidden_size == 64
    edit_json(folder / source.ADAPTER_CONFIG, base_model_name_or_path="/no/such/base")
    with pytest.raises(CheckpointError, match=r"only an adapter.*/no/such/base.*base_model_name"):
        converted(folder)


def test_the_cache_s_key_follows_the_adapter(tmp_path):
    folder = tiny.write_model(tmp_path / "model")
    keys = {cache.folder_key(folder, tmp_path)}
    for changes in ({}, {"lora_alpha": 1}, {"tensors": {k: -v for k, v in LORA.items()}}):
        keys.add(cache.folder_key(write_adapter(folder, **changes), tmp_path))
    assert len(keys) == 4


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type.*IA3.*merge_and_unload"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern"),
        ({"r": 8}, "shapes"),
        ({"use_dora": True}, "magnitude"),
        ({"tensors": {f"{QUERY}.lora_A.weight": DOWN}}, "shapes"),
        ({"tensors": {"model.other.lora_A.weight": DOWN}}, "which the base model lacks"),
        ({"tensors": LORA | {f"{QUERY}.lora_E": DOWN}}, "unknown tensor .*lora_E"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, settings, words):
    with pytest.raises(CheckpointError, match=words):
        converted(write_adapter(tiny.write_model(tmp_path / "model"), **settings))


def test_an_adapter_s_config_without_its_weights_is_refused(tmp_path):
    folder = write_adapter(tiny.write_model(tmp_path / "model"))
    (folder / source.ADAPTER_WEIGHTS).unlink()
    with pytest.raises(CheckpointError, match=r"no adapter_model\.safetensors"):
        converted(folder)


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn.q_proj": 3}}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
        ("tied-with-biases", {"target_modules": ["embed_tokens", "up_proj"], "bias": "all"}),
        ("tied-with-biases", {"target_modules": ["lm_head"]}),
        ("tied-with-biases", {"modules_to_save": ["lm_head"]}),
        ("tied-with-biases", {"modules_to_save": ["embed_tokens"]}),
        ("tied-with-biases", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("tied-with-biases", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"trainable_token_indices": [7, 3, 310]}),
        ("tied-with-biases", {"trainable_token_indices": {"embed_tokens": [7, 3]}}),
        ("tied-with-biases", {"trainable_token_indices": [7, 3], "save_embedding_layers": True}),
        ("llama", {"trainable_token_indices": [7, 3], "save_embedding_layers": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("phi3", {"target_modules": "all-linear"}),
    ],
)
def test_the_merged_model_scores_as_peft_s_does(tmp_path, case, settings):
    import peft
    import torch

    import reference

    folder = cases.write_case(tmp_path / "tiny", case)
    settings = copy.deepcopy(settings)
    saves_embeddings = settings.pop("save_embedding_layers", "auto")  # as after added tokens
    config = peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings)
    tuned = peft.get_peft_model(reference.load(folder), config).eval()
    torch.manual_seed(0)
    for parameter in filter(lambda parameter: parameter.requires_grad, tuned.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    plain = shutil.copytree(folder, tmp_path / "tiny-merged")
    tuned.save_pretrained(folder, save_embedding_layers=saves_embeddings)
    converted(folder)

    config = source.read_config(folder)
    family = find_family(config)
    spec, tensors = read_tensors(
        source.Folders(folder, folder), family, family.read_spec(config), None
    )
    prefix = "transformer." if case == "gpt2" else ""
    save_file({prefix + k: np.array(v.read()) for k, v in tensors.items()}, plain / source.WEIGHTS)
    edit_json(plain / "config.json", tie_word_embeddings=spec.tied_head)
    ours, theirs = (
        reference.logprobs(m, cases.TINY_PROMPT) for m in (reference.load(plain), tuned)
    )
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_tokens_that_were_added_with_an_adapter_are_kept(tiny_folder, tmp_path):
    base = load_file(tiny_folder / source.WEIGHTS)
    names = "model.embed_tokens.weight", "lm_head.weight"
    longer = {name: np.concatenate([base[name], DOWN]) for name in names}
    folder = write_adapter(tmp_path / "a", LORA | longer, base_model_name_or_path=str(tiny_folder))
    spec, parameters, _ = converted(folder)
    assert spec.vocab_size == 324
    np.testing.assert_array_equal(parameters["head/kernel"].T[320:], DOWN)
