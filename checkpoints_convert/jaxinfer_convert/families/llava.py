"""LLaVA 1.5: a late layer of a CLIP tower, through an MLP, before a Llama."""

import re

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import llama
from jaxinfer_convert.families.base import ACTIVATIONS, Family
from jaxinfer_convert.families.vision import read_text_model, read_tower
from jaxinfer_convert.spec import ModelSpec


def _read_spec(config: Config) -> ModelSpec:
    config = config.with_defaults(projector_hidden_act="gelu", image_token_index=32000)
    config.require("vision_feature_select_strategy", "default")
    settings = config.section("vision_config").with_defaults(
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=12,
        num_attention_heads=12,
        image_size=224,
        patch_size=32,
        hidden_act="quick_gelu",
        layer_norm_eps=1e-5,
    )
    settings.require("model_type", "clip_vision_model")
    token = config.number("image_token_id", config.get("image_token_index"))
    tower = read_tower(settings, int(token))
    last, layers = config.get("vision_feature_layer", -2), tower.num_layers
    if type(last) is not int or not 0 < abs(last) <= layers:
        config.refuse("vision_feature_layer", f"it must name one of the {layers} layers")
    vision = replace(
        tower,
        num_layers=last % (layers + 1),
        class_token=True,
        patch_bias=False,
        first_norm=True,
        projector_activation=config.choice("projector_hidden_act", ACTIVATIONS),
        projector_bias=config.flag("multimodal_projector_bias", True),
    )
    return replace(read_text_model(config), vision=vision)


def _usual_name(name: str) -> str:
    """Each version of transformers nests the three parts in its own way."""
    name = re.sub(r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower.", name)
    name = re.sub(r"^(model\.)?language_model\.(model\.)?(?!lm_head|model\.)", "model.", name)
    return re.sub(r"^model\.(?=multi_modal)|^language_model\.", "", name)


LLAVA = Family(
    ("LlavaForConditionalGeneration",),
    _read_spec,
    llama.MODULES
    | {
        "projector/first": "multi_modal_projector.linear_1",
        "projector/second": "multi_modal_projector.linear_2",
    },
    unused=r".*\.(rotary_emb\.inv_freq|position_ids|post_layernorm\.\w+)",
    usual_name=_usual_name,
    tower="vision_tower",
)
