"""Tiny and published models of today's families, from every module of this package.

A module has `TINY`, a Case for each name, and `PUBLISHED`, a Published for each model.
"""

import importlib
import json
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tiny

RECORDED = Path(__file__).parents[2] / "expected/families"
SIZES = {k: v for k, v in tiny.LLAMA.items() if k not in ("architectures", "rms_norm_eps")}


class Case(NamedTuple):
    """Keys are left out of `config` on purpose: our defaults must be those of transformers."""

    config: dict
    # From the tensors that transformers saves to those that are published, as {name: shape}.
    layout: Callable = dict
    edit: Callable | None = None  # changes the random tensors in place, before they are saved
    quick: bool = True  # in `make test`, on one device


class Published(NamedTuple):
    config: dict
    gpu: str  # targets of `jaxinfer plan` that it fits
    tpu: str


def recorded(name):
    """The shapes, and transformers' outputs, from reference.py."""
    return json.loads((RECORDED / f"{name}.json").read_text())


def write_case(folder, name, shapes=None):
    case = TINY[name]
    return tiny.write_model(folder, case.edit, shapes or recorded(name)["shapes"], **case.config)


TINY, PUBLISHED = {}, {}
for _, _name, _ in pkgutil.iter_modules(__path__):
    _module = importlib.import_module(f"{__name__}.{_name}")
    TINY |= _module.TINY
    PUBLISHED |= _module.PUBLISHED
