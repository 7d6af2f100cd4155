"""What a checkpoint's files say about images. It needs no Pillow."""

from pathlib import Path

from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer_convert.config import Config
from jaxinfer_convert.files import read_optional_json
from jaxinfer_convert.spec import VisionSpec


def processor_config(assets: Path) -> Config:
    nested, own = assets / "processor_config.json", assets / "preprocessor_config.json"
    if (values := read_optional_json(nested)).get("image_processor"):
        return Config(values, nested).section("image_processor")
    return Config(read_optional_json(own), own)


def missing_for_images(assets: Path, spec: VisionSpec, tokenizer: Tokenizer) -> str | None:
    """What the files lack, with the cure."""
    known = spec.image_token < len(tokenizer.token_bytes)
    if not (known and spec.image_token in tokenizer.encode(tokenizer.label(spec.image_token))):
        return (
            f"The tokenizer in {assets} has no image token {spec.image_token}, which "
            "config.json names. Use the tokenizer that belongs to this model."
        )
    if not processor_config(assets).names():
        return (
            "The model has no preprocessor_config.json, which says how images are prepared. "
            "Copy it into the model's folder."
        )
    return None
