"""From a model's name and the engine's settings to a ready engine."""

import logging
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import jax

from jaxinfer.engine import Engine
from jaxinfer.errors import RequestError, StartupError
from jaxinfer.intake import Intake
from jaxinfer.options import EngineOptions
from jaxinfer.replicas import Replicas
from jaxinfer.runtime.devices import configure_jax
from jaxinfer.runtime.hosts import Cluster
from jaxinfer.runtime.startup import start_runners
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.text.assets import load_chat_template, load_tokenizer
from jaxinfer_convert.locate import open_model
from jaxinfer_convert.store import Checkpoint

logger = logging.getLogger(__name__)


def load_engine(
    model: str, options: EngineOptions, cluster: Cluster | None = None
) -> tuple[Replicas, Intake]:
    configure_jax(options.gpu_memory_utilization)
    if cluster is None:
        return start_engine(open_model(model, options.revision, options.download_path), options)
    checkpoint = _open_elsewhere(model, options)
    cluster.join()
    return start_engine(checkpoint, options)


def start_engine(checkpoint: Checkpoint, options: EngineOptions) -> tuple[Replicas, Intake]:
    tokenizer = load_tokenizer(checkpoint.assets)
    template = load_chat_template(checkpoint.assets, options.chat_template, tokenizer)
    if template is None:
        logger.warning("The model has no chat template: chat needs one from --chat-template")
    vocab_size = min(checkpoint.spec.vocab_size, len(tokenizer.token_bytes))
    eos_ids = {*checkpoint.eos_token_ids}
    if (named := tokenizer.named_tokens.get("eos_token")) in tokenizer.control_ids:
        eos_ids.add(tokenizer.control_ids[named])
    defaults = checkpoint.generation if options.generation_config == "auto" else {}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(
            f"In the model's generation_config.json, {error} Use --generation-config vllm."
        ) from None
    if defaults:
        logger.info("Sampling defaults from the model's generation config: %s", defaults)

    engines = []
    seeds = random.Random(options.seed)  # shared, so that replicas do not repeat each other
    for runner in start_runners(checkpoint, options, vocab_size):
        sizes = runner.sizes
        scheduler = Scheduler(
            sizes.pages,
            runner.page_size,
            sizes.slots,
            sizes.token_buckets[-1],
            options.enable_prefix_caching,
        )
        engines.append(Engine(runner, scheduler, tokenizer, vocab_size, seeds))
    usable_eos_ids = frozenset(token for token in eos_ids if token < vocab_size)
    intake = Intake(tokenizer, template, vocab_size, sizes.max_length, usable_eos_ids, defaults)
    return Replicas(engines), intake


def _open_elsewhere(model: str, options: EngineOptions) -> Checkpoint:
    """Converting starts JAX, after which this process could no longer join the other hosts."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as pool:
        path = pool.submit(_converted, model, options).result()
    return open_model(path)


def _converted(model: str, options: EngineOptions) -> str:
    jax.config.update("jax_platforms", "cpu")
    return str(open_model(model, options.revision, options.download_path).path)
