"""Opening the tokenizer and the chat template in a folder of Hugging Face files."""

from pathlib import Path
from typing import Any

from jaxinfer.errors import StartupError
from jaxinfer.frontend.chat.template import BUILT_IN, ChatTemplate
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_optional_json, read_text


def load_tokenizer(folder: Path) -> Tokenizer:
    try:
        return _load_tokenizer(folder)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The tokenizer's files in {folder} do not have the layout that transformers writes "
            f"({error!r:.200}). Download them again."
        ) from None


def _load_tokenizer(folder: Path) -> Tokenizer:
    config = read_optional_json(folder / "tokenizer_config.json")
    declared = config
    if "added_tokens_decoder" not in config:  # the older layout: the map file has priority
        declared = config | read_optional_json(folder / "special_tokens_map.json")
    named = {
        name: content
        for name, token in declared.items()
        if name.endswith("_token") and (content := _content(token))
    }
    extra = list(named.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        tokens = declared.get(key) or []
        extra += filter(
            None, map(_content, tokens.values() if isinstance(tokens, dict) else tokens)
        )
    if (folder / "tokenizer.json").exists():
        from jaxinfer.frontend.tokenizers.json_tokenizer import JsonTokenizer

        return JsonTokenizer(folder / "tokenizer.json", named, extra)
    from jaxinfer.frontend.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer

    listed = read_optional_json(folder / "added_tokens.json")
    added = {index: {"content": content} for content, index in listed.items()}
    added |= {int(i): token for i, token in (config.get("added_tokens_decoder") or {}).items()}
    return SentencePieceTokenizer(folder / "tokenizer.model", config, named, extra, added)


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def load_chat_template(
    folder: Path, override: str | None, tokenizer: Tokenizer, image: str | None = None
) -> ChatTemplate | None:
    source = _own_template(folder, bool(image)) if override is None else resolve_template(override)
    return None if source is None else ChatTemplate(source, tokenizer, image)


def resolve_template(choice: str) -> str:
    """The text of a template given by name, by path or in full."""
    if choice in BUILT_IN:
        return BUILT_IN[choice]
    if "{{" in choice or "{%" in choice:
        return choice
    if not Path(choice).expanduser().is_file():
        raise StartupError(
            f"--chat-template {choice} is no file. Give a Jinja file, or {' or '.join(BUILT_IN)}."
        )
    source = read_text(Path(choice).expanduser())
    if "{{" not in source and "{%" not in source:
        raise StartupError(f"--chat-template {choice} holds no Jinja. Give a chat template.")
    return source


def _own_template(folder: Path, is_vision: bool) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja") or None
    names = "tokenizer_config.json", "chat_template.json"
    for name in reversed(names) if is_vision else names:  # the second is the processor's
        found = read_optional_json(folder / name).get("chat_template")
        if isinstance(found, list):
            found = {e.get("name"): e.get("template") for e in found if isinstance(e, dict)}
        if isinstance(found, dict):
            found = found.get("default")
        if found and not isinstance(found, str):
            raise CheckpointError(f"{folder / name}: `chat_template` is no text. Mend it.")
        if found:
            return found
    return None
