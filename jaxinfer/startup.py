"""From a model's name and the engine's settings to a ready engine."""

import logging
import multiprocessing
import operator
import random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jaxinfer.config.options import EngineOptions
from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.engine.core import EngineCore
from jaxinfer.engine.router import DataParallelRouter
from jaxinfer.engine.spec_decode.draft_model import Draft
from jaxinfer.engine.spec_decode.engine import Speculator
from jaxinfer.engine.spec_decode.ngram import Lookup
from jaxinfer.errors import RequestError, StartupError
from jaxinfer.executor.device import Runner
from jaxinfer.executor.startup import start_runners
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat.renderer import load_renderer
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.platform.cluster import Cluster
from jaxinfer.platform.devices import configure_jax
from jaxinfer.platform.profiling import Profiler
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer_convert.locate import open_model
from jaxinfer_convert.store import Checkpoint

logger = logging.getLogger(__name__)


def load_engine(
    model: str, options: EngineOptions, cluster: Cluster | None = None
) -> tuple[DataParallelRouter, InputProcessor]:
    configure_jax(options.gpu_memory_utilization)
    opener = _open_elsewhere if cluster else open_model
    checkpoint, draft = opener(model, options.revision, options.download_path), None
    if (speculation := options.speculation) and speculation.model:
        draft = opener(speculation.model, speculation.revision, options.download_path)
    if cluster:
        cluster.join()
    return start_engine(checkpoint, options, draft)


def start_engine(
    checkpoint: Checkpoint, options: EngineOptions, draft: Checkpoint | None = None
) -> tuple[DataParallelRouter, InputProcessor]:
    """Whatever can be refused without the device is checked first."""
    tokenizer = load_tokenizer(checkpoint.assets)
    renderer = load_renderer(checkpoint.assets, checkpoint.spec.vision, tokenizer, options)
    defaults = _sampling_defaults(checkpoint, options)
    profiler = Profiler(options.profile) if options.profile else None
    vocab_size = min(checkpoint.spec.vocab_size, len(tokenizer.token_bytes))
    if draft:
        _check_same_tokens(tokenizer, load_tokenizer(draft.assets))

    runners = start_runners(checkpoint, options, vocab_size, draft)
    seeds = random.Random(options.seed)  # shared, so that replicas do not repeat each other
    engines = [
        EngineCore(
            own,
            _scheduler(own, options),
            tokenizer,
            vocab_size,
            seeds,
            _speculator(options, *drafts),
        )
        for own, *drafts in runners
    ]
    eos_ids = {*checkpoint.eos_token_ids}
    if (named := tokenizer.named_tokens.get("eos_token")) in tokenizer.control_ids:
        eos_ids.add(tokenizer.control_ids[named])
    usable_eos_ids = frozenset(token for token in eos_ids if token < vocab_size)
    length = engines[0].runner.sizes.max_length
    processor = InputProcessor(tokenizer, renderer, vocab_size, length, usable_eos_ids, defaults)
    return DataParallelRouter(
        engines, [runner for own in runners for runner in own], profiler
    ), processor


def _sampling_defaults(checkpoint: Checkpoint, options: EngineOptions) -> dict[str, Any]:
    defaults = checkpoint.generation if options.generation_config == "auto" else {}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(
            f"In the model's generation_config.json, {error} Use --generation-config vllm."
        ) from None
    if defaults:
        logger.info("Sampling defaults from the model's generation config: %s", defaults)
    return defaults


def _check_same_tokens(own: Tokenizer, draft: Tokenizer) -> None:
    """Models of one family differ in a few added tokens, which only costs a guess."""
    same = sum(map(operator.eq, own.token_bytes, draft.token_bytes))
    if same < 0.9 * len(own.token_bytes):
        raise StartupError(
            f"The draft model shares only {same} of the model's {len(own.token_bytes)} tokens. "
            "Use a draft with the same tokenizer, or the method `ngram`."
        )


def _scheduler(runner: Runner, options: EngineOptions) -> Scheduler:
    sizes, caching = runner.sizes, options.enable_prefix_caching
    return Scheduler(sizes.pages, runner.page_size, sizes.slots, sizes.token_buckets[-1], caching)


def _speculator(options: EngineOptions, draft: Runner | None = None) -> Speculator | None:
    if not (speculation := options.speculation):
        return None
    if draft:
        return Speculator(Draft(draft, _scheduler(draft, options)), speculation)
    lookup = Lookup(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    return Speculator(lookup, speculation)


def _open_elsewhere(model: str, revision: str | None, download_dir: Path | None) -> Checkpoint:
    """Converting starts JAX, after which this process could no longer join the other hosts."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as pool:
        path = pool.submit(_converted, model, revision, download_dir).result()
    return open_model(path)


def _converted(model: str, revision: str | None, download_dir: Path | None) -> str:
    jax.config.update("jax_platforms", "cpu")
    return str(open_model(model, revision, download_dir).path)
