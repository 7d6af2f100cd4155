"""The commands' log, on stderr: as text, or as one JSON object a line."""

import argparse
import json
import logging
import os
import re
import sys
from datetime import UTC, datetime

from jaxinfer.errors import StartupError
from jaxinfer.frontend.request_id import REQUEST_ID
from jaxinfer_convert import progress

LEVELS = ("debug", "info", "warning", "error", "critical")
LEVEL_VARIABLE = "VLLM_LOGGING_LEVEL"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("log")
    group.add_argument(
        "--log-level",
        metavar="|".join(LEVELS),
        help=f"default: info; also read from {LEVEL_VARIABLE}",
    )
    group.add_argument("--log-format", choices=("text", "json"), default="text")


def configure(level: str | None, form: str) -> None:
    handler = _Stderr()
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)  # importing Orbax adds one of its own
    logging.captureWarnings(form == "json")
    level = (level or os.environ.get(LEVEL_VARIABLE) or "info").lower().replace("notset", "debug")
    if level not in LEVELS:
        raise StartupError(
            f"--log-level and {LEVEL_VARIABLE} cannot be {level}. Use {' or '.join(LEVELS)}."
        )
    for package in ("jaxinfer", "jaxinfer_convert", "jaxinfer_server"):
        logging.getLogger(package).setLevel(level.upper())
    if form == "json" or level not in ("debug", "info"):
        progress.hide_bars()


class _Stderr(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # a progress bar replaces it, so as to stay below the log
        super().emit(record)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        tag = ""
        if request_id := REQUEST_ID.get():
            is_plain = re.fullmatch(r"[\w.:/=+-]+", request_id, re.ASCII)
            tag = f"[{request_id if is_plain else json.dumps(request_id)}] "
        return f"{self.formatTime(record)} {record.levelname} {tag}{record.message}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": super().format(record),
        }
        if request_id := REQUEST_ID.get():
            entry["request_id"] = request_id
        return json.dumps(entry | getattr(record, "fields", {}))
