"""From the name that a user gives to the Hugging Face files that it means."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxinfer_convert import adapter, cache, source
from jaxinfer_convert.config import Config
from jaxinfer_convert.errors import CheckpointError, WriteError
from jaxinfer_convert.families import find_family
from jaxinfer_convert.gguf.finding import GgufSource, find_gguf
from jaxinfer_convert.overrides import NO_OVERRIDES, Overrides
from jaxinfer_convert.overrides.editing import edited

logger = logging.getLogger(__name__)


class _Folder:
    def __init__(self, path: Path, root: Path) -> None:
        self.name, self.path, self._root = path.resolve().name, path, root

    def key(self) -> str:
        return cache.folder_key(self.path, self._root)

    def fetch_assets(self) -> None:
        pass

    def fetch_weights(self) -> None:
        pass

    def remember(self) -> None:
        pass


class _Snapshot:
    """One commit of a hub model. The hub's cache may hold only some of its files."""

    def __init__(self, repo: str, revision: str | None, download_dir: Path | None) -> None:
        from jaxinfer_convert import hub  # slow to import, and local models do without it

        self._hub, self._download_dir = hub, download_dir
        self._last_use = cache.LastUse(cache.root_for(download_dir), repo, revision)
        self.name, self.path = repo, hub.fetch_config(repo, revision, download_dir)
        self._has_all_assets = self._last_use.had_all_assets(self.key()) and source.has_tokenizer(
            self.path
        )

    def key(self) -> str:
        return self.path.name

    @cached_property
    def _is_online(self) -> bool:
        return self._hub.is_reachable(self.name, self.key())

    def fetch_assets(self) -> None:
        if not self._has_all_assets and self._is_online:
            self._hub.download_assets(self.name, self.key(), self._download_dir)
            self._has_all_assets = True

    def fetch_weights(self) -> None:
        self._hub.download(self.name, self.key(), self._download_dir)

    def remember(self) -> None:
        self._last_use.write(self.key(), self._has_all_assets)
        usual = "generation_config.json", "tokenizer_config.json"
        absent = [name for name in usual if not (self.path / name).exists()]
        if absent and not self._has_all_assets:
            logger.warning(
                "The hub is out of reach, and its cache has no %s for %s. The EOS ids, sampling "
                "defaults or chat template may be missing until it is converted online",
                " or ".join(absent),
                self.name,
            )


@dataclass(frozen=True)
class Model:
    """A folder or a hub model, and the base that it names if it holds only an adapter."""

    own: _Folder | _Snapshot
    base: _Folder | _Snapshot | None

    @property
    def folders(self) -> source.Folders:
        has_adapter = source.has_adapter(self.own.path)
        return source.Folders((self.base or self.own).path, self.own.path if has_adapter else None)

    def key(self) -> str:
        """It changes whenever the weights do."""
        if not self.base:
            return self.own.key()
        return hashlib.sha256(f"{self.own.key()} {self.base.key()}".encode()).hexdigest()

    @property
    def name(self) -> str:
        return self.own.name

    def assets(self) -> dict[Path, Path]:
        return self.folders.assets()

    def config(self) -> Config:
        return source.read_config(self.folders.weights)

    def has_tokenizer(self) -> bool:
        return self.folders.has_tokenizer()

    @contextmanager
    def fetched(self) -> Iterator[source.Folders]:
        """With the weights."""
        for part in filter(None, (self.own, self.base)):
            part.fetch_weights()
        yield self.folders

    def remember(self) -> None:
        """Call this once it has been converted, so that it can be found again offline."""
        for part in filter(None, (self.own, self.base)):
            part.remember()


