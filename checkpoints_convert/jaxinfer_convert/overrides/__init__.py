"""What a user puts in place of a model's own files: values of its config, and a tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Overrides:
    config: Mapping[str, Any] = field(default_factory=dict)  # --hf-overrides
    tokenizer: Path | None = None  # a folder


NO_OVERRIDES = Overrides()
