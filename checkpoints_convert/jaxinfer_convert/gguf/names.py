"""Which files of a folder or a repository make one model, from their names alone."""

import logging
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from jaxinfer_convert.errors import CheckpointError

logger = logging.getLogger(__name__)

MAX_SHARDS = 1024
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_QUANT = re.compile(
    r"(^|[-._])(ud-)?([it]?q\d(_[0-9a-z]{1,3})*|b?fp?(16|32)|mxfp4(_moe)?|int[48])(?=$|[-._])"
)
# Published beside a model: an importance matrix, and a multi-token prediction head.
_OTHER_PART = re.compile(r"(.*[-._])?imatrix|mtp-.*")


class Files(NamedTuple):
    shards: tuple[Path, ...]
    projector: Path | None = None

    @property
    def all(self) -> tuple[Path, ...]:
        return *self.shards, *filter(None, [self.projector])


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith(".")


def stem(name: str) -> str:
    """Without the folder, the shard's number and the suffix."""
    name = PurePosixPath(name).name
    return match[1] if (match := _SHARD.fullmatch(name)) else re.sub(r"(?i)\.gguf$", "", name)


def shards_of(name: str) -> list[str]:
    """All of a split file, given any shard."""
    if not (match := _SHARD.fullmatch(name)):
        return [name]
    start, number, count, suffix = match.groups()
    if not 0 < int(number) <= int(count) <= MAX_SHARDS:
        raise CheckpointError(
            f"{name} is not named as one of 1 to {MAX_SHARDS} shards. Give it its published name."
        )
    return [f"{start}-{index:05}-of-{count}{suffix}" for index in range(1, int(count) + 1)]


def models_among(names: Collection[str]) -> list[str]:
    """The first shard of each, whether or not it is there."""
    own = (name for name in names if is_gguf(name) and not _is_projector(name))
    firsts = {_SHARD.sub(r"\1-00001-of-\3\4", name) for name in own}
    return sorted(name for name in firsts if not _OTHER_PART.fullmatch(stem(name).lower()))


def with_quant(repo: str, quant: str, names: Collection[str]) -> str:
    """`quant` is a file's path, or the end of its name, or else a part of its name."""
    models, wanted = models_among(names), re.escape(quant.lower())
    if quant in names and is_gguf(quant):
        return quant
    for pattern in (rf"(.*[-._])?{wanted}", rf"(.*[-._])?{wanted}[-.].*"):
        found = [name for name in models if re.fullmatch(pattern, stem(name).lower())]
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(
                f"{repo} has several files for {quant}: {listed(found)}. Name one, "
                f"as in {repo}:{found[0]}."
            )
    if not models:
        raise CheckpointError(f"{repo} has no GGUF files. Leave out `:{quant}`.")
    raise CheckpointError(f"{repo} has no GGUF file for {quant}. Choose from {listed(models)}.")


def projector_for(model: str, names: Collection[str], is_repository: bool = False) -> str | None:
    """One that is named after the model, or else one that can belong to no other.

    Sizes cannot tell: LLaVA's projector fits every Llama of its width.
    """
    projectors = [name for name in names if is_gguf(name) and _is_projector(name)]
    own = [name for name in projectors if _title(name) == _title(model)]
    if not own and is_repository:
        own = projectors
    elif not own and {_title(name) for name in models_among(names)} <= {_title(model)}:
        own = [name for name in projectors if _title(name) in _title(model)]
    if len({_title(name) for name in own}) == 1:
        return min(own, key=lambda name: (not re.search(r"(?<!b)fp?16", name.lower()), name))
    if projectors:
        logger.warning(
            "No projector is used, since the names do not tell whether %s belongs to %s. "
            "If one does, put it beside the model as mmproj-%s.gguf",
            listed(projectors),
            model,
            stem(model),
        )
    return None


def listed(names: list[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _is_projector(name: str) -> bool:
    return "mmproj" in stem(name).lower()


def _title(name: str) -> str:
    """What a model's quantizations and its projector have in common."""
    return re.sub(r"mmproj|model|[-._]", "", _QUANT.sub("", stem(name).lower()))
