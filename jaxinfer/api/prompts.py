"""The forms of a prompt in Python."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NotRequired, TypedDict

from jaxinfer.config.arrays import plain
from jaxinfer.errors import RequestError


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


Prompt = str | Sequence[int] | Mapping[str, Any]  # token ids may also be an array


def as_batch(prompts: Any) -> list[Prompt]:
    """One prompt, or several. An array of two dimensions is a prompt in each row."""
    prompts = plain(prompts)
    if isinstance(prompts, str | Mapping | Number):
        return [prompts]  # type: ignore[list-item]
    batch = list(map(plain, prompts))
    return [batch] if batch and isinstance(batch[0], Number) else batch


def unwrap(prompt: Prompt) -> tuple[str | Sequence[int], str]:
    """The text or the ids, and the cache salt."""
    content: Any = prompt
    salt = None
    if isinstance(prompt, Mapping):
        content, salt = (
            prompt.get("prompt_token_ids", prompt.get("prompt")),
            prompt.get("cache_salt"),
        )
        if content is None or prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            raise RequestError(
                "A prompt dictionary takes `prompt` or `prompt_token_ids`, and `cache_salt`. "
                f"This one has: {', '.join(prompt)}.",
                "prompts",
            )
    content = plain(content)
    if not isinstance(content, Sequence):
        raise RequestError(f"A prompt is a text or token ids, not {content!r:.40}.", "prompts")
    if content and hasattr(content[0], "tolist"):  # as from `list(array)`
        content = list(map(plain, content))
    if content and isinstance(content[0], bool):  # a mask, which Python would take for ids
        raise RequestError("A prompt is a text or token ids, not booleans.", "prompts")
    return content, salt or ""
