"""Idefics3 and SmolVLM: a SigLIP tower whose patches are merged in squares, before a Llama."""

from msgspec.structs import replace

from jaxinfer_convert.config import Config
from jaxinfer_convert.families import llama
from jaxinfer_convert.families.base import Family
from jaxinfer_convert.families.vision import read_text_model, read_tower
from jaxinfer_convert.spec import ModelSpec


def _read_spec(config: Config) -> ModelSpec:
    settings = config.section("vision_config").with_defaults(
        hidden_size=1152,
        intermediate_size=3072,
        num_hidden_layers=12,
        num_attention_heads=16,
        image_size=224,
        patch_size=32,
        hidden_act="gelu_pytorch_tanh",
        layer_norm_eps=1e-6,
    )
    tower = read_tower(settings, int(config.number("image_token_id", 128257)))
    merge = config.count("scale_factor", 2)
    if tower.side % merge:
        config.refuse("scale_factor", f"it must divide the {tower.side} patches of a tile's side")
    return replace(read_text_model(config), vision=replace(tower, final_norm=True, merge=merge))


IDEFICS3 = Family(
    ("Idefics3ForConditionalGeneration",),
    _read_spec,
    llama.MODULES | {"projector/first": "model.connector.modality_projection.proj"},
    usual_name=lambda name: name.replace("model.text_model.", "model."),
    tower="model.vision_model",
)
