"""`jaxinfer bench`."""

import argparse
import asyncio
import contextlib
import gc
import json
import math
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from jaxinfer.errors import StartupError
from jaxinfer_server.bench import report
from jaxinfer_server.bench.load import Load, arrival_times, measure
from jaxinfer_server.bench.prompts import MAX_TOKENS, Prompt, random_prompts, read_prompts, repeated
from jaxinfer_server.openai_client import (
    CHAT,
    COMPLETIONS,
    OpenAIClient,
    ServerError,
    api_root,
    key_for,
    printable,
)

ROUTES = {"openai": COMPLETIONS, "vllm": COMPLETIONS, "openai-chat": CHAT}
NUM_PROMPTS, INPUT_LEN, OUTPUT_LEN = 100, 1024, 128
MAX_PROMPTS = 1_000_000
MAX_PROMPT_BYTES = 1 << 30  # of all prompts, which are made before the clock starts
MIN_RATE = 0.001
SILENCE_SECONDS = 3600  # a server under full load may queue a request for very long
SPARE_FILES = 64
KEY_CURE = "Give the key with --api-key."
# Fields that --extra-body may not set, since the figures would no longer mean what they say.
OWN_FIELDS = ("model", "prompt", "messages", "stream", "n", "echo", "ignore_eos")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", "--base-url", required=True, help="the server, such as http://127.0.0.1:8000")
    add("--api-key", metavar="KEY", help="default: $JAXINFER_API_KEY")
    add("--model", help="default: the first that the server lists")
    add(
        "--backend",
        choices=ROUTES,
        default="openai",
        help="openai (the default) and vllm use /v1/completions, and openai-chat the chat route",
    )
    add(
        "--num-prompts",
        type=_count(MAX_PROMPTS),
        metavar="N",
        help=f"default: {NUM_PROMPTS}, or all those of the file",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--input-len",
        "--random-input-len",
        type=_count(MAX_TOKENS),
        metavar="N",
        help=f"random words in a prompt, each about one token; default: {INPUT_LEN}",
    )
    source.add_argument(
        "--dataset-path", type=Path, metavar="FILE", help="your own prompts, as .jsonl or .txt"
    )
    add(
        "--output-len",
        "--random-output-len",
        type=_count(MAX_TOKENS),
        metavar="N",
        help=f"tokens in a reply; default: {OUTPUT_LEN}, or a line's output_tokens",
    )
    add(
        "--ignore-eos",
        action=argparse.BooleanOptionalAction,
        help="make each reply as long as asked; default: only for random prompts",
    )
    add("--max-concurrency", type=_count(MAX_PROMPTS), metavar="N", help="default: no limit")
    add(
        "--request-rate",
        type=_rate,
        default=math.inf,
        metavar="R",
        help="requests a second, at random times; default: all at once",
    )
    add("--seed", type=int, default=0, help="of the random prompts and times; default: 0")
    add(
        "--extra-body",
        type=_extra_body,
        default={},
        metavar="JSON",
        help="more fields for each request, such as '{\"temperature\": 0}'",
    )
    add("--result-filename", type=Path, metavar="FILE", help="also save the result, as JSON")


def run(args: argparse.Namespace) -> int:
    key = key_for(api_root(args.url)) if args.api_key is None else args.api_key
    client = OpenAIClient(args.url, key, SILENCE_SECONDS)
    _check_result_file(args)
    trial, prompts = _prompts(args)
    _allow_connections(min(args.max_concurrency or len(prompts), len(prompts)), args.request_rate)
    if args.ignore_eos is None:
        args.ignore_eos = not args.dataset_path
    load = Load()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a parent may have ignored it
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_benchmark(args, client, trial, prompts, load))
    if not load.sent:
        print("Interrupted before anything was measured.", file=sys.stderr)
        return 130
    result = report.summarize(load, _settings(args, client, len(prompts)))
    print(report.table(result))
    if args.result_filename:
        try:
            args.result_filename.write_text(json.dumps(result, indent=2) + "\n")
        except OSError as error:
            raise StartupError(f"Cannot write {args.result_filename}: {error.strerror}.") from None
    return 130 if result["unfinished"] else 1 if result["failed"] else 0


async def _benchmark(
    args: argparse.Namespace, client: OpenAIClient, trial: Prompt, prompts: list[Prompt], load: Load
) -> None:
    route = ROUTES[args.backend]
    async with client:
        try:
            args.model = args.model or (await client.models())[0]
        except ServerError as error:
            cure = "Check --url, or name the model with --model."
            cures = {200: cure, 401: KEY_CURE, 404: cure, 405: cure}
            raise StartupError(f"{error}\n{cures.get(error.status or 0, '')}".strip()) from None
        heading = f"{printable(args.model)} at {client.url}/{route}"
        print(f"Measuring {heading}: one trial request, then {len(prompts)}.", file=sys.stderr)
        await _try_once(client, route, _body(args, trial))
        times = arrival_times(len(prompts), args.request_rate, args.seed)
        schedule = [(due, _body(args, prompt)) for due, prompt in zip(times, prompts, strict=True)]
        gc.freeze()  # a collection that walks all the prompts would show as the server's latency
        with _progress(len(prompts)) as advance:
            await load.run(client, route, schedule, args.max_concurrency or len(prompts), advance)


