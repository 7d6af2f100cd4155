"""Records what llama.cpp's converter makes of tiny models, in expected/gguf.tar.xz.

    PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py python tests/support/record_gguf.py

LLAMA_CPP is a checkout. It needs torch and transformers.
The models have only the settings that GGUF can hold.
"""

import copy
import json
import logging
import tarfile
import tempfile
from pathlib import Path

import conversion
import gguf
import transformers
from conversion.base import ModelType, get_model_architecture

import cases
import drawing
import families
import gguf_files
import tiny
from jaxinfer_convert.config import Config
from jaxinfer_convert.families import FAMILIES, find_family

KNOWN = {name: case.config for name, case in families.TINY.items()} | cases.FAMILIES
KNOWN |= {name: tiny.LLAMA | own for name, own in cases.TINY_MODELS.items()} | drawing.CONFIGS
KNOWN["internlm2"] = tiny.LLAMA | {"model_type": "internlm2", "bias": False, "rope_theta": 1e6}
AS_THEY_ARE = (
    "llama tied-with-biases head-dim linear llama3 yarn mixtral qwen3 phi3 mpt glm4_moe minimax_m2 "
    "gemma4_experts granite mistral3 qwen3_vl qwen3_vl_moe qwen3_5_text qwen3_5_moe internlm2 "
    "idefics3"
)
CHANGES = {name: {} for name in AS_THEY_ARE.split()} | {
    "deepseek_v3": {
        "scoring_func": "sigmoid",
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "rope_scaling": KNOWN["deepseek_v3"]["rope_scaling"] | {"mscale": 1.0},
    },
    "gemma2": {"query_pre_attn_scalar": 24},
    "gemma3": {"query_pre_attn_scalar": 24, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    "gemma4_e2b": {
        "hidden_size_per_layer_input": 128,
        "vocab_size_per_layer_input": 320,
        "num_global_key_value_heads": None,
    },
    "glm4_moe_lite": {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0},
    "gpt2": {"n_ctx": 80},
    "gpt_oss": {"swiglu_limit": 7.0},
    "lfm2": {"conv_bias": False},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "llama": {"hidden_size": 256, "intermediate_size": 512},  # for the K types
    "nemotron_h": {"mamba_head_dim": 64, "mamba_num_heads": 2, "use_bias": False},
    "nemotron_h_latent": {"mamba_head_dim": 32, "mlp_bias": False, "use_conv_bias": True},
    "qwen2": {"use_sliding_window": False},
    "qwen3_5": {"linear_value_head_dim": 128},  # so that heads move within super-blocks
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_next": {"mlp_only_layers": []},
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
}
WITH_PROJECTORS = "idefics3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
ALSO_FUSED = "tied-with-biases", "qwen3_5_moe"


def full_config(name):
    """With transformers' defaults, which the converter does not know."""
    config = copy.deepcopy(KNOWN[name])
    config.get("text_config", config).update(CHANGES[name])
    kind = config["model_type"]
    if kind != "internlm2":
        saved = transformers.AutoConfig.for_model(**copy.deepcopy(config)).to_json_string(False)
        config.pop("rope_scaling", None)
        config |= json.loads(saved)
    if kind == "idefics3":
        config["text_config"]["architectures"] = ["LlamaForCausalLM"]
    if kind == "nemotron_h":
        dropped = "layer_types", "layers_block_type", "time_step_limit"
        dropped += ("num_experts_per_tok", "n_routed_experts") * (name == "nemotron_h")
        config = {k: v for k, v in config.items() if k not in dropped} | {"num_hidden_layers": 4}
    return config | {"architectures": [FAMILIES[kind].architectures[kind.endswith("_text")]]}


def shapes_of(name, config):
    if name in ("gpt_oss", "gemma4_experts"):  # whose experts are stacked
        return families.recorded(name)["shapes"]
    family = find_family(Config(config, Path()))
    origins = family.origins(family.read_spec(Config(config, Path())))
    return {name: origin.shape for origin in origins.values() for name in origin.names}


def set_vocab(model):
    """The converter knows real tokenizers only."""
    saved = json.loads((model.dir_model / "tokenizer.json").read_text())
    tokens = [*saved["model"]["vocab"], *(token["content"] for token in saved["added_tokens"])]
    model.gguf_writer.add_tokenizer_model("gpt2")
    model.gguf_writer.add_tokenizer_pre("gpt-2")
    model.gguf_writer.add_token_list(tokens)
    model.gguf_writer.add_token_types([1 if i < tiny.BOS else 3 for i in range(len(tokens))])
    gguf.SpecialVocab(model.dir_model, load_merges=True).add_to_gguf(model.gguf_writer)


def record(name, source, out):
    config = full_config(name)
    recipe = {"config": config, "shapes": shapes_of(name, config)}
    (out / "source.json").write_text(json.dumps(recipe))
    gguf_files.write_source(source, **recipe)
    (source / "tokenizer.model").touch()  # so that Gemma's converter keeps all of the embedding

    def convert(file, kind=ModelType.TEXT, **options):
        architecture = get_model_architecture(config, kind)
        model = conversion.get_model_class(architecture, mmproj=kind == ModelType.MMPROJ)
        for each in (model, getattr(model, "Ministral3Model", model)):
            each.set_vocab, each._create_vocab_sentencepiece = set_vocab, lambda _: ([0] * 320,)
        model.no_mtp = True
        own = {"hparams": copy.deepcopy(config), "model_name": name, "eager": True}
        model(source, gguf.LlamaFileType.ALL_F32, out / file, **own | options).write()

    convert("model-F32.gguf")
    if name in ALSO_FUSED:
        convert("model-F32.fused", fuse_qkv=True, fuse_gate_up_exps="moe" in name)
    if name in WITH_PROJECTORS:
        convert("mmproj-F32.gguf", ModelType.MMPROJ)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with (
        tempfile.TemporaryDirectory() as work,
        tarfile.open(gguf_files.RECORDED, "w:xz") as archive,
    ):
        for name in sorted(CHANGES):
            (out := Path(work, name)).mkdir()
            record(name, Path(work, f"{name}-source"), out)
            for file in sorted(out.iterdir()):
                entry = tarfile.TarInfo(f"{name}/{file.name}")
                entry.size = file.stat().st_size
                with file.open("rb") as stream:
                    archive.addfile(entry, stream)
