"""`jaxinfer cache`: list and prune the cache, without JAX."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from jaxinfer_convert.cache import root_for
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.gguf.names import stem
from jaxinfer_convert.upkeep import limit, locks, units
from jaxinfer_convert.upkeep.entries import Entry, Kind, linked_folders, scan
from jaxinfer_convert.upkeep.pruning import prune
from jaxinfer_convert.upkeep.units import counted, format_age, format_size

_PRUNE = (
    "Nothing that a running process uses is removed. With no arguments, it removes what killed "
    f"processes left, and applies {limit.VARIABLE}. MODEL, --older-than and --max-size narrow "
    "each other."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    listing = actions.add_parser(
        "list", aliases=["ls"], help="show what the cache holds", allow_abbrev=False
    )
    listing.set_defaults(action=_list)
    pruning = actions.add_parser(
        "prune", help="free disk space", description=_PRUNE, allow_abbrev=False
    )
    pruning.set_defaults(action=_prune)
    pruning.add_argument(
        "models", nargs="*", metavar="MODEL", help="remove its checkpoints; as `list` names it"
    )
    pruning.add_argument(
        "--older-than",
        type=_argument(units.parse_age),
        metavar="AGE",
        help="remove what has not been used for this long: 12h, 30d, 2w",
    )
    pruning.add_argument(
        "--max-size",
        type=_argument(units.parse_size),
        metavar="SIZE",
        help="remove the least recently used, until this much is left: 50G, 500Mi",
    )
    pruning.add_argument("--all", "-a", action="store_true", help="remove everything")
    pruning.add_argument("--dry-run", "-n", action="store_true", help="only say what would go")
    for action in (listing, pruning):
        action.add_argument(
            "--download-dir",
            type=lambda text: Path(text).expanduser(),
            metavar="DIR",
            help="the checkpoints in this folder, in place of JAXINFER_CACHE",
        )


def run(args: argparse.Namespace) -> int:
    root = root_for(args.download_dir)
    limit.chosen()  # refuses a bad value
    try:
        if not root.is_dir() and (args.download_dir or root.exists()):
            raise CheckpointError(f"{root} is no folder. Check the path.")
        for folder in linked_folders(root):
            print(f"{folder} is a symbolic link, so it is left out.", file=sys.stderr)
        return args.action(root, scan(root), args)
    except OSError as error:
        raise CheckpointError(
            f"{root} cannot be used: {error.strerror}. Run this as its owner, where it is writable."
        ) from None


def _list(root: Path, entries: list[Entry], _: argparse.Namespace) -> int:
    if not entries:
        print(f"The cache in {root} is empty.")
        return 0
    uses = _uses(root, entries)
    rows = [("KIND", "MODEL", "SIZE", "LAST USED", "IN USE")]
    for use in ("yes", "no", "unknown"):
        for group in _grouped(entry for entry in entries if uses[entry.lock] == use):
            age = format_age(time.time() - group[0].last_use)
            rows.append((*_describe(group), "now" if use == "yes" else age, use))
    _print_table(rows)
    total, most = format_size(sum(entry.size for entry in entries)), limit.max_size(root)
    bound = f"The limit is {format_size(most)}" if most else "There is no limit"
    print(f"\nTotal: {total} in {root}. {bound} ({limit.VARIABLE}).")
    return 0


def _uses(root: Path, entries: list[Entry]) -> dict[str, str]:
    """By lock. A read-only cache cannot be asked."""
    uses = dict.fromkeys((entry.lock for entry in entries), "no")
    if not (root / locks.FILE).exists():  # and a listing does not create it
        return uses
    try:
        with locks.turn(root):
            for name in uses:
                with locks.claim(root, name) as is_free:
                    uses[name] = "no" if is_free else "yes"
    except OSError:
        return dict.fromkeys(uses, "unknown")
    return uses


def _prune(root: Path, entries: list[Entry], args: argparse.Namespace) -> int:
    is_narrowed = bool(args.models) or (args.older_than, args.max_size) != (None, None)
    if args.all and is_narrowed:
        raise CheckpointError("--all takes no MODEL, --older-than or --max-size. Leave it out.")
    named = {entry.lock for model in args.models for entry in _named(model, root, entries)}
    if not entries:
        print(f"The cache in {root} is empty.")
        return 0
    most = args.max_size if args.all or is_narrowed else limit.max_size(root)
    newest = None if args.older_than is None else time.time() - args.older_than

    def may_go(entry: Entry) -> bool:
        if (named and entry.lock not in named) or (newest and entry.last_use > newest):
            return False
        if most is not None:
            return limit.may_evict(root, entry)
        return args.all or is_narrowed

    pruned = prune(root, may_go, most, args.dry_run)
    removed, freed = ("Would remove", "Would free") if args.dry_run else ("Removed", "Freed")
    _print_table(
        [(removed, *_describe(group)) for group in _grouped(pruned.removed)]
        + [("Kept, in use", *_describe(group)) for group in _grouped(pruned.in_use)]
    )
    print(f"{freed} {format_size(pruned.freed)}, leaving {format_size(pruned.size)} in {root}.")
    if most is not None and pruned.size > most:
        print(f"That is over {format_size(most)}, but the rest is in use or is spared.")
    elif not (args.all or is_narrowed):
        print("To remove more, give a MODEL, --older-than, --max-size or --all.")
    for entry, error in pruned.failed:
        print(f"{entry.paths[0]!r} cannot be removed: {error.strerror}.", file=sys.stderr)
    return int(bool(pruned.failed) or any(entry.lock in named for entry in pruned.in_use))


def _named(model: str, root: Path, entries: list[Entry]) -> list[Entry]:
    """By the name in the list, the source's path, or the checkpoint's own folder."""
    path = Path(model).expanduser()
    is_path = model.startswith(("/", ".", "~")) or path.exists()
    name = path.resolve().name if is_path else model
    name = stem(name) if name.endswith(".gguf") else name
    found = [
        entry
        for entry in entries
        if entry.kind == Kind.CHECKPOINT
        and name.lower() in map(str.lower, (entry.model, entry.title, entry.lock))
    ]
    if not found:
        raise CheckpointError(
            f"{root} has no checkpoint of {model!r:.200}. `jaxinfer cache list` shows the names."
        )
    return found


def _grouped(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Each checkpoint alone, then the rest by kind. The most recently used come first."""
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda each: (list(Kind).index(each.kind), -each.last_use)):
        groups[entry.kind, entry.lock if entry.kind == Kind.CHECKPOINT else ""].append(entry)
    return list(groups.values())


def _describe(group: list[Entry]) -> tuple[str, str, str]:
    """Its kind, model and size."""
    first, size = group[0], format_size(sum(entry.size for entry in group))
    if first.kind == Kind.CHECKPOINT:
        return first.kind, first.title, size
    return counted(len(group), first.kind), "-", size


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _argument(parse: Callable[[str], float]) -> Callable[[str], float]:
    """argparse shows the message of no other error."""

    def parsed(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parsed
