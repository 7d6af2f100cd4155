"""The engine's options as users give them: every command's flags, and the keywords of `LLM`."""

import argparse
import logging
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from pathlib import Path
from typing import Any

from jaxinfer.config import overrides, synonyms
from jaxinfer.config.images import ImageConfig, image_limit, pixel_bounds
from jaxinfer.config.json_option import JsonOption
from jaxinfer.config.lora import LoraConfig, parse_modules
from jaxinfer.config.pooling import PoolerOverrides
from jaxinfer.config.quantization import QUANTIZATIONS
from jaxinfer.config.sampling_params import DEFAULT_MAX_LOGPROBS
from jaxinfer.config.speculative import SpeculativeConfig, speculative_settings
from jaxinfer.errors import Refusals, StartupError

logger = logging.getLogger(__name__)

MODEL_HELP = "a hub id, a Hugging Face folder, a GGUF file, REPO:QUANT or a converted checkpoint"
TOOL_CALL_PARSERS = (
    "auto",
    "deepseek_v3",
    "deepseek_v31",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "granite4",
    "hermes",
    "kimi_k2",
    "lfm2",
    "llama3_json",
    "minimax_m2",
    "mistral",
    "nemotron_json",
    "openai",
    "qwen3_coder",
    "qwen3_xml",
)
REASONING_PARSERS = (
    "auto",
    "none",
    "deepseek_r1",
    "deepseek_v3",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "kimi_k2",
    "minimax_m2",
    "mistral",
    "nemotron_v3",
    "openai_gptoss",
    "qwen3",
)


def token_count(text: str) -> int | None:
    """A count as vLLM reads it: 8000, 8k (8,000), 8K (8,192), or `auto` for the default."""
    if text.lower() in ("auto", "-1"):
        return None
    scales = {"k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmKM])", text):
        return int(float(match[1]) * scales[match[2]])
    return int(text)


_PLAIN_FORMS = {
    "limit_mm_per_prompt": image_limit,
    "mm_processor_kwargs": pixel_bounds,
    "speculative_config": speculative_settings,
}