async def _try_once(client: OpenAIClient, route: str, body: dict[str, Any]) -> None:
    """Warms the server up, and finds a wrong setting before it has failed every request."""
    try:
        await measure(client, route, body)
    except ServerError as error:
        message = f"The trial request failed. {error}"
        if error.status == 401:
            message += f"\n{KEY_CURE}"
        elif error.status in (404, 405):
            message += "\nCheck --url, --model and --backend."
        elif "stream_options" in str(error):
            message += """\nTo leave it out, add --extra-body '{"stream_options": null}'."""
        elif "max_completion_tokens" in str(error) and error.code == "unsupported_parameter":
            message += """\nTo send that name, add --extra-body '{"max_tokens": null}'."""
        elif error.status in (400, 422) and body.get("ignore_eos"):
            with contextlib.suppress(ServerError):  # not every server names the field at fault
                await measure(client, route, body | {"ignore_eos": None})
                message += (
                    "\nThe server refuses ignore_eos. Add --no-ignore-eos, here and for each "
                    "server that you compare it with."
                )
        raise StartupError(message) from None


def _prompts(args: argparse.Namespace) -> tuple[Prompt, list[Prompt]]:
    """One for the trial request, and those that are measured."""
    if args.dataset_path:
        own = read_prompts(args.dataset_path)
        if ROUTES[args.backend] != CHAT and any(prompt.messages for prompt in own):
            raise StartupError(f"{args.dataset_path} has messages. Add --backend openai-chat.")
        count, size = args.num_prompts or len(own), len(msgspec.json.encode(own)) / len(own)
        trials, source = repeated(own), repeated(own)
    else:
        args.input_len, args.output_len = args.input_len or INPUT_LEN, args.output_len or OUTPUT_LEN
        count, size = args.num_prompts or NUM_PROMPTS, 5 * args.input_len
        trials = source = random_prompts(args.input_len, args.seed)
    if count > MAX_PROMPTS or count * size > MAX_PROMPT_BYTES:
        raise StartupError(
            f"A run has at most {MAX_PROMPTS:,} prompts, with {MAX_PROMPT_BYTES >> 30} GiB of "
            "text in all. Lower --num-prompts."
        )
    return next(trials), list(islice(source, count))


def _body(args: argparse.Namespace, prompt: Prompt) -> dict[str, Any]:
    body = {"model": args.model, "ignore_eos": args.ignore_eos or None}
    if ROUTES[args.backend] == CHAT:
        body["messages"] = prompt.messages or [{"role": "user", "content": prompt.prompt}]
    else:
        body["prompt"] = prompt.prompt
    limit = args.output_len or prompt.output_tokens or OUTPUT_LEN
    # More servers know max_tokens, but some chat models take only the newer name.
    name = "max_completion_tokens" if "max_tokens" in args.extra_body else "max_tokens"
    return body | args.extra_body | {name: limit}


def _settings(args: argparse.Namespace, client: OpenAIClient, count: int) -> report.Result:
    same = "backend", "input_len", "output_len", "ignore_eos", "max_concurrency", "seed"
    return {
        "url": client.url,
        "model_id": args.model,
        "num_prompts": count,
        "dataset_path": args.dataset_path and str(args.dataset_path),
        "request_rate": args.request_rate if math.isfinite(args.request_rate) else None,
        "extra_body": args.extra_body,
    } | {name: getattr(args, name) for name in same}


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    ) as progress:
        bar = progress.add_task("Measuring", total=total)
        yield lambda: progress.advance(bar)


def _check_result_file(args: argparse.Namespace) -> None:
    if not (path := args.result_filename):
        return
    if args.dataset_path and path.resolve() == args.dataset_path.resolve():
        raise StartupError("--result-filename names the file of prompts. Choose another.")
    try:
        existed = path.exists()
        path.open("a").close()
    except OSError as error:
        raise StartupError(
            f"Cannot write {path}: {error.strerror}. Choose another --result-filename."
        ) from None
    if not existed:
        path.unlink()


def _allow_connections(count: int, rate: float) -> None:
    """At a finite rate, fewer than `count` may ever be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = count + SPARE_FILES if hard == resource.RLIM_INFINITY else hard
    if count + SPARE_FILES > most and math.isinf(rate):
        raise StartupError(
            f"{count} requests at once need more than the {hard} open files that are allowed. "
            "Set a lower --max-concurrency, or raise ulimit -n."
        )
    wanted = max(soft, min(count + SPARE_FILES, most))
    with contextlib.suppress(ValueError):  # macOS has a lower ceiling than it states
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _count(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not 1 <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from 1 to {most:,}")
        return int(text)

    return count


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= MIN_RATE:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be {MIN_RATE} or more, or inf")


def _extra_body(text: str) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"must be a JSON object: {error}") from None
    if own := sorted(fields.keys() & OWN_FIELDS):
        raise argparse.ArgumentTypeError(f"cannot set {own[0]}, which the benchmark decides")
    if fields.get("max_tokens") is not None or "max_completion_tokens" in fields:
        raise argparse.ArgumentTypeError("cannot set the length of a reply. Use --output-len")
    return fields
