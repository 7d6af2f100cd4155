"""The settings for serving LoRA adapters beside a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from jaxinfer.errors import StartupError

MAX_SLOTS = 1024
MAX_RANK = 1024


@dataclass(frozen=True)
class LoraConfig:
    slots: int  # adapters on the device at once
    max_rank: int
    max_on_host: int = field(repr=False)  # of the unpinned; no compiled program depends on it

    def __post_init__(self) -> None:
        if self.slots > MAX_SLOTS or self.max_rank > MAX_RANK:
            raise StartupError(
                f"--max-loras is at most {MAX_SLOTS}, and --max-lora-rank at most {MAX_RANK}."
            )


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    path: str
    base_model_name: str | None = None  # vLLM only shows it; here the parent is always the model


def parse_modules(given: Sequence[str]) -> dict[str, str]:
    """Each adapter's path by its name, from vLLM's NAME=PATH or JSON."""
    modules: dict[str, str] = {}
    for text in [given] if isinstance(given, str) else given:
        name, path = _parse_module(str(text).strip())
        if not (name and path):
            raise StartupError(
                f"--lora-modules {text!r:.200} is not understood. "
                'Write NAME=PATH, or {"name": NAME, "path": PATH}.'
            )
        if modules.setdefault(name, path) != path:
            raise StartupError(f"--lora-modules has two adapters named {name!r:.200}. Rename one.")
    return modules


def _parse_module(text: str) -> tuple[str, str]:
    if not text.startswith("{"):
        name, _, path = text.partition("=")
        return name.strip(), path.strip()
    try:
        module = msgspec.json.decode(text, type=_Module)
    except msgspec.MsgspecError:
        return "", ""
    return module.name, module.path
