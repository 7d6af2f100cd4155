"""A model that converts only with its overrides. It has a cache entry of its own."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from jaxinfer_convert import cache, source
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.finding import Model
from jaxinfer_convert.gguf.finding import GgufSource
from jaxinfer_convert.overrides import Overrides, effects
from jaxinfer_convert.overrides.editing import edited


@dataclass(frozen=True)
class Variant:
    """As `finding.Model`."""

    model: Model | GgufSource
    needed: Overrides
    root: Path  # of the cache

    @property
    def name(self) -> str:
        return self.model.name

    def key(self) -> str:
        tokenizer = cache.files_key(self._tokenizer_files, self.root)
        parts = json.dumps([self.model.key(), self.needed.config, tokenizer], sort_keys=True)
        return hashlib.sha256(parts.encode()).hexdigest()

    def assets(self) -> dict[Path, Path]:
        return {}

    def remember(self) -> None:
        self.model.remember()

    @contextmanager
    def fetched(self) -> Iterator[source.Folders]:
        """A folder of links to the model's files, but for those that are overridden."""
        with self.model.fetched() as own, tempfile.TemporaryDirectory(prefix="jaxinfer-") as name:
            files = {file.name: file for file in (*own.weights.iterdir(), *self._tokenizer_files)}
            config = edited(source.read_config(own.weights), self.needed.config)
            Path(name, "config.json").write_text(json.dumps(config.values()))
            for file in files.keys() - {"config.json"}:
                Path(name, file).symlink_to(files[file].absolute())
            try:
                yield source.Folders(Path(name), own.adapter)
            except CheckpointError as error:
                reason = str(error).replace(name, str(own.weights))
                if self.needed.config:
                    reason += f" --hf-overrides has changed {', '.join(self.needed.config)} in it."
                raise type(error)(reason) from None

    @property
    def _tokenizer_files(self) -> list[Path]:
        return source.tokenizer_files(self.needed.tokenizer) if self.needed.tokenizer else []


def to_convert(
    model: Model | GgufSource, overrides: Overrides, root: Path
) -> Model | GgufSource | Variant:
    """The model itself wherever that will do, so that overrides seldom cost a second copy."""
    config = {}
    if overrides.config:
        own = model.config()
        if isinstance(model, GgufSource):
            effects.refuse_those_of_the_weights(model.name, own, overrides.config)
        effects.warn_of_idle(own, overrides.config)
        config = dict(effects.of_the_weights(own, overrides.config))
    tokenizer = overrides.tokenizer if overrides.tokenizer and not model.has_tokenizer() else None
    return Variant(model, Overrides(config, tokenizer), root) if config or tokenizer else model
