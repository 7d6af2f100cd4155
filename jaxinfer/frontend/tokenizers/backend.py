"""A `tokenizers` pipeline from a folder's files, with the side files' settings applied."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from jaxinfer.frontend.tokenizers.base import SPACE_MARK
from jaxinfer.frontend.tokenizers.settings import GENERIC_CLASS, Token, TokenizerSettings
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_json, read_text

_BYTE_LEVEL_CLASSES = "CodeGenTokenizer", "GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def from_tokenizer_json(path: Path, settings: TokenizerSettings) -> Any:
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        raise CheckpointError(f"{path} cannot be read ({error}). Download it again.") from None
    backend.no_truncation()
    backend.no_padding()
    _set_encoder_rules(backend, settings)
    _set_prefix_space(backend, settings)
    _add_tokens(backend, settings)
    return backend


def from_vocab_and_merges(path: Path, settings: TokenizerSettings) -> Any:
    """vocab.json and merges.txt hold only the BPE. The class says how text is split into words."""
    name, merges = settings.class_name, path.with_name("merges.txt")
    if name not in (*_BYTE_LEVEL_CLASSES, GENERIC_CLASS):
        raise CheckpointError(
            f"{path} is for a {name}, whose rules for splitting text are not known. Add the "
            "tokenizer.json that transformers' save_pretrained writes."
        )
    vocabulary, pairs = read_json(path), _read_merges(merges)
    if odd := [piece for piece, index in vocabulary.items() if not isinstance(index, int)]:
        raise CheckpointError(f"{path}: the id of {odd[0]!r} is no integer. Download it again.")
    if not pairs and any(len(piece) == 2 for piece in vocabulary):
        raise CheckpointError(f"{merges} holds no merges. Download it again.")
    try:
        backend: Any = tokenizers.Tokenizer(models.BPE(vocabulary, pairs))
    except Exception as error:  # the library raises plain Exception
        raise CheckpointError(
            f"{path} and {merges.name} do not fit together ({error}). Download them again."
        ) from None
    if name in ("GPTNeoXTokenizer", "Qwen2Tokenizer"):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if name == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN2_WORDS), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    _set_prefix_space(backend, settings)
    _add_tokens(backend, settings)
    _set_frame(backend, settings)
    return backend


def named_tokens(backend: Any, settings: TokenizerSettings) -> dict[str, str]:
    """A class's default counts only if the vocabulary has it."""
    known = {n: t for n, t in settings.defaults.items() if backend.token_to_id(t) is not None}
    return known | settings.named_tokens


def _read_merges(path: Path) -> list[tuple[str, str]]:
    pairs = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        match line.split():
            case [] | ["#version:", *_]:
                pass
            case [left, right]:
                pairs.append((left, right))
            case _:
                raise CheckpointError(f"{path}, line {number}, is no pair. Download it again.")
    return pairs


def _set_encoder_rules(backend: Any, settings: TokenizerSettings) -> None:
    """transformers builds these steps from the class, whatever tokenizer.json has."""
    config = settings.config
    if settings.class_name == "BertTokenizer" and isinstance(backend.model, models.WordPiece):
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=bool(config.get("tokenize_chinese_chars", True)),
            strip_accents=config.get("strip_accents"),
            lowercase=bool(config.get("do_lower_case", True)),
        )
    elif settings.class_name == "XLMRobertaTokenizer":
        scheme = "always" if config.get("add_prefix_space", True) else "never"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE_MARK, scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)


def _set_prefix_space(backend: Any, settings: TokenizerSettings) -> None:
    """`add_prefix_space` and `legacy` override tokenizer.json, for the classes that have them."""
    prefixed, splitter = settings.config.get("add_prefix_space"), backend.pre_tokenizer
    steps: Any = splitter if isinstance(splitter, pre_tokenizers.Sequence) else [splitter]
    byte_level = next((step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)), None)
    if byte_level:
        if settings.class_name in _BYTE_LEVEL_CLASSES and prefixed is not None:
            byte_level.add_prefix_space = bool(prefixed)
    elif re.fullmatch("(Code)?LlamaTokenizer", settings.class_name):
        # A legacy tokenizer puts a space after each special token too.
        scheme = "always" if settings.config.get("legacy") else "first"
        pieces = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        if prefixed is False:
            scheme = "never"
        else:
            pieces.append(decoders.Strip(" ", left=1))
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, scheme, split=False)
        backend.decoder = decoders.Sequence(pieces)


def _add_tokens(backend: Any, settings: TokenizerSettings) -> None:
    """A token that the vocabulary lacks gets the next free id."""
    own = {token.content for token in backend.get_added_tokens_decoder().values()}
    named = named_tokens(backend, settings).values()
    overrides = "added_tokens_decoder" in settings.config  # added_tokens.json does not
    tokens = {
        token["content"]: token | {"special": True} if token["content"] in named else token
        for token in settings.added.values()
        if overrides or token["content"] not in own
    }
    for token in (*settings.special, *({"content": text, "special": True} for text in named)):
        if token["content"] not in own:
            tokens.setdefault(token["content"], token)
    backend.add_tokens(list(map(_added_token, tokens.values())))


def _added_token(token: Token) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(token["content"], **{f: token[f] for f in _FLAGS if f in token})


def _set_frame(backend: Any, settings: TokenizerSettings) -> None:
    named = named_tokens(backend, settings)
    framing = {
        name: backend.token_to_id(named[name])
        for name in ("bos_token", "eos_token")
        if name in named and settings.config.get(f"add_{name}")
    }
    single = [name for name in ("bos_token", "$A", "eos_token") if name in (*framing, "$A")]
    backend.post_processor = processors.TemplateProcessing(single, None, list(framing.items()))
