"""Deleting entries that no process uses, least recently used first."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from jaxinfer_convert.upkeep import locks
from jaxinfer_convert.upkeep.entries import Entry, Kind, scan


@dataclass
class Pruned:
    size: int  # of what is left
    removed: list[Entry] = field(default_factory=list)
    in_use: list[Entry] = field(default_factory=list)  # and would have gone otherwise
    failed: list[tuple[Entry, OSError]] = field(default_factory=list)

    @property
    def freed(self) -> int:
        return sum(entry.size for entry in self.removed)


def prune(
    root: Path, may_go: Callable[[Entry], bool], max_size: int | None = None, dry_run: bool = False
) -> Pruned:
    """Remove leftovers, then what `may_go`: all of it, or until `max_size` bytes are left.

    It raises OSError if it cannot tell what is in use.
    """
    with locks.turn(root):
        entries = scan(root)
        pruned = Pruned(sum(entry.size for entry in entries))

        def remove(entry: Entry) -> None:
            with locks.claim(root, entry.lock) as is_free:
                if not is_free:
                    pruned.in_use.append(entry)
                    return
                try:
                    if not dry_run:
                        entry.delete()
                except OSError as error:
                    pruned.failed.append((entry, error))
                else:
                    pruned.removed.append(entry)
                    pruned.size -= entry.size

        def remove_chosen(*kinds: Kind) -> None:
            for entry in entries:
                is_over = max_size is None or pruned.size > max_size
                if entry.kind in kinds and (
                    entry.kind == Kind.UNFINISHED or (is_over and may_go(entry))
                ):
                    remove(entry)

        remove_chosen(Kind.UNFINISHED)
        remove_chosen(Kind.CHECKPOINT, Kind.PROGRAM, Kind.KERNELS)
        # A checkpoint is found through its notes: quickly, and when the hub is out of reach.
        if _checkpoints(entries) == _checkpoints(pruned.removed):
            remove_chosen(Kind.NOTE)
        return pruned


def _checkpoints(entries: list[Entry]) -> int:
    return sum(entry.kind == Kind.CHECKPOINT for entry in entries)
