"""How a model's sentence-transformers files say that it embeds or scores a text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from jaxinfer_convert import source
from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_json, read_optional_json, read_text

PoolingType = Literal["cls", "last", "mean", "max"]
_MODES: dict[str, PoolingType] = {"cls": "cls", "lasttoken": "last", "mean": "mean", "max": "max"}
_IS_SIGMOID = {"Sigmoid": True, "Identity": False}


@dataclass(frozen=True)
class StatedPooling:
    """None is where the files say nothing."""

    pooling_type: PoolingType | None = None
    use_activation: bool | None = None  # an embedding's normalization, or a score's sigmoid
    max_length: int | None = None
    dimensions: int | None = None
    prefix: str = ""  # the default prompt
    lowercases: bool = False


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def read_pooling(assets: Path, is_cross_encoder: bool) -> StatedPooling:
    general, transformer, tokenizer = (
        Config(read_optional_json(path), path)
        for path in (
            assets / "config_sentence_transformers.json",
            assets / "sentence_bert_config.json",
            assets / "tokenizer_config.json",
        )
    )
    modules = _modules(assets)
    pooling = None if is_cross_encoder else _pooling_config(assets, modules)
    prefix = general.section("prompts").get(str(general.get("default_prompt_name")), "")
    if prefix and pooling:
        pooling.require("include_prompt", True)
    use_activation = ("Normalize" in modules) if pooling else None
    # A tokenizer with no limit states a huge one.
    limits = (transformer, "max_seq_length"), (tokenizer, "model_max_length")
    return StatedPooling(
        pooling_type=_pooling_type(pooling) if pooling else None,
        use_activation=_has_sigmoid(assets, general) if is_cross_encoder else use_activation,
        max_length=next((place.count(key) for place, key in limits if place.get(key)), None),
        dimensions=general.count("truncate_dim") if general.get("truncate_dim") else None,
        prefix=str(prefix),
        lowercases=transformer.flag("do_lower_case", False),
    )


def is_embedding_model(assets: Path) -> bool:
    return "Pooling" in _modules(assets)


def _modules(assets: Path) -> dict[str, str]:
    """Each one's folder, by its class."""
    if not (path := assets / source.MODULES).exists():
        return {}
    try:
        modules = msgspec.json.decode(read_text(path), type=list[_Module])
    except msgspec.MsgspecError as error:
        raise CheckpointError(f"{path} lists no modules ({error}). Download it again.") from None
    return {module.type.rpartition(".")[2]: module.path for module in modules}


def _pooling_config(assets: Path, modules: dict[str, str]) -> Config | None:
    if unknown := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise CheckpointError(
            f"{assets / source.MODULES} has the module {min(unknown)}. jaxinfer follows only "
            "Transformer, Pooling and Normalize, so use a model without it."
        )
    if "Pooling" not in modules:
        return None
    if not (path := assets / Path(modules["Pooling"]).name / "config.json").exists():
        raise CheckpointError(
            f"The model's {source.MODULES} needs {modules['Pooling']}/config.json, which it lacks. "
            "Download it again, with its folders."
        )
    return Config(read_json(path), path)


def _pooling_type(config: Config) -> PoolingType:
    """Before version 6, each mode had a key of its own, such as pooling_mode_cls_token."""
    older = [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key in config.names()
        if key.startswith("pooling_mode_") and config.get(key)
    ]
    modes = config.get("pooling_mode", older or "mean")
    mode = modes[0] if isinstance(modes, list) and len(modes) == 1 else modes
    return config.with_values(pooling_mode=mode).choice("pooling_mode", _MODES)


def _has_sigmoid(assets: Path, general: Config) -> bool:
    config = source.read_config(assets)
    for place, key in [
        (general, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]:
        if name := place.get(key):
            return place.with_values(**{key: str(name).rpartition(".")[2]}).choice(key, _IS_SIGMOID)
    return True