def _option(default: Any, description: str, *aliases: str, **argument: Any) -> Any:
    return field(default=default, metadata={"aliases": aliases, "help": description, **argument})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    revision: str | None = _option(None, "a branch, tag or commit of a hub model")
    download_dir: str | Path | None = _option(None, "where downloads and checkpoints are kept")
    tokenizer: str | Path | None = _option(
        None, "a folder or hub id, whose tokenizer and chat template replace the model's"
    )
    tokenizer_revision: str | None = _option(None, "a branch, tag or commit of the tokenizer")
    hf_overrides: JsonOption = _option(
        None, "values in place of those in the model's config.json", metavar="JSON"
    )
    rope_scaling: JsonOption = _option(None, "the same as in --hf-overrides", metavar="JSON")
    rope_theta: float | None = _option(None, "the same as in --hf-overrides", type=float)
    runner: str = _option(
        "auto",
        "whether the model generates, or embeds and scores; auto asks its files",
        choices=("auto", "generate", "pooling"),
    )
    convert: str = _option(
        "auto", "embed is --runner pooling, as in vLLM", choices=("auto", "none", "embed")
    )
    pooler_config: JsonOption = _option(
        None, "pooling_type and use_activation, in place of the model's own", metavar="JSON"
    )
    chat_template: str | None = _option(None, "a Jinja file, a template's text, or `chatml`")
    default_chat_template_kwargs: JsonOption = _option(
        None, "variables for the chat template, unless a request sets them", metavar="JSON"
    )
    generation_config: str | Path = _option(
        "auto",
        "sampling defaults: the model's, neutral ones, or those of a folder",
        metavar="auto|vllm|DIR",
    )
    override_generation_config: JsonOption = _option(
        None, "sampling defaults on top of those; max_new_tokens is also a limit", metavar="JSON"
    )
    seed: int | None = _option(None, "seeds the requests that bring no seed", type=int)
    logprobs_mode: str = _option(
        "raw_logprobs",
        "what `logprobs` holds; processed values follow penalties, temperature and truncation",
        choices=("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"),
    )
    max_logprobs: int = _option(
        DEFAULT_MAX_LOGPROBS, "the most `logprobs` that a request may ask for; -1 is all", type=int
    )
    load_format: str = _option(
        "auto",
        "dummy makes random weights, and reads none",
        choices=("auto", "safetensors", "gguf", "dummy"),
    )
    dtype: str = _option(
        "auto",
        "the type of weights and KV cache; auto is bfloat16, but keeps float32 except on a GPU",
        choices=("auto", "bfloat16", "float32"),
    )
    quantization: str | None = _option(
        None,
        "hold the large matrices in 8 bits or 4; published formats need no flag, but may be named",
        "-q",
        choices=QUANTIZATIONS,
    )
    quantize_activations: bool = _option(
        True,
        "round the inputs of quantized weights to 8 bits, where that is faster",
        action=argparse.BooleanOptionalAction,
    )
    kv_cache_dtype: str = _option(
        "auto",
        "the type of the KV cache; auto follows --dtype",
        choices=("auto", "fp8", "fp8_e4m3"),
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
        None, "tokens in a KV block; 16 on a CPU, 64 on a GPU, 128 on a TPU", type=int
    )
    num_blocks: int | None = _option(
        None,
        "the KV cache's size, in blocks",
        "--num-gpu-blocks-override",
        type=int,
    )
    gpu_memory_utilization: float = _option(
        0.9, "the share of each device's memory to use at most", type=float
    )
    tensor_parallel_size: int | None = _option(
        None, "devices to shard over; by default all", "-tp", type=int
    )
    data_parallel_size: int = _option(
        1, "copies of the model on this host, each on its own devices", "-dp", type=int
    )
    enable_expert_parallel: bool = _option(
        False,
        "give each device whole experts, and not a slice of each",
        "-ep",
        action=argparse.BooleanOptionalAction,
    )
    attention_backend: str = _option(
        "auto",
        "the kernels; xla is the portable path",
        choices=("auto", "cpu", "gpu", "tpu", "xla"),
    )
    enable_prefix_caching: bool = _option(
        True, "reuse the KV blocks of shared prefixes", action=argparse.BooleanOptionalAction
    )
    speculative_config: JsonOption = _option(
        None, "speculative decoding, by n-gram lookup or with a draft model", "-sc", metavar="JSON"
    )
    enable_lora: bool = _option(
        False, "serve LoRA adapters beside the model", action=argparse.BooleanOptionalAction
    )
    max_loras: int | None = _option(
        None, "adapters in one batch; by default those of --lora-modules, from 1 to 8", type=int
    )
    max_lora_rank: int | None = _option(
        None, "the largest rank of an adapter; by default 16", type=int
    )
    max_cpu_loras: int | None = _option(
        None, "unpinned adapters that the host keeps; by default 64", type=int
    )
    lora_modules: Sequence[str] | None = _option(
        None,
        "adapters to load at the start: a name, and a folder or hub id",
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
    )
    batch_invariant: bool | None = _option(
        None,
        "the same bits in any batch, at some cost in speed; the CPU's kernels always give that",
        action=argparse.BooleanOptionalAction,
    )
    tool_call_parser: str = _option(
        "auto", "how the model writes tool calls; auto asks the template", choices=TOOL_CALL_PARSERS
    )
    reasoning_parser: str = _option(
        "auto",
        "how the model marks its reasoning; auto asks the template",
        choices=REASONING_PARSERS,
    )
    allowed_media_domains: Sequence[str] | None = _option(
        None, "the hosts from which images may be fetched", nargs="+", metavar="HOST"
    )
    limit_mm_per_prompt: JsonOption = _option(
        None, 'images in a request, as {"image": 64}; 0 turns them off', metavar="JSON"
    )
    mm_processor_kwargs: JsonOption = _option(
        None, "the min_pixels and max_pixels to which images are resized", metavar="JSON"
    )
    language_model_only: bool = _option(
        False,
        "leave the vision tower out, and refuse images",
        action=argparse.BooleanOptionalAction,
    )
    allowed_special_tokens: Sequence[str] | None = _option(
        None, "special tokens that stay tokens in users' text", nargs="+", metavar="TOKEN"
    )
    scheduling_policy: str = _option(
        "fcfs", "whether requests may have a `priority`", choices=("fcfs", "priority")
    )
    enable_sleep_mode: bool = _option(
        False,
        "allow the engine to sleep, which frees the devices' memory",
        action=argparse.BooleanOptionalAction,
    )
    profile: str | Path | None = _option(
        None, "write a JAX trace of the first steps into this folder", metavar="DIR"
    )

    def __post_init__(self) -> None:
        """Each value takes its one spelling, so a copy of the options logs nothing again."""
        refusals = Refusals()
        for option in fields(self):
            given = getattr(self, option.name)
            object.__setattr__(self, option.name, option.default)  # for the checks after a fault
            with refusals.noting(as_one_line=True):
                object.__setattr__(self, option.name, _read(option, given))
        for check in (
            self._check_memory,
            self._check_domains,
            self._check_special_tokens,
            self._check_runner,
            lambda: self.speculative,
            lambda: self.lora,
            lambda: PoolerOverrides.parse(self.pooler_config),
            lambda: self.config_overrides,
            lambda: self.generation_folder,
            lambda: self.generation_overrides,
            lambda: self.template_variables,
        ):
            with refusals.noting(as_one_line=True):
                check()
        refusals.raise_any()

    def _check_memory(self) -> None:
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError("--gpu-memory-utilization must be above 0 and at most 1.")

    def _check_domains(self) -> None:
        if isinstance(self.allowed_media_domains, str) or any(
            "/" in name for name in self.allowed_media_domains or ()
        ):
            raise StartupError(
                "--allowed-media-domains takes a list of hosts, such as example.com."
            )

    def _check_special_tokens(self) -> None:
        if isinstance(self.allowed_special_tokens, str):
            raise StartupError("--allowed-special-tokens takes a list of tokens.")

    def _check_runner(self) -> None:
        if (self.runner, self.convert) == ("generate", "embed"):
            raise StartupError("--convert embed contradicts --runner generate. Leave one out.")

    def pools(self, by_default: bool) -> bool:
        if self.runner == "auto":
            return by_default or self.convert == "embed"
        return self.runner == "pooling"

    @property
    def lora(self) -> LoraConfig | None:
        if self.enable_lora:
            modules = parse_modules(self.lora_modules or ())
            slots = self.max_loras or min(len(modules), 8) or 1
            return LoraConfig(slots, self.max_lora_rank or 16, self.max_cpu_loras or 64)
        if self.lora_modules:
            raise StartupError("--lora-modules needs --enable-lora. Add that too.")
        return None

    @property
    def images(self) -> ImageConfig:
        limits, processor = self.limit_mm_per_prompt, self.mm_processor_kwargs
        return ImageConfig.parse(limits, processor, self.language_model_only)

    @property
    def speculative(self) -> SpeculativeConfig | None:
        config = self.speculative_config
        return None if config is None else SpeculativeConfig.parse(config)

    @property
    def config_overrides(self) -> dict[str, Any]:
        return overrides.config_overrides(self.hf_overrides, self.rope_scaling, self.rope_theta)

    @property
    def generation_folder(self) -> Path | None:
        return overrides.generation_folder(self.generation_config)

    @property
    def generation_overrides(self) -> dict[str, Any]:
        return overrides.generation_overrides(self.override_generation_config)

    @property
    def template_variables(self) -> dict[str, Any]:
        return overrides.template_variables(self.default_chat_template_kwargs)

    @property
    def num_devices(self) -> int | None:
        """None is all."""
        return self.tensor_parallel_size and self.tensor_parallel_size * self.data_parallel_size

    @property
    def is_batch_invariant(self) -> bool:
        if self.batch_invariant is None:
            return os.environ.get("VLLM_BATCH_INVARIANT") == "1"
        return self.batch_invariant

    @property
    def download_path(self) -> Path | None:
        return Path(self.download_dir).expanduser() if self.download_dir else None

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("engine")
        for option in fields(cls):
            argument = dict(option.metadata)
            names = flag(option.name), *argument.pop("aliases")
            argument.pop("type", None)  # argparse would stop at the first fault
            if choices := argument.pop("choices", None):
                argument["metavar"] = "|".join(choices)
            group.add_argument(*names, default=option.default, **argument)

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "EngineOptions":
        return cls(**{option.name: getattr(args, option.name) for option in fields(cls)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _read(option: Field[Any], given: Any) -> Any:
    """As in vLLM, `None` and the empty string leave an option unset."""
    choices = option.metadata.get("choices", ())
    is_unset = given in ("", "None") if isinstance(given, str) else given is None
    if is_unset and not (given == "None" and "none" in choices):
        return option.default
    if choices:
        return _read_choice(option.name, str(given), choices)
    if "type" in option.metadata:
        return _read_number(option, given)
    if option.name == "lora_modules" and not isinstance(given, str):
        return [module for module in given if module not in ("", "None")] or None
    return _PLAIN_FORMS[option.name](given) if option.name in _PLAIN_FORMS else given


def _read_choice(name: str, given: str, choices: tuple[str, ...]) -> str:
    if given.lower() in choices:
        return given.lower()
    if not (synonym := synonyms.find_synonym(name, given.lower())):
        shown = given if given.isprintable() else ascii(given)
        refusal = f"{flag(name)} {shown:.200} is not supported. Use {' or '.join(choices)}."
        raise StartupError(f"{refusal} {synonyms.ADVICE.get(name, '')}".rstrip())
    if synonym.note:
        logger.warning("%s %s is taken as %s: %s", flag(name), given, synonym.value, synonym.note)
    return synonym.value


def _read_number(option: Field[Any], given: Any) -> Any:
    name, kind = option.name, option.metadata["type"]
    if isinstance(given, str) or (kind is token_count and given == -1):
        with suppress(ValueError, OverflowError):
            given = kind(str(given).strip())
    if kind is float:
        if not (isinstance(given, Real) and math.isfinite(given)):
            raise StartupError(f"{flag(name)} must be a number.")
    elif name == "seed":
        if isinstance(given, str):
            raise StartupError("--seed must be a whole number.")
    elif given is not None:
        least = {"max_model_len": 2, "max_logprobs": -1}.get(name, 1)
        if type(given) is not int or given < least:
            raise StartupError(f"{flag(name)} must be a whole number, {least} or more.")
    return given
