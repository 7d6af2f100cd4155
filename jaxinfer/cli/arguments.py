"""Reading a command line in every spelling that vLLM takes."""

import argparse
import difflib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jaxinfer.cli import config_file
from jaxinfer.config.options import flag
from jaxinfer.config.vllm_flags import RENAMED
from jaxinfer.config.vllm_options import VLLM_ONLY
from jaxinfer.errors import StartupError

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[^=\s]+)?)(?:=(.*))?", re.DOTALL)
_TRUTH = {"true": True, "false": False}
_SPLIT_UP = {name.partition(".")[0] for name in RENAMED if "." in name}  # into flags of ours


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Flags that nobody knows are left in `unknown_flags`, to be refused with the other faults."""
    known = _known_flags(parser)
    words = _in_plain_form(words, known)
    args, unknown = parser.parse_known_args(words)
    if path := getattr(args, "config", None):
        from_file = _in_plain_form(config_file.read(path), known)
        # Each setting that the command line has replaces the file's, even a list.
        unset: list[Any] = []
        given = argparse.Namespace(**dict.fromkeys(vars(args), unset))
        parser.parse_known_args(words, given)
        args, unknown_in_file = parser.parse_known_args(from_file)
        vars(args).update({name: v for name, v in vars(given).items() if v is not unset})
        unknown += unknown_in_file
    args.unknown_flags = list(_refusals(unknown, known))
    return args


def _known_flags(parser: argparse.ArgumentParser) -> set[str]:
    listed = re.findall(r"(?<![\w-])--[\w-]+", parser.format_usage())
    switches = (f"no_{name}" for name, option in VLLM_ONLY.items() if option.values is None)
    return {*listed, *map(flag, [*VLLM_ONLY, *switches])}


def _in_plain_form(words: Sequence[str], known: Collection[str]) -> list[str]:
    """What argparse takes: one name for each flag, bare switches, and whole JSON objects."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    dotted = {_named(word)[0].partition(".")[0] for word in words if "." in _named(word)[0]}
    rest = list(reversed(words))
    while rest:
        name, value = _named(word := rest.pop())
        head, *keys = name.split(".")
        if word == "--":
            plain += [word, *reversed(rest)]
            break
        if not name:
            plain.append(word)
        elif switch := _as_switch(name, known):
            if value is None and rest and rest[-1].lower() in _TRUTH:
                value = rest.pop()
            if (is_on := _TRUTH.get((value or "true").lower())) is None:
                raise StartupError(f"{name} is a switch, so its value can only be true or false.")
            plain.append(switch[is_on])
        elif head in dotted | _SPLIT_UP:
            if value is None and not rest:
                raise StartupError(f"{name} needs a value.")
            value = rest.pop() if value is None else value
            _merge(objects.setdefault(head, {}), _nested(name, keys, value))
        else:
            plain.append(name if value is None else f"{name}={value}")
    return [*_object_flags(objects), *plain]


def _named(word: str) -> tuple[str, str | None]:
    """A flag's name here, with any dotted keys, and its value after `=`. Other words have none."""
    if level := re.fullmatch(r"-O(\d)", word):
        word = f"-O={level[1]}"
    match = _FLAG.fullmatch(word)
    if not match or not (word.startswith("--") or match[1] in RENAMED):  # such as -iin_1.jsonl
        return "", None
    name = match[1].replace("_", "-")
    return RENAMED.get(name, name) + match[2], match[3]


def _as_switch(name: str, known: Collection[str]) -> tuple[str, str] | None:
    """The flags that `name` stands for when it is false, and when it is true."""
    stem = name.removeprefix("--").removeprefix("no-")
    is_negated = name.startswith("--no-")
    verb, _, subject = stem.partition("-")
    # --disable-x is --no-enable-x, and the other way round.
    if f"--no-{stem}" not in known and verb in ("enable", "disable"):
        opposite = "disable" if verb == "enable" else "enable"
        stem, is_negated = f"{opposite}-{subject}", not is_negated
    if f"--no-{stem}" not in known:
        return None
    return (f"--{stem}", f"--no-{stem}") if is_negated else (f"--no-{stem}", f"--{stem}")


def _nested(name: str, keys: list[str], text: str) -> dict[str, Any]:
    """`--a.b.c 1` is {"b": {"c": 1}}, and `--a.b+ x,y` is {"b": ["x", "y"]}."""
    value: Any
    try:
        value = text.split(",") if name.endswith("+") else json.loads(text)
    except (ValueError, RecursionError):
        value = text
    for key in reversed(keys):
        value = {key.removesuffix("+"): value}
    if not isinstance(value, dict):
        raise StartupError(f'{name} must be a JSON object, such as {{"key": 1}}.')
    return value


def _merge(into: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(into[key], value)
        elif isinstance(value, list) and isinstance(into.get(key), list):
            into[key] += value
        else:
            into[key] = value


def _object_flags(objects: dict[str, dict[str, Any]]) -> Iterator[str]:
    for name, fields in objects.items():
        for key in list(fields):
            if own := RENAMED.get(f"{name}.{key}"):
                yield f"{own}={fields.pop(key)}"
        if fields:
            yield f"{name}={json.dumps(fields)}"


def _refusals(unknown: list[str], known: Collection[str]) -> Iterator[str]:
    """No value is quoted, since it may be a key."""
    names = [word.partition("=")[0] for word in unknown if _FLAG.fullmatch(word)]
    for name in dict.fromkeys(names):
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        cure = f"Did you mean {close[0]}?" if close else "Leave it out, or see --help."
        yield f"{name} is not a flag of this command. {cure}"
    if unknown and not names:
        yield (
            f"{len(unknown)} of the arguments belong to no flag. Give MODEL once, and put quotes "
            "around a value that has spaces, such as JSON."
        )
