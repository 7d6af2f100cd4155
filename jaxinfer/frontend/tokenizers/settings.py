"""What the files beside a vocabulary say about its tokens, read as transformers reads them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinfer_convert.files import read_optional_json

Token = dict[str, Any]  # `content`, and any of the flags of a `tokenizers.AddedToken`

# In the order in which transformers gives ids to those that the vocabulary lacks.
_STANDARD_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_END = "<|endoftext|>"
_GPT2_TOKENS = {"bos_token": _END, "eos_token": _END, "unk_token": _END}
_CLASS_TOKENS = {
    "CodeGenTokenizer": _GPT2_TOKENS,
    "GemmaTokenizer": {
        f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")
    },
    "GPT2Tokenizer": _GPT2_TOKENS,
    "GPTNeoXTokenizer": _GPT2_TOKENS | {"pad_token": "<|padding|>"},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
}
GENERIC_CLASS = "TokenizersBackend"  # takes tokenizer.json as it is
# By model type: the class where the files name none.
_USUAL_CLASS = {
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    "bert": "BertTokenizer",
    "gpt2": "GPT2Tokenizer",
    "mpt": "GPTNeoXTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
# By model type: the class that transformers takes, whichever the files name.
_FORCED_CLASS = {
    **dict.fromkeys(
        ("internlm2", "llava", "ministral", "mistral", "mixtral", "phi3"), GENERIC_CLASS
    ),
    "qwen2": "Qwen2Tokenizer",
}


@dataclass(frozen=True)
class TokenizerSettings:
    config: dict[str, Any]  # tokenizer_config.json
    class_name: str  # of transformers' tokenizer, which has defaults and rules of its own
    added: dict[int, Token]  # by id
    named: dict[str, Token]  # bos_token, eos_token and so on
    extra: list[Token]  # the special tokens that have no name
    defaults: dict[str, str]  # the class's named tokens, where the files say nothing

    @classmethod
    def read(cls, folder: Path) -> "TokenizerSettings":
        declared = config = read_optional_json(folder / "tokenizer_config.json")
        extra = _listed(config, "extra_special_tokens") or _listed(
            config, "additional_special_tokens"
        )
        if "added_tokens_decoder" in config:
            added = {int(i): token for i, token in (config["added_tokens_decoder"] or {}).items()}
        else:  # the older layout, in which the map file has priority
            mapped = read_optional_json(folder / "special_tokens_map.json")
            declared = config | mapped
            extra += _listed(mapped, "extra_special_tokens")
            extra += _listed(mapped, "additional_special_tokens")
            special = {token["content"] for token in (*_named(declared).values(), *extra)}
            added = {
                int(index): {"content": content, "special": content in special}
                for content, index in read_optional_json(folder / "added_tokens.json").items()
            }
        name = _class_name(config, read_optional_json(folder / "config.json"))
        defaults = {k: v for k, v in _CLASS_TOKENS.get(name, {}).items() if k not in declared}
        return cls(config, name, dict(sorted(added.items())), _named(declared), extra, defaults)

    @property
    def special(self) -> list[Token]:
        return [*self.named.values(), *self.extra]

    @property
    def named_tokens(self) -> dict[str, str]:
        return {name: token["content"] for name, token in self.named.items()}


def _class_name(config: dict[str, Any], model: dict[str, Any]) -> str:
    model_type = model.get("model_type", "")
    declared = config.get("tokenizer_class") or model.get("tokenizer_class") or ""
    name = _FORCED_CLASS.get(model_type) or declared or _USUAL_CLASS.get(model_type, GENERIC_CLASS)
    return GENERIC_CLASS if name.startswith("PreTrained") else name.removesuffix("Fast")


def _named(declared: dict[str, Any]) -> dict[str, Token]:
    values = dict.fromkeys(_STANDARD_NAMES) | {
        name: value for name, value in declared.items() if name.endswith("_token")
    }
    if isinstance(own := declared.get("extra_special_tokens"), dict):
        values |= own
    return {name: token for name, value in values.items() if (token := _special_token(value))}


def _listed(declared: dict[str, Any], key: str) -> list[Token]:
    values = declared.get(key)
    return list(filter(None, map(_special_token, values))) if isinstance(values, list) else []


def _special_token(value: Any) -> Token | None:
    token = value if isinstance(value, dict) else {"content": value}
    has_text = isinstance(token.get("content"), str) and token["content"]
    return token | {"special": True} if has_text else None
