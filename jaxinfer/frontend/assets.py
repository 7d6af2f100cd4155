"""Opening the tokenizer and the chat template in a folder of Hugging Face files."""

import logging
from pathlib import Path
from typing import Any

from jaxinfer.errors import StartupError
from jaxinfer.frontend.chat.template import BUILT_IN, ChatTemplate
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.frontend.tokenizers.settings import TokenizerSettings
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.files import read_optional_json, read_text

logger = logging.getLogger(__name__)


def load_tokenizer(folder: Path) -> Tokenizer:
    try:
        return _load_tokenizer(folder)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The tokenizer's files in {folder} do not have the layout that transformers writes "
            f"({error!r:.200}). Download them again."
        ) from None


def _load_tokenizer(folder: Path) -> Tokenizer:
    settings = TokenizerSettings.read(folder)
    names = "tokenizer.json", "tokenizer.model", "vocab.json"
    path = next((folder / name for name in names if (folder / name).exists()), folder / names[0])
    if path.suffix == ".json":
        from jaxinfer.frontend.tokenizers.json_tokenizer import JsonTokenizer

        return JsonTokenizer(path, settings)
    from jaxinfer.frontend.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer

    return SentencePieceTokenizer(path, settings)


def load_chat_template(
    folder: Path, override: str | None, tokenizer: Tokenizer, image: str | None = None
) -> ChatTemplate | None:
    """`override` may also be the name of one of the model's own templates."""
    if override is not None:
        named = own_templates(folder, bool(image)) if override.isidentifier() else {}
        return ChatTemplate(named.get(override) or resolve_template(override), tokenizer, image)
    named = own_templates(folder, bool(image))
    tool_use = ChatTemplate(named["tool_use"], tokenizer, image) if "tool_use" in named else None
    if "default" in named:
        return ChatTemplate(named["default"], tokenizer, image, tool_use)
    if named:
        logger.warning("None of the model's chat templates (%s) is the default", ", ".join(named))
    return tool_use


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


def own_templates(folder: Path, is_vision: bool) -> dict[str, str]:
    """By name. As in transformers, chat_template.jinja displaces all those in JSON files."""
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files = {"default": folder / "chat_template.jinja"} | files
    sources = {name: source for name, file in files.items() if (source := read_text(file))}
    for name in files.keys() - sources.keys():
        logger.warning("%s is empty, and is not used", files[name])
    if "default" in files:
        return sources
    # With no default among the files, transformers cannot chat at all. Here the JSON's serves.
    return _templates_in_json(folder, is_vision) | sources


def _templates_in_json(folder: Path, is_vision: bool) -> dict[str, str]:
    names = "tokenizer_config.json", "chat_template.json"
    for name in reversed(names) if is_vision else names:  # the second is the processor's
        found = read_optional_json(folder / name).get("chat_template")
        if isinstance(found, list):
            found = {e.get("name"): e.get("template") for e in found if isinstance(e, dict)}
        listed = found if isinstance(found, dict) else {"default": found}
        named: dict[str, Any] = {str(key): source for key, source in listed.items() if source}
        if not all(isinstance(source, str) for source in named.values()):
            raise CheckpointError(f"{folder / name}: `chat_template` is no text. Mend it.")
        if named:
            return named
    return {}
