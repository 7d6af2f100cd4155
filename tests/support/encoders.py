"""Tiny embedding models and cross-encoders, made without torch."""

import json
import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import tiny

_SIZES = {
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 66,
}
CONFIGS = {
    "bert": _SIZES | {"model_type": "bert", "architectures": ["BertModel"]},
    "xlm-roberta": _SIZES | {"model_type": "xlm-roberta", "architectures": ["XLMRobertaModel"]},
}
TEXTS = ["a b", "", "The quick, brown fox!", "x [PAD] y [SEP] z", "Ünï 漢 " * 5, "z " * 60, "q"]


def write_encoder(folder, kind="bert", scores=False, edit=None, **settings):
    config = CONFIGS[kind] | settings
    linears = {"pooler.dense": (48, 48)} if kind == "bert" else {}
    norms = ["embeddings.LayerNorm"]
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        linears |= {f"{layer}.attention.self.{n}": (48, 48) for n in ("query", "key", "value")}
        linears |= {f"{layer}.attention.output.dense": (48, 48), f"{layer}.output.dense": (48, 90)}
        linears[f"{layer}.intermediate.dense"] = 90, 48
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
    tables = {"word": 320, "position": 66, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, 48) for name, rows in tables.items()}
    shapes |= _with_biases(linears | dict.fromkeys(norms, (48,)))
    if scores:
        shapes = {f"{kind.removeprefix('xlm-')}.{name}": shape for name, shape in shapes.items()}
        head = {"classifier.dense": (48, 48), "classifier.out_proj": (1, 48)}
        shapes |= _with_biases({"classifier": (1, 48)} if kind == "bert" else head)
        name = config["architectures"][0].replace("Model", "ForSequenceClassification")
        config = {"id2label": {"0": "LABEL_0"}} | config | {"architectures": [name]}
    tiny.write_model(folder, edit, shapes, **config)
    _write_word_pieces(folder, has_types=kind == "bert")
    return folder


def write_decoder(folder):
    """As Qwen3-Embedding-8B is saved: its config names a head, and its weights have none."""
    config = tiny.LLAMA | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    config |= {"head_dim": 16, "tie_word_embeddings": False, "max_position_embeddings": 64}
    shapes = tiny.llama_shapes(config)
    del shapes["lm_head.weight"]
    shapes |= {f"model.layers.{i}.self_attn.{n}_norm.weight": (16,) for i in (0, 1) for n in "qk"}
    tiny.write_model(
        folder, None, {k.removeprefix("model."): v for k, v in shapes.items()}, **config
    )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def with_pooling(folder, mode="mean_tokens", more=("Normalize",), **files):
    """sentence-transformers' files, in the layout of its versions before 6."""
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{name}" if i else ""}
        | {"type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(["Transformer", "Pooling", *more])
    ]
    size = json.loads((folder / "config.json").read_text())["hidden_size"]
    pooling = {"word_embedding_dimension": size, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    files |= {"modules": modules, "1_Pooling/config": pooling | {f"pooling_mode_{mode}": True}}
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


def start(folder, **options):
    return tiny.start(folder, **{"max_num_batched_tokens": 80} | options)


def embeddings(llm, texts=TEXTS, **options):
    return [result.outputs.embedding for result in llm.embed(texts, **options)]


def _with_biases(weights):
    biases = {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    return {f"{name}.weight": shape for name, shape in weights.items()} | biases


def _write_word_pieces(folder, has_types):
    special = {"cls": "[CLS]", "pad": "[PAD]", "sep": "[SEP]", "unk": "[UNK]", "mask": "[MASK]"}
    letters = string.ascii_lowercase
    pieces = [*special.values(), *letters, *",!", *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(list(special.values()))
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if has_types else "[CLS] $A [SEP] [SEP] $B [SEP]"
    frame = "[CLS] $A [SEP]", pair, [("[CLS]", 0), ("[SEP]", 2)]
    tokenizer.post_processor = processors.TemplateProcessing(*frame)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {f"{name}_token": token for name, token in special.items()}
    settings["tokenizer_class"] = "BertTokenizer" if has_types else "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": 64}))
