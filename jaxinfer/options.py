"""The engine's settings: the flags of every command, and the keywords of `LLM`."""

import argparse
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from jaxinfer.errors import StartupError

MODEL_HELP = "a hub id, a Hugging Face folder or a converted checkpoint"


def token_count(text: str) -> int | None:
    """A count as vLLM reads it: 8000, 8k (8,000), 8K (8,192), or `auto` for the default."""
    if text in ("auto", "-1"):
        return None
    scales = {"k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmKM])", text):
        return int(float(match[1]) * scales[match[2]])
    return int(text)


def _option(default: Any, description: str, *aliases: str, **argument: Any) -> Any:
    return field(default=default, metadata={"aliases": aliases, "help": description, **argument})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    revision: str | None = _option(None, "a branch, tag or commit of a hub model")
    download_dir: str | Path | None = _option(None, "where downloads and checkpoints are kept")
    chat_template: str | None = _option(None, "a Jinja file, a template's text, or `chatml`")
    generation_config: str = _option(
        "auto", "sampling defaults: the model's, or neutral ones", choices=("auto", "vllm")
    )
    seed: int | None = _option(None, "seeds the requests that bring no seed", type=int)
    dtype: str = _option(
        "auto",
        "the type of weights and KV cache; auto is bfloat16 unless the weights are float32",
        choices=("auto", "bfloat16", "float32"),
    )
    max_model_len: int | None = _option(
        None, "tokens of prompt and reply; by default the model's context", type=token_count
    )
    max_num_seqs: int | None = _option(
        None, "replies generated at once; 64 on a CPU, else 256", type=int
    )
    max_num_batched_tokens: int | None = _option(
        None, "tokens in one step; 512 on a CPU, else 2048", type=token_count
    )
    block_size: int | None = _option(
        None, "tokens in a KV page; 16 on a CPU, 64 on a GPU, 128 on a TPU", type=int
    )
    num_blocks: int | None = _option(
        None, "usable pages in the KV cache", "--num-gpu-blocks-override", type=int
    )
    gpu_memory_utilization: float = _option(
        0.9, "the share of each device's memory to use at most", type=float
    )
    tensor_parallel_size: int | None = _option(
        None, "devices to shard over; by default all that the model can use", "-tp", type=int
    )
    data_parallel_size: int = _option(
        1, "copies of the model on this host, each on its own devices", "-dp", type=int
    )
    attention_backend: str = _option(
        "auto",
        "the kernels; xla is the portable path",
        choices=("auto", "cpu", "gpu", "tpu", "xla"),
    )
    enable_prefix_caching: bool = _option(
        True, "reuse the KV pages of shared prefixes", action=argparse.BooleanOptionalAction
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata.get("choices")
            if choices and value not in choices:
                raise StartupError(
                    f"{flag(option.name)} {value} is not supported. Use {' or '.join(choices)}."
                )
            is_count = option.metadata.get("type") in (int, token_count) and option.name != "seed"
            least = 2 if option.name == "max_model_len" else 1
            if is_count and value is not None and (type(value) is not int or value < least):
                raise StartupError(f"{flag(option.name)} must be a whole number, {least} or more.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError("--gpu-memory-utilization must be above 0 and at most 1.")

    @property
    def download_path(self) -> Path | None:
        return Path(self.download_dir).expanduser() if self.download_dir else None

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("engine")
        for option in fields(cls):
            argument = dict(option.metadata)
            names = flag(option.name), *argument.pop("aliases")
            if choices := argument.pop("choices", None):  # checked above, with a better message
                argument["metavar"] = "|".join(choices)
            group.add_argument(*names, default=option.default, **argument)

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "EngineOptions":
        return cls(**{option.name: getattr(args, option.name) for option in fields(cls)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
