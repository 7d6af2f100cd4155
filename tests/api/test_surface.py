"""What users are promised. A name may be added to expected/surface.txt, but never taken from it."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from unittest import mock

import cases
import jaxinfer
from jaxinfer.api import outputs
from jaxinfer.cli import main
from jaxinfer_server.app import create_app

MANUAL = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))


def python_names():
    for name in jaxinfer.__all__:
        yield f"python {name}"
    shapes = [getattr(jaxinfer, name) for name in jaxinfer.__all__ if name.endswith("Params")]
    for shape in (*shapes, outputs.RequestOutput, outputs.CompletionOutput, outputs.Logprob):
        for field in dataclasses.fields(shape):
            default = "" if field.default is dataclasses.MISSING else f"={field.default}"
            yield f"python {shape.__name__} {field.name}{default}"
    for name, method in inspect.getmembers(jaxinfer.LLM, inspect.isfunction):
        if not name.startswith("_"):
            yield f"python LLM {name}"
            for argument in list(inspect.signature(method).parameters)[1:]:
                yield f"python LLM.{name} {argument}"


def flags():
    for command, (module, _) in main.COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(module).add_arguments(parser)
        for action in parser._actions:
            yield from (f"flag {command} {flag}" for flag in action.option_strings)


def routes():
    for route in create_app(mock.MagicMock(max_body_bytes=1), None, None).router.routes():
        if route.method != "HEAD":
            yield f"route {route.method} {route.resource.canonical}"


def surface():
    return sorted({*python_names(), *flags(), *routes()})


def test_the_surface_is_the_pinned_one():
    assert surface() == (cases.EXPECTED / "surface.txt").read_text().splitlines()


def test_the_manual_names_all_of_it():
    names = {re.sub(r"=.*|^--(no-)?|.*\}", "", line.split()[-1]) for line in surface()}
    assert {name for name in names if name not in MANUAL} == set()
