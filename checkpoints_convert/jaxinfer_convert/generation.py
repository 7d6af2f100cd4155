"""A model's own generation defaults, under the names that requests use."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxinfer_convert.config import Config
from jaxinfer_convert.files import read_optional_json
from jaxinfer_convert.spec import ModelSpec

logger = logging.getLogger(__name__)

FILE = "generation_config.json"
_FOLLOWED = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "skip_special_tokens": "skip_special_tokens",
}
_BIASES = "suppress_tokens", "bad_words_ids", "sequence_bias"
_LARGEST_BIAS, _MOST_BIASES = 100, 1024  # of a request's logit_bias
# Fields that change transformers' output and that no request has, with the value that is off.
_NOT_FOLLOWED: dict[str, Any] = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "mirostat": 0,  # llama.cpp's
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "penalty_last_n": -1,  # llama.cpp's
    "sequence": "",  # llama.cpp's
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
    "xtc_probability": 0,  # llama.cpp's
} | {name: [] for name in _BIASES}
# Old releases of transformers wrote their own defaults into config.json.
_NOT_THE_MODEL_S = {"do_sample": False, "top_k": 50}


def read_defaults(folder: Path) -> dict[str, Any]:
    """The values are checked at the start, where a flag can set them all aside."""
    return defaults_of(read_fields(folder), folder)


def defaults_of(stated: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """Biases are read only with a `folder`, which has the tokenizer and the EOS ids."""
    fields = {name: value for name, value in stated.items() if value is not None}
    defaults = {ours: fields[theirs] for theirs, ours in _FOLLOWED.items() if theirs in fields}
    for name in ("top_k", "max_tokens", "min_tokens"):
        if isinstance(value := defaults.get(name), float) and value.is_integer():
            defaults[name] = int(value)
    if defaults.get("top_k") in (0, -1):
        del defaults["top_k"]
    if not isinstance(defaults.get("stop", ""), str | list):
        defaults["stop"] = [defaults["stop"]]
    if fields.get("do_sample", True) in (False, "false", "False"):
        defaults["temperature"] = 0.0
    if folder and (bias := _logit_bias(folder, fields)):
        defaults["logit_bias"] = bias
    return defaults


def read_stored_defaults(folder: Path) -> dict[str, Any]:
    """For the manifest, whose JSON cannot keep token ids as keys."""
    return {name: value for name, value in read_defaults(folder).items() if name != "logit_bias"}


def read_eos_ids(folder: Path, vocab_size: int, config: Config | None = None) -> tuple[int, ...]:
    """`config` stands in for the folder's config.json."""
    return tuple(token for token in _declared_eos_ids(folder, config) if 0 <= token < vocab_size)


def stated_eos_ids(config: Config) -> list[int]:
    return _eos_ids(config) or _eos_ids(config.section("text_config"))


def not_followed(fields: Mapping[str, Any], folder: Path) -> list[str]:
    biases = _BIASES if _logit_bias(folder, dict(fields)) is not None else ()
    return [name for name in fields if name not in (*_FOLLOWED, *biases, "do_sample")]


def warn_of_unused(folder: Path, spec: ModelSpec) -> None:
    """These are a model's advice on decoding, so a model that gives it is still served."""
    if beyond := [t for t in _declared_eos_ids(folder) if not 0 <= t < spec.vocab_size]:
        logger.warning("eos_token_id: the model has no token %s, so it ends no reply", beyond)
    fields = read_fields(folder)
    unused = [name for name, off in _NOT_FOLLOWED.items() if fields.get(name, off) != off]
    if _logit_bias(folder, fields) is not None:
        unused = [name for name in unused if name not in _BIASES]
    length = fields.get("max_length")  # 20 is transformers' own default
    if isinstance(length, int) and 20 != length < spec.context and "max_new_tokens" not in fields:
        unused.append("max_length")
    if unused:
        logger.warning(
            "The model's generation config sets %s, which jaxinfer does not follow, so replies "
            "can differ from those of transformers",
            ", ".join(f"{name}={fields[name]!r:.40}" for name in unused),
        )


def read_fields(folder: Path) -> dict[str, Any]:
    """As in transformers, config.json stands in for a missing generation config."""
    if (folder / FILE).exists():
        fields = read_optional_json(folder / FILE)
    else:
        fields = read_optional_json(folder / "config.json")
        fields = {k: v for k, v in fields.items() if (k, v) not in _NOT_THE_MODEL_S.items()}
    return {name: value for name, value in fields.items() if value is not None}


def _logit_bias(folder: Path, fields: dict[str, Any]) -> dict[int, float] | None:
    """None, unless a request's logit_bias can say it all: each entry must be one token."""
    bias: dict[int, float] = {}
    try:
        for (token,), value in fields.get("sequence_bias", ()):
            bias[int(token)] = min(max(float(value), -_LARGEST_BIAS), _LARGEST_BIAS)
        ends = _declared_eos_ids(folder)  # which transformers never takes for a bad word
        banned = [token for (token,) in fields.get("bad_words_ids", ()) if token not in ends]
        for token in (*banned, *fields.get("suppress_tokens", ())):
            bias[int(token)] = -_LARGEST_BIAS
    except (TypeError, ValueError, OverflowError):
        return None
    if not bias:
        return bias
    if not (folder / "tokenizer.json").exists() or any(map(math.isnan, bias.values())):
        return None
    from tokenizers import Tokenizer

    # A request may name only the tokenizer's ids. The others are never sampled anyway.
    text = json.dumps(read_optional_json(folder / "tokenizer.json"))
    size = Tokenizer.from_str(text).get_vocab_size()
    bias = {token: value for token, value in bias.items() if 0 <= token < size}
    return bias if len(bias) <= _MOST_BIASES else None


def _declared_eos_ids(folder: Path, config: Config | None = None) -> list[int]:
    """Every id in either config: chat models often list their end of turn in only one."""
    generation, model = (
        Config(read_optional_json(folder / name), folder / name) for name in (FILE, "config.json")
    )
    model = config or model
    ids = _eos_ids(generation) + _eos_ids(model) or _eos_ids(model.section("text_config"))
    return list(dict.fromkeys(ids))


def _eos_ids(config: Config) -> list[int]:
    declared = config.get("eos_token_id", [])
    ids = declared if isinstance(declared, list) else [declared]
    if not all(type(token) is int for token in ids):
        config.refuse("eos_token_id", "it must be a token id or a list of them")
    return ids
