"""Tiny Hugging Face models in which every weight is random, made without torch."""

import json
import zlib
from unittest import mock

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, TURN = 297, 298, 299
VOCABULARY = 300
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.content == 'refuse' %}{{ raise_exception('No refusals, please') }}{% endif %}"
    "<turn>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 320,  # more rows than the tokenizer has ids
    "hidden_size": 64,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "eos_token_id": EOS,
    "bos_token_id": BOS,
}


def start(folder, every_bucket=False, first_bucket=False, kind=None, **options):
    """With only the largest bucket, there is a third as much to compile."""
    from jaxinfer import LLM
    from jaxinfer.config import resolved

    small = {"num_blocks": 64, "max_num_seqs": 8, "max_num_batched_tokens": 16}

    def few(first, growth, last):
        return (first, last) if first_bucket and first < last else (last,)

    with mock.patch.object(resolved, "_buckets", resolved._buckets if every_bucket else few):
        return (kind or LLM)(folder, **small | {"tensor_parallel_size": 1} | options)


def stats(llm):
    """Once the engine has dealt with everything that it was sent."""
    return llm._client.call(lambda router: router.stats())


def prompt(length, seed=0):
    return np.random.RandomState(seed).randint(0, BOS, length).tolist()


def write_model(folder, edit=None, shapes=None, **settings):
    """A Llama, unless `shapes` lists other tensors. `edit` may change them before saving."""
    folder.mkdir(parents=True, exist_ok=True)
    config = settings if shapes else LLAMA | settings
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        name: _random(name, shape) for name, shape in (shapes or llama_shapes(config)).items()
    }
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    """Byte-level BPE that puts a BOS before a text, under a template that writes one too."""
    merges = [("Ġ", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    merges += [("e", letter) for letter in "abcdefghijklmno"]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _random(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 1:
        return (values * 0.2 + name.endswith("weight")).astype(np.float32)
    return (values * 1.5 / shape[-1] ** 0.5).astype(np.float32)


def llama_shapes(config):
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    query, key = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (vocab, hidden)
    for index in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (query, hidden),
            "self_attn.k_proj": (key, hidden),
            "self_attn.v_proj": (key, hidden),
            "self_attn.o_proj": (hidden, query),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }.items():
            shapes[f"model.layers.{index}.{name}.weight"] = shape
            if len(shape) == 2 and config.get("mlp_bias" if "mlp" in name else "attention_bias"):
                shapes[f"model.layers.{index}.{name}.bias"] = shape[:1]
    return shapes
