"""SmolLM3: Llama in which some layers have no rotary positions."""

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families.base import Family, with_layers
from jaxinfer_convert.families.llama import MODULES, read_decoder, read_mlp
from jaxinfer_convert.spec import ModelSpec


def _read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=32768,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    count, period = config.count("num_hidden_layers"), config.count("no_rope_layer_interval", 4)
    # Despite the key's name, a 1 is a layer that rotates.
    rotates = config.per_layer("no_rope_layers", count, (0, 1)) or [
        (index + 1) % period for index in range(count)
    ]
    may_slide = config.flag("use_sliding_window", False)
    spec = read_decoder(config, lambda index: may_slide and not rotates[index])
    layers = (
        layer
        if rotates[index]
        else replace(layer, mixer=replace(spec.attentions[index], rope=None))
        for index, layer in enumerate(spec.layers)
    )
    mlp = replace(read_mlp(config), bias=config.flag("mlp_bias", False))
    return with_layers(replace(spec, layers=tuple(layers)), ffn=mlp)


SMOLLM3 = Family(("SmolLM3ForCausalLM", "SmolLM3Model"), _read_spec, MODULES)