def find_model(
    name: str, revision: str | None, download_dir: Path | None, overrides: Overrides = NO_OVERRIDES
) -> Model | GgufSource:
    """Every file but the weights is at hand afterwards."""
    if gguf := find_gguf(name, revision, download_dir, overrides.tokenizer):
        return gguf
    own = _with_assets(name, revision, download_dir, overrides)
    if not source.has_adapter(own.path):
        return Model(own, None)
    adapter.read_config(own.path)
    own.fetch_weights()  # only they show whether the base is among them
    if (own.path / "config.json").exists() and source.find_weights(own.path):
        return Model(own, None)
    base_name, base_revision = _named_base(own.path)
    try:
        base = _with_assets(base_name, base_revision, download_dir, overrides)
        if source.has_adapter(base.path):
            raise CheckpointError("It has an adapter of its own, which must be merged first.")
    except WriteError:
        raise
    except CheckpointError as error:
        raise CheckpointError(
            f"{name} holds only an adapter, and its base {base_name} cannot be used. {error} "
            f"Or mend `base_model_name_or_path` in {source.ADAPTER_CONFIG}."
        ) from None
    return Model(own, base)


def find_adapter(name: str, download_dir: Path | None) -> Path:
    """The folder of an adapter, which is downloaded if `name` is a hub id. Its base is not."""
    if (path := Path(name).expanduser()).exists():
        return path
    from jaxinfer_convert import hub

    return hub.download_adapter(name, download_dir)


def find_tokenizer(name: str, revision: str | None, download_dir: Path | None) -> Path:
    """The folder of --tokenizer, which is downloaded if `name` is a hub id."""
    if (folder := Path(name).expanduser()).exists():
        if revision is not None:
            raise CheckpointError(
                f"--tokenizer-revision is for hub ids, and {name} is local. Leave it out."
            )
        if not source.has_tokenizer(folder):  # a converted checkpoint keeps it here
            folder /= "assets"
    else:
        from jaxinfer_convert import hub

        try:
            folder = hub.download_tokenizer(name, revision, download_dir)
        except CheckpointError as error:
            reason = str(error).replace("--revision", "--tokenizer-revision")
            raise CheckpointError(f"--tokenizer {reason}") from None
    if not source.has_tokenizer(folder):
        raise CheckpointError(
            f"--tokenizer {name} holds no tokenizer. Give a folder or a hub id that has "
            "tokenizer.json or tokenizer.model."
        )
    return folder


def find_config(
    name: str, revision: str | None, download_dir: Path | None, overrides: Overrides
) -> Path:
    """The folder with the model's config.json. Nothing else is downloaded."""
    folder = _find(name, revision, download_dir, overrides).path
    if (folder / "config.json").exists():
        return folder
    return _find(*_named_base(folder), download_dir, overrides).path


def commit_for_offline_use(
    name: str, revision: str | None, download_dir: Path | None
) -> str | None:
    """The last that was converted for a hub id, if the hub is out of reach."""
    commit = cache.LastUse(cache.root_for(download_dir), name, revision).commit
    if not commit or Path(name).expanduser().exists():
        return None
    from jaxinfer_convert import hub

    repo = name.partition(":")[0]
    return None if commit == revision or hub.is_reachable(repo, commit) else commit


def refuse_revision(name: str, revision: str | None) -> None:
    if revision is not None:
        raise CheckpointError(f"--revision is for hub ids, and {name} is a folder. Leave it out.")


def _with_assets(
    name: str, revision: str | None, download_dir: Path | None, overrides: Overrides
) -> _Folder | _Snapshot:
    found = _find(name, revision, download_dir, overrides)
    found.fetch_assets()
    return found


def _find(
    name: str, revision: str | None, download_dir: Path | None, overrides: Overrides
) -> _Folder | _Snapshot:
    path = Path(name).expanduser()
    found: _Folder | _Snapshot
    if path.is_dir():
        refuse_revision(name, revision)
        found = _Folder(path, cache.root_for(download_dir))
    elif path.exists():
        raise CheckpointError(
            f"{name} is a file. Give the folder that holds config.json and the safetensors."
        )
    else:
        found = _Snapshot(name, revision, download_dir)
    if (found.path / "config.json").exists() or not source.has_adapter(found.path):
        # Refuse before the weights are downloaded.
        find_family(edited(source.read_config(found.path), overrides.config))
    return found


def _named_base(folder: Path) -> tuple[str, str | None]:
    config = adapter.read_config(folder)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (name and isinstance(name, str)):
        config.refuse(
            "base_model_name_or_path", "name the base model there, or copy its files beside it"
        )
    is_folder = Path(name).expanduser().is_dir()
    return name, None if is_folder or not revision else str(revision)
