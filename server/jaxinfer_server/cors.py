"""Which pages on other origins may call the server from a browser. By default, none."""

import argparse
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from jaxinfer.config.options import flag
from jaxinfer.errors import StartupError

PREFLIGHT_SECONDS = 600  # for which a browser keeps an answer
_TOKEN = r"[\w*-]+"
_ORIGIN = r"\*|null|[a-z][a-z\d+.-]*://[\w.:\[\]-]+"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("CORS", "Each list may also be JSON, as in vLLM.")
    for name, metavar, meaning in [
        ("--allowed-origins", "ORIGIN", "pages that may call the server; * is all; default: none"),
        ("--allowed-methods", "METHOD", "default: all"),
        ("--allowed-headers", "HEADER", "default: all"),
    ]:
        group.add_argument(name, nargs="+", metavar=metavar, help=meaning)
    group.add_argument(
        "--allow-credentials",
        action=argparse.BooleanOptionalAction,
        help="let those pages send cookies; an API key does not need this",
    )


@dataclass(frozen=True)
class Policy:
    """All in lower case."""

    origins: frozenset[str] = frozenset()
    methods: frozenset[str] = frozenset("*")
    headers: frozenset[str] = frozenset("*")
    allows_credentials: bool = False

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Policy":
        origins = _read_list(args, "allowed_origins", _ORIGIN, "https://app.example.com")
        return cls(
            # A browser leaves out the scheme's own port.
            frozenset(re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", o) for o in origins),
            _read_list(args, "allowed_methods", _TOKEN, "POST") or cls.methods,
            _read_list(args, "allowed_headers", _TOKEN, "Authorization") or cls.headers,
            bool(args.allow_credentials),
        )

    def response_headers(self, request: Mapping[str, str]) -> dict[str, str]:
        """For every response, errors and streams too."""
        if not self.origins:
            return {}
        headers, origin = {"Vary": "Origin"}, request.get("Origin", "")
        if re.fullmatch(_ORIGIN, origin.lower(), re.ASCII) and _allows(self.origins, origin):
            is_public = "*" in self.origins and not self.allows_credentials
            headers["Access-Control-Allow-Origin"] = "*" if is_public else origin
            headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
            if self.allows_credentials:
                headers["Access-Control-Allow-Credentials"] = "true"
        return headers

    def missing_flag(self, preflight: Mapping[str, str]) -> str | None:
        """That which would have to allow what the browser asks for."""
        if not _allows(self.origins, preflight["Origin"]):
            return "--allowed-origins"
        if not _allows(self.methods, preflight["Access-Control-Request-Method"]):
            return "--allowed-methods"
        allowed = self.headers | {"content-type"}  # which every JSON body needs
        if not all(_allows(allowed, name) for name in _asked_headers(preflight)):
            return "--allowed-headers"
        return None


def is_preflight(method: str, headers: Mapping[str, str]) -> bool:
    return (
        method == "OPTIONS" and "Origin" in headers and "Access-Control-Request-Method" in headers
    )


def preflight_headers(preflight: Mapping[str, str]) -> dict[str, str]:
    """What was asked is repeated, because `*` does not cover Authorization."""
    methods = re.findall(_TOKEN, preflight["Access-Control-Request-Method"], re.ASCII)
    return {
        "Access-Control-Allow-Methods": ", ".join(methods),
        "Access-Control-Allow-Headers": ", ".join(_asked_headers(preflight)),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }


def _asked_headers(preflight: Mapping[str, str]) -> list[str]:
    return re.findall(r"[\w.*-]+", preflight.get("Access-Control-Request-Headers", ""), re.ASCII)


def _allows(allowed: frozenset[str], value: str) -> bool:
    return "*" in allowed or value.lower() in allowed


def _read_list(args: argparse.Namespace, name: str, pattern: str, example: str) -> frozenset[str]:
    items: list[str] = []
    try:
        for word in getattr(args, name) or ():
            items += json.loads(word) if word.lstrip().startswith("[") else word.split(",")
        items = [str.strip(item).lower().removesuffix("/") for item in items if item]
        if all(re.fullmatch(pattern, item, re.ASCII) for item in items):
            return frozenset(items)
    except (ValueError, TypeError, RecursionError):
        pass
    raise StartupError(f"""{flag(name)} takes * or a list, such as {example} or '["{example}"]'.""")
