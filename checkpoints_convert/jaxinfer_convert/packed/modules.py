"""The lists of modules in a `quantization_config`."""

import re
from collections.abc import Callable, Iterable

from jaxinfer_convert.config import Config

# As transformers, vLLM, compressed-tensors and ModelOpt name that list.
_LEFT_OUT = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"


class Modules:
    """An entry is `re:` and a pattern, or some whole parts of a module's name, with * for any."""

    def __init__(self, entries: Iterable[str], usual_name: Callable[[str], str]) -> None:
        self._names: set[str] = set()  # there may be one for each expert, so they are looked up
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            names = {entry, usual_name(f"{entry}.").removesuffix(".")}
            if entry.startswith("re:"):
                self._patterns.append(re.compile(entry.removeprefix("re:")))
            elif "*" in entry:
                either = "|".join(re.escape(name).replace(r"\*", ".*") for name in names)
                self._patterns.append(re.compile(rf"(.*\.)?({either})(\.|$)"))
            else:
                self._names |= names

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        ends = range(len(parts) + 1)
        runs = (".".join(parts[first:end]) for end in ends for first in range(end))
        return not self._names.isdisjoint(runs) or any(p.match(module) for p in self._patterns)


def listed(section: Config, key: str) -> list[str]:
    entries = section.get(key, [])
    if not (isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)):
        section.refuse(key, "it must be a list of modules")
    return [checked(section, key, entry) for entry in entries]


def checked(section: Config, key: str, entry: str) -> str:
    if entry.startswith("re:"):
        try:
            re.compile(entry.removeprefix("re:"))
        except re.error as error:
            section.refuse(key, f"{entry} is no regular expression ({error})")
    return entry


def left_out(section: Config) -> list[str]:
    return [entry for key in _LEFT_OUT for entry in listed(section, key)]
