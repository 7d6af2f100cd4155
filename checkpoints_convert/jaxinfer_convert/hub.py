"""Fetching a model from the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from jaxinfer_convert import source
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.families import find_family


def fetch_config(repo: str, revision: str | None, download_dir: Path | None) -> Path:
    """The folder that holds config.json, which is named after the commit of `revision`.

    Offline, that is the last commit that the hub reported.
    """
    with _explained(repo, revision):
        path = huggingface_hub.hf_hub_download(
            repo, "config.json", revision=revision, cache_dir=download_dir
        )
    folder = Path(path).parent
    find_family(source.read_config(folder))  # refuse before the weights are downloaded
    return folder


def download(repo: str, commit: str, download_dir: Path | None) -> Path:
    def fetch(*patterns: str) -> Path:
        with _explained(repo, commit):
            return Path(
                huggingface_hub.snapshot_download(
                    repo, revision=commit, cache_dir=download_dir, allow_patterns=list(patterns)
                )
            )

    folder = fetch(*source.ASSETS, source.WEIGHTS, source.WEIGHT_INDEX)
    if not (folder / source.WEIGHTS).exists() and (folder / source.WEIGHT_INDEX).exists():
        fetch(*source.shard_names(folder / source.WEIGHT_INDEX))
    return folder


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
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{repo} is no folder, is not cached and could not be downloaded ({reason}). "
            "Check the spelling, the network and HF_TOKEN."
        ) from None
