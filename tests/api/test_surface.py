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
from jaxinfer.api.base import BaseLLM
from jaxinfer.api.tokenizer import PublicTokenizer
from jaxinfer.cli.main import COMMANDS
from jaxinfer_server import control_routes, lora_routes
from jaxinfer_server.app import create_app

MANUAL = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))


def python_names():
    for name in jaxinfer.__all__:
        yield f"python {name}"
    shapes = [getattr(jaxinfer, name) for name in jaxinfer.__all__ if name.endswith("Params")]
    for shape in (
        *shapes,
        outputs.RequestOutput,
        outputs.CompletionOutput,
        outputs.Logprob,
        outputs.WeightVersionSpan,
        outputs.BeamSearchOutput,
        outputs.BeamSearchSequence,
        outputs.PoolingRequestOutput,
        outputs.EmbeddingOutput,
        outputs.ScoringOutput,
        jaxinfer.LoRARequest,
    ):
        for field in dataclasses.fields(shape):
            default = "" if field.default is dataclasses.MISSING else f"={field.default}"
            yield f"python {shape.__name__} {field.name}{default}"
    for kind in (jaxinfer.LLM, jaxinfer.AsyncLLM, PublicTokenizer):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_"):
                yield f"python {kind.__name__} {name}"
                for argument in list(inspect.signature(method).parameters)[1:]:
                    yield f"python {kind.__name__}.{name} {argument}"
    for argument in ("devices", "mesh"):
        assert argument in inspect.signature(BaseLLM).parameters
        yield f"python LLM() {argument}"


def flags():
    for command, (module, _) in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(module).add_arguments(parser)
        for action in parser._actions:
            yield from (f"flag {command} {flag}" for flag in action.option_strings)


def routes():
    service = mock.MagicMock(max_body_bytes=1)
    more = control_routes.routes(service, None, None) + lora_routes.routes(service, True, None)
    for route in create_app(service, None, None, more).router.routes():
        if route.method != "HEAD":
            yield f"route {route.method} {route.resource.canonical}"


def surface():
    return sorted({*python_names(), *flags(), *routes()})


def test_the_surface_is_the_pinned_one():
    assert surface() == (cases.EXPECTED / "surface.txt").read_text().splitlines()


def is_documented(name):
    """As code, and as a whole word or path."""
    code = "\n".join(re.findall(r"(?s)```.*?```|`[^`]*`", MANUAL))
    return re.search(rf"(?<![\w/-]){re.escape(name)}(?![\w/-])", code) is not None


def spelling(line):
    """How the manual writes an entry of the surface."""
    name = line.split()[-1].partition("=")[0].replace("--no-", "--")
    return name.replace("{model}", "NAME").replace("{id}", "ID").replace("/versions/{version}", "")


def test_the_manual_names_all_of_it():
    assert {line for line in surface() if not is_documented(spelling(line))} == set()


def test_a_part_of_a_name_is_not_documentation():
    assert is_documented("--max-model-len")
    assert not any(map(is_documented, ["--max-model", "ax_tokens", "/v1/chat", "/completions"]))
