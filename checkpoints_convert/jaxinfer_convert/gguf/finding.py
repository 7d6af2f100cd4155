"""From the name that a user gives to the GGUF files that it means."""

import hashlib
import logging
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from jaxinfer_convert import cache, source
from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError, WriteError
from jaxinfer_convert.gguf import names
from jaxinfer_convert.gguf.names import Files

if TYPE_CHECKING:
    from jaxinfer_convert.gguf.model import GgufModel

logger = logging.getLogger(__name__)

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+):(.{1,255})")


class GgufSource(ABC):
    """As `finding.Model`. Nothing is parsed until a conversion or a plan needs it."""

    name: str

    @abstractmethod
    def key(self) -> str:
        """It changes whenever the files do."""

    @abstractmethod
    def preview(self) -> "GgufModel":
        """From the headers, with no weights downloaded."""

    @abstractmethod
    def _fetch(self) -> tuple[Files, "GgufModel"]: ...

    def assets(self) -> dict[Path, Path]:
        return {}

    def config(self) -> Config:
        return Config(self.preview().assets["config.json"], self.name)

    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in self.preview().assets

    def remember(self) -> None:  # noqa: B027
        pass

    @contextmanager
    def fetched(self) -> Iterator[source.Folders]:
        files, model = self._fetch()
        if model.left_out:
            logger.warning("Only text is served: %s %s", files.projector, model.left_out)
        with tempfile.TemporaryDirectory(prefix="jaxinfer-") as folder:
            try:
                model.write_folder(Path(folder), files)
            except OSError as error:
                raise WriteError(f"{folder} cannot be written ({error}). Set TMPDIR.") from None
            yield source.Folders(Path(folder))


class _Local(GgufSource):
    def __init__(self, file: Path, root: Path, tokenizer: Path | None) -> None:
        self._tokenizer = tokenizer
        folder, self._root, self.name = file.absolute().parent, root, names.stem(file.name)
        shards = tuple(folder / name for name in names.shards_of(file.name))
        if missing := [shard for shard in shards if not shard.exists()]:
            raise CheckpointError(
                f"{missing[0]} is missing. Download all {len(shards)} shards into one folder."
                if len(shards) > 1
                else f"{file} is missing. Check the path, or download it again."
            )
        projector = names.projector_for(file.name, [each.name for each in folder.iterdir()])
        self._files = Files(shards, folder / projector if projector else None)

    def key(self) -> str:
        if not all(cache.is_hashed(file, self._root) for file in self._files.all):
            self.preview()  # which refuses much sooner than a large file is hashed
        return cache.files_key(self._files.all, self._root)

    def preview(self) -> "GgufModel":
        return self._model

    def _fetch(self) -> tuple[Files, "GgufModel"]:
        return self._files, self._model

    @cached_property
    def _model(self) -> "GgufModel":
        return _checked(self._files, self._tokenizer)


class _OnHub(GgufSource):
    def __init__(
        self, name: str, revision: str | None, download_dir: Path | None, tokenizer: Path | None
    ) -> None:
        from jaxinfer_convert import hub  # slow to import, and local models do without it

        self.name, self._hub, self._download_dir = name, hub, download_dir
        self._tokenizer = tokenizer
        self._repo, _, self._quant = name.partition(":")
        self._last_use = cache.LastUse(cache.root_for(download_dir), name, revision)
        self._commit, self._names = hub.list_files(
            self._repo, revision, download_dir, self._last_use.commit
        )

    def key(self) -> str:
        return hashlib.sha256(f"{self._commit} {self._quant}".encode()).hexdigest()

    def remember(self) -> None:
        self._last_use.write(self._commit, True)

    def preview(self) -> "GgufModel":
        from jaxinfer_convert.gguf.header import joined, read_header, read_remote_header
        from jaxinfer_convert.gguf.model import GgufModel

        headers = []
        for name in map(Path.as_posix, self._chosen.all):
            place = self._repo, self._commit, name
            if file := self._hub.cached_file(*place, self._download_dir):
                headers.append(read_header(file))
            else:
                size, start = self._hub.file_size(*place), partial(self._hub.read_start, *place)
                headers.append(read_remote_header(Path(self._repo, name), size, start))
        count = len(self._chosen.shards)
        projector = joined(headers[count:]) if headers[count:] else None
        model = GgufModel(headers[:count], projector, self._tokenizer)
        _ = model.assets
        return model

    def _fetch(self) -> tuple[Files, "GgufModel"]:
        def download(name: Path) -> Path:
            return self._hub.download_file(
                self._repo, self._commit, name.as_posix(), self._download_dir
            )

        self.preview()  # which refuses before the weights are downloaded
        shards, projector = self._chosen
        files = Files(tuple(map(download, shards)), projector and download(projector))
        return files, _checked(files, self._tokenizer)

    @cached_property
    def _chosen(self) -> Files:
        """As paths in the repository."""
        first = names.with_quant(self._repo, self._quant, self._names)
        shards = names.shards_of(first)
        if missing := [name for name in shards if name not in self._names]:
            raise CheckpointError(
                f"{self._repo} lacks the shard {missing[0]}. Choose another quantization, or "
                "check the network."
            )
        projector = names.projector_for(first, self._names, is_repository=True)
        return Files(tuple(map(Path, shards)), Path(projector) if projector else None)


def find_gguf(
    name: str, revision: str | None, download_dir: Path | None, tokenizer: Path | None = None
) -> GgufSource | None:
    """None if the name is of something else. A folder's safetensors go before its GGUF."""
    path = Path(name).expanduser()
    if path.is_dir():
        models = names.models_among([each.name for each in path.iterdir()])
        if not models or source.has_adapter(path) or source.find_weights(path):
            return None
        if len(models) > 1:
            raise CheckpointError(f"{name} holds {names.listed(models)}. Name one of these files.")
        path /= models[0]
    elif not path.exists() and _ON_THE_HUB.fullmatch(name):
        return _OnHub(name, revision, download_dir, tokenizer)
    elif not (path.is_file() or path.is_symlink() or name.endswith(".gguf")):
        return None
    if revision is not None:
        raise CheckpointError(f"--revision is for hub ids, and {name} is local. Leave it out.")
    return _Local(path, cache.root_for(download_dir), tokenizer)


def _checked(files: Files, tokenizer: Path | None) -> "GgufModel":
    from jaxinfer_convert.gguf.model import GgufModel

    model = GgufModel.read(files, tokenizer)
    _ = model.assets
    return model
