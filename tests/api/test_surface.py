"""What users are promised. A name may be added to expected/surface.txt, but never taken from it."""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path
from unittest import mock

from aiohttp import web

import cases
import jaxinfer
from jaxinfer.api import outputs
from jaxinfer.api.base import BaseLLM
from jaxinfer.api.tokenizer import PublicTokenizer
from jaxinfer.cli.main import COMMANDS, command_parser
from jaxinfer.config.vllm_options import VLLM_ONLY
from jaxinfer_server import app
from jaxinfer_server.options import ServerOptions

PINNED = (cases.EXPECTED / "surface.txt").read_text().splitlines()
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


def actions_of(parser):
    for action in parser._actions[1:]:  # after --help
        yield action
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from actions_of(inner)


def flags():
    """vLLM's own are pinned by tests/cli/vllm_flags.txt, unless they are here already."""
    for command in COMMANDS:
        for action in actions_of(command_parser(command)):
            for line in (f"flag {command} {flag}" for flag in action.option_strings):
                if action.dest not in VLLM_ONLY or line in PINNED:
                    yield line


def routes():
    service = mock.MagicMock(max_body_bytes=1)
    options = ServerOptions(source="", names=[], has_control_routes=True, may_load_adapters=True)
    router = web.UrlDispatcher()
    for route in router.add_routes(app.routes(service, None, options, None)):
        if route.method != "HEAD":
            yield f"route {route.method} {route.resource.canonical}"


def surface():
    return sorted({*python_names(), *flags(), *routes()})


def test_the_surface_is_the_pinned_one():
    assert surface() == PINNED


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
