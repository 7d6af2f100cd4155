"""Fetching a model from the Hugging Face Hub."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from jaxinfer_convert import source
from jaxinfer_convert.errors import CheckpointError, WriteError

_CANNOT_WRITE = errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def fetch_config(repo: str, revision: str | None, download_dir: Path | None) -> Path:
    """The folder that holds config.json or adapter_config.json, named after `revision`'s commit.

    Offline, that is the last commit that the hub reported.
    """

    def fetch(name: str) -> Path:
        path = huggingface_hub.hf_hub_download(
            repo, name, revision=revision, cache_dir=download_dir
        )
        return Path(path).parent

    with _explained(repo, revision):
        try:
            return fetch("config.json")
        except errors.EntryNotFoundError:
            with suppress(errors.EntryNotFoundError):
                return fetch(source.ADAPTER_CONFIG)
            raise


def is_reachable(repo: str, commit: str) -> bool:
    """A download cannot tell: offline, it gives whichever files are cached."""
    try:
        url = huggingface_hub.hf_hub_url(repo, "config.json", revision=commit)
        huggingface_hub.get_hf_file_metadata(url)
    except Exception as error:  # each HTTP client has errors of its own
        return isinstance(error, errors.RemoteEntryNotFoundError)
    return True


def download_assets(repo: str, commit: str, download_dir: Path | None) -> Path:
    folder = _fetch(repo, commit, download_dir, *source.ASSETS)
    if not (folder / "tokenizer.json").exists():
        _fetch(repo, commit, download_dir, *source.BPE_FILES)
    return folder


def download(repo: str, commit: str, download_dir: Path | None) -> Path:
    folder = download_assets(repo, commit, download_dir)
    _fetch(repo, commit, download_dir, *source.weight_names(folder))
    if (found := source.find_weights(folder)) and found.suffix == ".json":
        _fetch(repo, commit, download_dir, *source.shard_names(found))
    if source.has_adapter(folder):
        _fetch(repo, commit, download_dir, source.ADAPTER_WEIGHTS)
    return folder


def _fetch(repo: str, commit: str, download_dir: Path | None, *patterns: str) -> Path:
    with _explained(repo, commit):
        return Path(
            huggingface_hub.snapshot_download(
                repo, revision=commit, cache_dir=download_dir, allow_patterns=list(patterns)
            )
        )


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise CheckpointError(
            f"{repo} is neither a folder nor a hub id of the form owner/name. Check the path."
        ) from None
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{repo} is gated. Ask for access on its hub page, then set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{repo} has no revision {revision}. Check --revision.") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(
            f"{repo} is neither a folder nor a model on the hub. Check the spelling; "
            "if the model is private, set HF_TOKEN."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise CheckpointError(
            f"{repo} is no folder, and the hub has no config.json for it. Check the spelling, "
            "and name a model in the transformers format."
        ) from None
    except (OSError, errors.HfHubHTTPError) as error:
        if error.errno in _CANNOT_WRITE:
            raise WriteError(f"The download of {repo} cannot be written ({error}).") from None
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{repo} is no folder, is not cached and could not be downloaded ({reason}). "
            "Check the spelling, the network and HF_TOKEN."
        ) from None
