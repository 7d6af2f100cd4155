"""The size limit, which holds for JAXINFER_CACHE and for each --download-dir."""

import logging
import os
import shutil
import time
from functools import partial
from pathlib import Path

from jaxinfer_convert import source
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.upkeep.entries import Entry, Kind, scan
from jaxinfer_convert.upkeep.pruning import Pruned, prune
from jaxinfer_convert.upkeep.units import counted, format_age, format_size, parse_size

logger = logging.getLogger(__name__)

VARIABLE = "JAXINFER_CACHE_MAX_SIZE"
DEFAULT_SHARE = 0.25  # of the disk
SMALLEST_DEFAULT = 20 * 10**9
_OFF = "off", "none", "unlimited", "-1"


def chosen() -> int | None:
    """The variable's bytes: 0 for no limit, and None if it is not set."""
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return None
    try:
        return 0 if text.lower() in _OFF else parse_size(text)
    except ValueError as error:
        raise CheckpointError(f"{VARIABLE}: {error} For no limit, set it to off.") from None


def max_size(root: Path) -> int | None:
    if (size := chosen()) is not None:
        return size or None
    return max(int(DEFAULT_SHARE * shutil.disk_usage(root).total), SMALLEST_DEFAULT)


def may_evict(root: Path, entry: Entry) -> bool:
    """Only what can be made again. A kernel library is small, and there may be no compiler."""
    if entry.kind == Kind.CHECKPOINT:
        return not _is_only_copy(root, entry)
    return entry.kind == Kind.PROGRAM


def enforce(root: Path) -> None:
    """Once a start holds all that it uses. A cache that cannot be changed still serves."""
    try:
        most, entries = max_size(root), scan(root)
    except OSError:
        return
    has_leftovers = any(entry.kind == Kind.UNFINISHED for entry in entries)
    if most is None or (not has_leftovers and sum(entry.size for entry in entries) <= most):
        return
    if (pruned := _evict(root, most, _within(root, most))) and pruned.size > most:
        logger.warning(
            "%s holds %s, over its limit of %s, because the rest is in use or may be needed "
            "offline. %s sets the limit",
            root,
            format_size(pruned.size),
            format_size(most),
            VARIABLE,
        )


def make_room(root: Path, size: int) -> None:
    """For a new checkpoint: within the limit, and on the disk. It is written even if over."""
    if (most := max_size(root)) is None:
        return
    target, why = most - size, _within(root, most)
    if (shortage := int(size * 1.02) - shutil.disk_usage(root).free) > 0:
        try:
            possible = prune(root, partial(may_evict, root), 0, dry_run=True)
        except OSError:
            return
        if possible.freed < shortage:  # the conversion fails whatever goes
            return
        if (fitting := possible.size + possible.freed - shortage) < target:
            target, why = fitting, f"because the disk of {root} is full"
    _evict(root, target, why)


def _within(root: Path, most: int) -> str:
    return f"to keep {root} within {format_size(most)} ({VARIABLE})"


def _evict(root: Path, target: int, why: str) -> Pruned | None:
    try:
        pruned = prune(root, partial(may_evict, root), target)
    except OSError as error:
        logger.warning("Nothing can be evicted from %s: %s", root, error.strerror)
        return None
    for entry in pruned.removed:
        size, age = format_size(entry.size), format_age(time.time() - entry.last_use)
        if entry.kind == Kind.CHECKPOINT:
            logger.warning("Evicted %s (%s, last used %s), %s", entry.title, size, age, why)
        elif entry.kind == Kind.UNFINISHED:
            logger.info("Removed %s (%s), left by a killed process", entry.paths[0], size)
    if sizes := [entry.size for entry in pruned.removed if entry.kind == Kind.PROGRAM]:
        programs = counted(len(sizes), "compiled program")
        logger.info("Evicted %s (%s), %s", programs, format_size(sum(sizes)), why)
    for entry, failure in pruned.failed[:1]:
        logger.warning("%s cannot be evicted: %s", entry.paths[0], failure.strerror)
    return pruned


def _is_only_copy(root: Path, checkpoint: Entry) -> bool:
    """Offline, a hub model can be converted again only if its download is still there."""
    repo, _, quant = checkpoint.model.partition(":")
    if "/" not in repo:
        return False
    from huggingface_hub import constants  # slow to import

    if not constants.HF_HUB_OFFLINE:
        return False
    folder = f"models--{repo.replace('/', '--')}/snapshots"
    found = [each for hub in (root, constants.HF_HUB_CACHE) for each in Path(hub, folder).glob("*")]
    own = [snapshot for snapshot in found if f"-{snapshot.name:.24}-" in checkpoint.lock]
    return not any(_has_weights(snapshot, quant) for snapshot in own or found)


def _has_weights(snapshot: Path, quant: str) -> bool:
    try:
        if not quant:
            return all(map(Path.exists, source.weight_files(snapshot)))
        files = [file for file in snapshot.rglob("*.gguf") if quant.lower() in file.name.lower()]
        return bool(files) and all(map(Path.exists, files))
    except CheckpointError:
        return False
