"""A run's figures, under the names and definitions of `vllm bench serve`, and their caveats."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxinfer_server.bench.load import Load, Reply
from jaxinfer_server.openai_client import ServerError

LATENCIES = {
    "ttft": "Time to first token (TTFT)",
    "tpot": "Time per output token (TPOT)",
    "itl": "Inter-token latency (ITL)",
    "e2el": "End-to-end latency",
}
PERCENTILES = (50, 90, 99)
SHOWN_REASONS = 10

Result = dict[str, Any]  # as it is saved; a figure that was not measured is None


def summarize(load: Load, settings: Result) -> Result:
    """Only whole replies count, though the duration covers the failures too."""
    usages = [reply.usage for reply in load.replies if reply.usage]
    inputs = outputs = total = cached = None
    if usages and len(usages) == len(load.replies):
        inputs = sum(usage.prompt_tokens for usage in usages)
        outputs = sum(usage.completion_tokens for usage in usages)
        total = inputs + outputs
    # Some servers leave the field out where it would be 0.
    if known := [usage.cached_tokens for usage in usages if usage.cached_tokens is not None]:
        cached = sum(known)
    result = settings | {
        "duration": load.seconds,
        "completed": len(load.replies),
        "failed": len(load.failures),
        "unfinished": settings["num_prompts"] - load.ended,
        "max_concurrent_requests": load.most_open,
        "total_input_tokens": inputs,
        "total_cached_tokens": cached,
        "total_output_tokens": outputs,
        "request_throughput": len(load.replies) / load.seconds,
        "output_throughput": outputs and outputs / load.seconds,
        "total_token_throughput": total and total / load.seconds,
    }
    for name, seconds in _latencies(load.replies).items():
        result[f"mean_{name}_ms"] = 1e3 * float(np.mean(seconds)) if len(seconds) else None
        for rank in PERCENTILES:
            value = 1e3 * float(np.percentile(seconds, rank)) if len(seconds) else None
            result[f"p{rank}_{name}_ms"] = value
        result[f"median_{name}_ms"] = result[f"p50_{name}_ms"]
    return result | {"failures": _by_reason(load.failures), "notes": list(_notes(load, result))}


def _latencies(replies: list[Reply]) -> dict[str, Any]:
    return {
        "ttft": [reply.token_times[0] for reply in replies],
        "tpot": [
            (reply.end - reply.token_times[0]) / (reply.usage.completion_tokens - 1)
            for reply in replies
            if reply.usage and reply.usage.completion_tokens > 1
        ],
        "itl": np.concatenate([[], *(np.diff(reply.token_times) for reply in replies)]),
        "e2el": [reply.end for reply in replies],
    }


def _by_reason(failures: list[ServerError]) -> list[Result]:
    """The commonest first. Messages that differ only in their counts and ids are one reason."""
    groups = defaultdict(list)
    for error in failures:
        groups[error.status, error.code, re.sub(r"\S*\d\S*", "", str(error))].append(error)
    return [
        {"count": 1 + len(rest), "status": first.status, "code": first.code, "message": str(first)}
        for first, *rest in sorted(groups.values(), key=len, reverse=True)
    ]


def _notes(load: Load, result: Result) -> Iterator[str]:
    """Whatever makes the figures mean something other than what was asked for."""
    if result["unfinished"]:
        yield (
            f"Interrupted, with {result['unfinished']} requests open or not yet sent. Only whole "
            "replies count, so the throughput is too low and the slowest replies are missing."
        )
    if load.held_back and result["request_rate"]:
        yield (
            f"--max-concurrency held back {load.held_back} requests, so the rate was not kept. "
            "Their wait is in no latency."
        )
    if load.cpu_seconds > max(0.8 * load.seconds, 1):
        yield "This client used a whole core, so it may be the limit. Run several with less load."
    if uncounted := sum(not reply.usage for reply in load.replies):
        yield (
            f"The server gave no usage for {uncounted} replies, so the token counts and rates are "
            "unknown, and those replies have no TPOT."
        )
    elif load.replies:
        yield from _token_notes(load.replies, result)


def _token_notes(replies: list[Reply], result: Result) -> Iterator[str]:
    inputs, outputs = result["total_input_tokens"], result["total_output_tokens"]
    extra = [reply.usage.completion_tokens - reply.asked_tokens for reply in replies if reply.usage]
    if short := sum(count < 0 for count in extra):
        cure = "The server did not obey ignore_eos" if result["ignore_eos"] else "See --ignore-eos"
        yield (
            f"{short} replies were shorter than asked, and the mean was "
            f"{outputs / len(replies):.1f} tokens. {cure}. Compare only runs with like lengths."
        )
    if long := sum(count > 0 for count in extra):
        yield f"{long} replies were longer than asked. The server did not obey the limit."
    if (asked := result["input_len"]) and abs(inputs / len(replies) - asked) > 0.1 * asked:
        yield (
            f"The server counted {inputs / len(replies):.1f} tokens in a prompt of {asked} words, "
            "with its own tokenizer and template. Adjust --input-len if that matters."
        )
    if inputs and (share := (result["total_cached_tokens"] or 0) / inputs) > 0.1:
        yield f"{share:.0%} of the input came from the prefix cache, and counts in total tokens/s."
    if (size := outputs / sum(len(reply.token_times) for reply in replies)) > 1.5:
        yield (
            f"An event carried {size:.1f} tokens on average. ITL is the time between events, and "
            "a server that holds text back has a longer TTFT and a shorter TPOT."
        )


def table(result: Result) -> str:
    totals = {
        "Completed requests": result["completed"],
        "Failed requests": result["failed"],
        "Most open at once": result["max_concurrent_requests"],
        "Duration (s)": result["duration"],
        "Input tokens": result["total_input_tokens"],
        "  from the prefix cache": result["total_cached_tokens"],
        "Output tokens": result["total_output_tokens"],
        "Requests/s": result["request_throughput"],
        "Output tokens/s": result["output_throughput"],
        "Total tokens/s": result["total_token_throughput"],
    }
    columns = ["mean", *(f"p{rank}" for rank in PERCENTILES)]
    lines = [_row(label, [value]) for label, value in totals.items()]
    lines += ["", _row("Milliseconds", columns)]
    for name, label in LATENCIES.items():
        lines.append(_row(label, [result[f"{column}_{name}_ms"] for column in columns]))
    failures, rarer = result["failures"][:SHOWN_REASONS], result["failures"][SHOWN_REASONS:]
    remarks = [f"{failure['count']} failed: {failure['message']}" for failure in failures]
    if rarer:
        remarks.append(f"{sum(failure['count'] for failure in rarer)} failed for other reasons.")
    remarks += [f"Note: {note}" for note in result["notes"]]
    return "\n".join([*lines, "", *remarks]).rstrip()


def _row(label: str, values: list[Any]) -> str:
    cells = ("unknown" if v is None else f"{v:.2f}" if isinstance(v, float) else v for v in values)
    return f"{label:<29}" + "".join(f" {cell:>11}" for cell in cells)
