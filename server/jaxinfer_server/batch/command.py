"""`jaxinfer run-batch`."""

import argparse
import gc
import re
import sys
import time
from array import array
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from jaxinfer.config import vllm_options
from jaxinfer.config.options import MODEL_HELP, EngineOptions
from jaxinfer.errors import StartupError

if TYPE_CHECKING:
    import grain

    from jaxinfer_server.batch.results import Results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    parser.add_argument(
        "-i", "--input-file", required=True, type=Path, metavar="IN.jsonl", help="the requests"
    )
    parser.add_argument(
        "-o",
        "--output-file",
        required=True,
        type=Path,
        metavar="OUT.jsonl",
        help="the results; a run that was cut off is resumed",
    )
    parser.add_argument(
        "--shard",
        default="0/1",
        metavar="I/N",
        help="answer every Nth request, from the Ith; I runs from 0",
    )
    parser.add_argument(
        "--retry-failed",
        action="store_true",
        help="when resuming, replace the error rows by trying their requests again",
    )
    parser.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="what the requests call the model"
    )
    EngineOptions.add_arguments(parser)
    vllm_options.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = vllm_options.engine_options(args)
    shard = re.fullmatch(r"(\d+)/(\d+)", args.shard)
    if not shard or int(shard[1]) >= int(shard[2]):
        raise StartupError(f"--shard {args.shard} must be I/N, with I from 0 to N - 1.")
    import grain

    from jaxinfer_server.batch.backlog import Backlog, custom_id_of
    from jaxinfer_server.batch.lines import Lines
    from jaxinfer_server.batch.results import Results

    lines = Lines(args.input_file)
    if len(lines) and all(custom_id_of(lines[index]) is None for index in range(len(lines))):
        raise StartupError(
            f"{args.input_file} holds no request. Each line must be a JSON object with a "
            'custom_id, such as {"custom_id": "a", "url": "/v1/completions", "body": {...}}.'
        )
    if args.output_file.is_file() and args.output_file.samefile(args.input_file):
        raise StartupError("-i and -o name the same file. Choose another -o.")
    results = Results(args.output_file)
    backlog = Backlog(lines, results, args.model)
    results.resume()
    own = range(int(shard[1]), len(backlog), int(shard[2]))
    if args.retry_failed:
        backlog.reopen_failed(own, results)
    pending = array("q", (index for index in own if not backlog.done[index]))
    counts, seconds = Counter[str](), 0.0
    if pending:
        tasks = grain.MapDataset.source(pending).map(backlog.__getitem__)
        counts, seconds = _answer(args, options, tasks, results, len(own))
    speed = (
        f" in {seconds:.1f} s ({counts['generated'] / seconds:.0f} generated tokens/s)"
        if seconds
        else ""
    )
    print(
        f"{len(own)} requests: {counts['answered']} answered, {counts['failed']} failed, "
        f"{len(own) - len(pending)} done before. {counts['prompt']} prompt tokens and "
        f"{counts['generated']} generated{speed}. The rows are in {args.output_file}.",
        file=sys.stderr,
    )
    if failed := sum(index in own for index in backlog.failed):
        print(
            f"{failed} of those done before failed. --retry-failed tries them again.",
            file=sys.stderr,
        )
    return 0


def _answer(
    args: argparse.Namespace,
    options: EngineOptions,
    tasks: "grain.MapDataset",
    results: "Results",
    total: int,
) -> tuple[Counter[str], float]:
    import uvloop
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from jaxinfer.startup import load_model
    from jaxinfer_server.batch.job import Job

    loaded = load_model(args.model, options)
    gc.freeze()
    started, columns = time.monotonic(), (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("Answering", total=total, completed=total - len(tasks))

        async def work() -> Counter[str]:
            names = args.served_model_name or [args.model]
            job = Job(
                loaded.start(), loaded.processor, names, results, lambda: progress.advance(bar)
            )
            await job.run(tasks)
            return job.counts

        return uvloop.run(work()), time.monotonic() - started
