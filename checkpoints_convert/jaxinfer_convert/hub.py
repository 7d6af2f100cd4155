"""Fetching a model from the Hugging Face Hub."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors, utils

from jaxinfer_convert import source
from jaxinfer_convert.errors import CheckpointError, WriteError
from jaxinfer_convert.progress import phase

logger = logging.getLogger(__name__)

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
    with phase(f"Downloading {repo}", has_bar=False):  # the hub's client draws its own
        _fetch(repo, commit, download_dir, *source.weight_names(folder))
        if (found := source.find_weights(folder)) and found.suffix == ".json":
            _fetch(repo, commit, download_dir, *source.shard_names(found))
        if source.has_adapter(folder):
            _fetch(repo, commit, download_dir, source.ADAPTER_WEIGHTS)
    return folder


def download_tokenizer(repo: str, revision: str | None, download_dir: Path | None) -> Path:
    """Its repository may hold no model."""
    return _fetch(repo, revision or "main", download_dir, *source.ASSETS, *source.BPE_FILES)


def download_adapter(repo: str, download_dir: Path | None) -> Path:
    commit = fetch_config(repo, None, download_dir).name
    return _fetch(
        repo,
        commit,
        download_dir,
        source.ADAPTER_CONFIG,
        source.ADAPTER_WEIGHTS,
        "chat_template.jinja",
    )


def list_files(
    repo: str, revision: str | None, download_dir: Path | None, last_commit: str | None
) -> tuple[str, list[str]]:
    """`revision`'s commit, and the paths of its files.

    Offline, those are the files in the cache, of `last_commit` if there is one.
    """
    with _explained(repo, revision):
        try:
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            info = huggingface_hub.HfApi().model_info(repo, revision=revision, timeout=timeout)
            return str(info.sha), [file.rfilename for file in info.siblings or ()]
        except (
            errors.HFValidationError,
            errors.RepositoryNotFoundError,
            errors.RevisionNotFoundError,
        ):
            raise
        except Exception as error:  # each HTTP client has errors of its own
            unreachable = error
        cache = Path(download_dir or constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
        ref = cache / "refs" / (revision or "main")
        commit = last_commit or (ref.read_text() if ref.is_file() else revision)
        folder = cache / "snapshots" / str(commit)
        if not (last_commit or folder.is_dir()):
            raise OSError(unreachable)
        logger.warning("The hub is out of reach, so only what is cached of %s is seen", repo)
        files = (file for file in folder.rglob("*") if file.is_file())
        return str(commit), [file.relative_to(folder).as_posix() for file in files]


def cached_file(repo: str, commit: str, name: str, download_dir: Path | None) -> Path | None:
    path = huggingface_hub.try_to_load_from_cache(repo, name, download_dir, commit)
    return Path(path) if isinstance(path, str) else None


def download_file(repo: str, commit: str, name: str, download_dir: Path | None) -> Path:
    with _explained(repo, commit), phase(f"Downloading {name}", has_bar=False):
        path = huggingface_hub.hf_hub_download(repo, name, revision=commit, cache_dir=download_dir)
        return Path(path).absolute()


def file_size(repo: str, commit: str, name: str) -> int:
    with _explained(repo, commit), _as_os_error():
        url = huggingface_hub.hf_hub_url(repo, name, revision=commit)
        size = huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size
        if size is None:
            raise OSError(f"the hub gives no size for {name}")
        return size


def read_start(repo: str, commit: str, name: str, count: int) -> bytes:
    """A file's first bytes, even from a server that ignores the range."""
    url, data = huggingface_hub.hf_hub_url(repo, name, revision=commit), bytearray()
    headers = utils.build_hf_headers() | {"Range": f"bytes=0-{max(count - 1, 0)}"}
    session, timeout = huggingface_hub.get_session(), constants.HF_HUB_DOWNLOAD_TIMEOUT
    request = session.stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout)
    with _explained(repo, commit), _as_os_error(), request as response:
        utils.hf_raise_for_status(response)
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= count:
                break
    return bytes(data[:count])


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Each HTTP client has errors of its own."""
    try:
        yield
    except errors.HfHubHTTPError:
        raise
    except Exception as error:
        raise OSError(error) from error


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
            f"and name a model in the transformers format. For GGUF, add its quantization, as in "
            f"{repo}:Q4_K_M."
        ) from None
    except (OSError, errors.HfHubHTTPError) as error:
        if error.errno in _CANNOT_WRITE:
            raise WriteError(f"The download of {repo} cannot be written ({error}).") from None
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{repo} is no folder, is not cached and could not be downloaded ({reason}). "
            "Check the spelling, the network and HF_TOKEN."
        ) from None
