"""BERT, RoBERTa and XLM-RoBERTa, as embedding models and as cross-encoders."""

import re
from functools import partial

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import ACTIVATIONS, Family, even_head_dim
from jaxinfer_convert.spec import (
    AttentionSpec,
    EncoderSpec,
    LayerNorms,
    LayerSpec,
    MLPSpec,
    ModelSpec,
    NormSpec,
)

_LAYER = "encoder.layer.{layer}"
MODULES = {
    "embed": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "embed_norm": "embeddings.LayerNorm",
    "layers/{layer}/attention/query": f"{_LAYER}.attention.self.query",
    "layers/{layer}/attention/key": f"{_LAYER}.attention.self.key",
    "layers/{layer}/attention/value": f"{_LAYER}.attention.self.value",
    "layers/{layer}/attention/out": f"{_LAYER}.attention.output.dense",
    "layers/{layer}/attention_output_norm": f"{_LAYER}.attention.output.LayerNorm",
    "layers/{layer}/mlp/up": f"{_LAYER}.intermediate.dense",
    "layers/{layer}/mlp/down": f"{_LAYER}.output.dense",
    "layers/{layer}/mlp_output_norm": f"{_LAYER}.output.LayerNorm",
}
_CLASSIFIER = "ForSequenceClassification"
# Two buffers, and the heads of pretraining.
_UNUSED = r"embeddings\.(position|token_type)_ids|(cls|lm_head|pooler)\..*"


def _read_spec(config: Config, skips_padding: bool) -> ModelSpec:
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("add_cross_attention", False)
    config = config.with_defaults(hidden_act="gelu")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    size = even_head_dim(config, hidden, "num_attention_heads")
    attention = AttentionSpec(
        heads, heads, size, size**-0.5, qkv_bias=True, out_bias=True, is_causal=False
    )
    activation = config.choice("hidden_act", ACTIVATIONS)
    mlp = MLPSpec(config.count("intermediate_size"), activation, gated=False, bias=True)
    norm = NormSpec("layer", config.number("layer_norm_eps", 1e-12), bias=True)
    layer = LayerSpec(attention, mlp, LayerNorms(None, norm, after_sum=True))
    encoder = EncoderSpec(
        norm,
        token_types=config.count("type_vocab_size", 2),
        padding_id=int(config.number("pad_token_id", 1)) if skips_padding else None,
        scores=_is_cross_encoder(config),
    )
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        context=config.count("max_position_embeddings", 512) - encoder.first_position,
        layers=(layer,) * config.count("num_hidden_layers"),
        final_norm=None,
        learned_positions=True,
        has_head=False,
        encoder=encoder,
    )


def _is_cross_encoder(config: Config) -> bool:
    if _CLASSIFIER not in str(config.get("architectures")):
        return False
    if config.count("num_labels", len(config.section("id2label").names()) or 2) != 1:
        config.refuse("id2label", "jaxinfer serves cross-encoders with one label, not classifiers")
    return True


def _usual_name(name: str) -> str:
    """The first checkpoints have TensorFlow's names for a norm's parameters."""
    name = re.sub(r"^(bert|roberta)\.", "", name)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _family(prefix: str, dense: str, out: str, skips_padding: bool) -> Family:
    return Family(
        tuple(prefix + kind for kind in ("Model", "ForMaskedLM", "ForPreTraining", _CLASSIFIER)),
        partial(_read_spec, skips_padding=skips_padding),
        MODULES | {"classifier/dense": dense, "classifier/out": out},
        unused=_UNUSED,
        usual_name=_usual_name,
    )


BERT = _family("Bert", "pooler.dense", "classifier", skips_padding=False)
ROBERTA = _family("Roberta", "classifier.dense", "classifier.out_proj", skips_padding=True)
XLM_ROBERTA = _family("XLMRoberta", "classifier.dense", "classifier.out_proj", skips_padding=True)
