"""From a model's name and the engine's options to a running engine."""

import gc
import hashlib
import logging
import multiprocessing
import random
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxinfer import __version__
from jaxinfer.config.lora import parse_modules
from jaxinfer.config.options import EngineOptions, flag
from jaxinfer.config.pooling import PoolerConfig
from jaxinfer.config.resolved import EngineConfig, resolve
from jaxinfer.engine.client import EngineClient
from jaxinfer.engine.control import EngineControl
from jaxinfer.engine.factory import create_engine
from jaxinfer.engine.mask_gate import PATIENCE_SECONDS
from jaxinfer.engine.router import DataParallelRouter
from jaxinfer.engine.task_factory import TaskFactory
from jaxinfer.errors import RequestError, StartupError
from jaxinfer.executor import multihost
from jaxinfer.executor.interface import Executor
from jaxinfer.executor.startup import start_executors
from jaxinfer.frontend.adapters import AdapterReader, AdapterRegistry
from jaxinfer.frontend.assets import load_tokenizer
from jaxinfer.frontend.chat.renderer import ChatRenderer, load_renderer
from jaxinfer.frontend.generation_config import added_eos_ids, request_defaults
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.multimodal.settings import missing_for_images
from jaxinfer.frontend.tokenizers import fit
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.model.new_weights import NewWeights
from jaxinfer.platform import cluster, devices
from jaxinfer.platform.profiling import Profiler
from jaxinfer.platform.settings import own_settings
from jaxinfer_convert import generation
from jaxinfer_convert.dummy import open_dummy
from jaxinfer_convert.errors import DamagedCheckpoint
from jaxinfer_convert.finding import find_tokenizer
from jaxinfer_convert.locate import discard, open_model
from jaxinfer_convert.overrides import NO_OVERRIDES, Overrides, effects
from jaxinfer_convert.pooling import StatedPooling, is_embedding_model, read_pooling
from jaxinfer_convert.progress import phase
from jaxinfer_convert.spec import VisionSpec
from jaxinfer_convert.store import Checkpoint
from jaxinfer_convert.update import WeightNames

logger = logging.getLogger(__name__)

# Hosts may find the same model in different places, and only the leader takes requests.
_HOST_LOCAL_OPTIONS = (
    "download_dir",
    "revision",
    "tokenizer",
    "tokenizer_revision",
    "profile",
    "allowed_media_domains",
)


class LoadedModel(NamedTuple):
    """On the device and warmed up, with no loop running yet."""

    config: EngineConfig
    processor: InputProcessor
    executors: Sequence[Sequence[Executor]]  # for each replica: the model's, then any draft's
    profiler: Profiler | None
    weight_names: WeightNames
    devices: Sequence[Any]

    def start(self, followers: multihost.Followers | None = None) -> EngineClient:
        return EngineClient(self.router(followers), own_settings)

    def control(self, followers: multihost.Followers | None = None) -> EngineControl:
        """It starts the engine."""
        return EngineControl(
            client=self.start(followers),
            new_weights=partial(NewWeights, names=self.weight_names),
            text_slots=self.weight_names.text_slots,
            may_sleep=self.config.may_sleep,
            is_mirrored=cluster.spans_hosts(self.devices) and not followers,
        )

    def router(self, followers: multihost.Followers | None = None) -> DataParallelRouter:
        config, replicas = self.config, self.executors
        if followers:  # several hosts have one replica
            replicas = [followers.lead(replicas[0])]
        # With no leader, each host runs the engine, and all must draw and plan alike.
        is_mirrored = cluster.spans_hosts(self.devices) and not followers
        seed = secrets.randbits(64) if config.seed is None else config.seed
        with own_settings():
            seed = cluster.gather(seed, self.devices)[0] if is_mirrored else seed
        tasks = TaskFactory(
            tokenizer=self.processor.tokenizer,
            vocab_size=self.processor.vocab_size,
            padded_vocab=replicas[0][0].info.padded_vocab,
            seeds=random.Random(seed),  # shared, so that replicas do not repeat each other
            mask_patience=None if is_mirrored else PATIENCE_SECONDS,
        )
        engines = [
            create_engine(config.scheduler, config.speculative, tasks, *executors)
            for executors in replicas
        ]
        return DataParallelRouter(engines, self.profiler)


def load_model(
    model: str, options: EngineOptions, hosts: cluster.Cluster | None = None
) -> LoadedModel:
    """In a process of our own, which it sets up."""
    devices.configure_jax(options.gpu_memory_utilization, options.num_devices)
    return _load(model, options, hosts, place=None)


def load_beside_caller(
    model: str, options: EngineOptions, chosen: Sequence[Any] | None, may_span_hosts: bool
) -> LoadedModel:
    """In a program that may use JAX too: on the `chosen` devices, or else on all."""
    devices.start_jax(options.gpu_memory_utilization, options.num_devices)
    if chosen is None:
        devices.refuse_idle_accelerator()
    place = devices.Place(chosen or jax.devices(), is_shared=True)
    if cluster.spans_hosts(place.devices) and not may_span_hosts:
        raise StartupError(
            "These devices are on several hosts, which would not get concurrent requests in the "
            "same steps. Give each host devices=jax.local_devices(), or use LLM."
        )
    with own_settings():
        return _load(model, options, None, place)


def _load(
    model: str, options: EngineOptions, hosts: cluster.Cluster | None, place: devices.Place | None
) -> LoadedModel:
    opener: Callable[..., Checkpoint] = _open_in_subprocess if hosts else open_model
    if options.load_format == "dummy":
        opener = open_dummy
    overrides, downloads = model_overrides(model, options), options.download_path
    models = [(model, options.revision, downloads, options.quantization == "int4", overrides)]
    if (speculative := options.speculative) and speculative.model:
        as_int4 = speculative.quantization == "int4"
        models.append((speculative.model, speculative.revision, downloads, as_int4, NO_OVERRIDES))
    checkpoints = [opener(*each) for each in models]
    if hosts:
        hosts.join()
    rebuilt = set()
    while True:  # a damaged cache entry is converted again, once
        try:
            return load_checkpoints(checkpoints, options, place, overrides)
        except DamagedCheckpoint as damage:
            index = [each.path for each in checkpoints].index(damage.path)
            if index in rebuilt or not discard(models[index][0], damage):
                raise
            if hosts and not damage.found_by_all_hosts:  # the others cannot begin again
                raise StartupError(
                    f"{damage.path} is damaged: {damage.cause}. The next start converts it again."
                ) from None
            rebuilt.add(index)
        gc.collect()  # the weights that were loaded
        checkpoints = [opener(*each) for each in models]


def model_overrides(model: str, options: EngineOptions) -> Overrides:
    name, revision = str(options.tokenizer or model), options.tokenizer_revision
    if name == model and revision in (None, options.revision):
        return Overrides(options.config_overrides)
    folder = find_tokenizer(name, revision, options.download_path)
    load_tokenizer(folder)  # which refuses before the model is fetched
    return Overrides(options.config_overrides, folder)


def load_checkpoints(
    checkpoints: list[Checkpoint],
    options: EngineOptions,
    place: devices.Place | None = None,
    overrides: Overrides = NO_OVERRIDES,
) -> LoadedModel:
    """The model's, then any draft model's. Every cheap check comes before the weights load."""
    checkpoint, draft = checkpoints[0], checkpoints[1] if len(checkpoints) > 1 else None
    tokenizer = load_tokenizer(overrides.tokenizer or checkpoint.assets)
    vocab_size = min(checkpoint.spec.vocab_size, len(tokenizer.token_bytes))
    if place is None:
        devices.refuse_idle_accelerator()
        place = devices.Place(jax.devices())
    _require_same_on_all_hosts(checkpoints, vocab_size, options, place)
    hardware = devices.describe_hardware(place.devices)
    pooling = _stated_pooling(checkpoint, options)
    if not (vision := None if pooling else _usable_tower(checkpoint, tokenizer)):
        options = replace(options, language_model_only=True)
    config = resolve(options, checkpoint.spec, hardware, draft.spec if draft else None, pooling)
    renderer = (
        ChatRenderer(tokenizer)
        if pooling
        else load_renderer(
            checkpoint.assets, vision, tokenizer, config.frontend, overrides.tokenizer
        )
    )
    if overrides.tokenizer:
        own, rows = load_tokenizer(checkpoint.assets), checkpoint.spec.vocab_size
        templates = renderer.template.sources if renderer.template else ()
        fit.check_replacement(own, tokenizer, rows, templates)
    sampling = config.frontend.generation
    if sampling.folder:
        generation.warn_of_unused(sampling.folder, checkpoint.spec)
    defaults = request_defaults(checkpoint.assets, checkpoint.manifest.generation, sampling)
    eos_ids = {*checkpoint.manifest.eos_token_ids, *added_eos_ids(sampling, vocab_size)}
    if overrides.tokenizer:
        eos_ids.update(generation.read_eos_ids(overrides.tokenizer, vocab_size))
    if pooler := config.model.pooler:
        _log_pooler(pooler)
    profiler = Profiler(config.profile_dir) if config.profile_dir else None
    if draft:
        fit.check_draft(tokenizer, load_tokenizer(draft.assets))
    names = WeightNames(checkpoint.spec, checkpoint.assets, overrides.config)
    adapters = _load_adapters(options, config, names, renderer)

    executors = start_executors(config, checkpoints, vocab_size, place)
    eos_ids |= renderer.chat_format.end_ids if renderer.chat_format else set()
    if (named := tokenizer.named_tokens.get("eos_token")) in tokenizer.control_ids:
        eos_ids.add(tokenizer.control_ids[named])
    processor = InputProcessor(
        tokenizer=tokenizer,
        renderer=renderer,
        vocab_size=vocab_size,
        max_model_len=executors[0][0].info.max_model_len,
        eos_ids=frozenset(token for token in eos_ids if token < vocab_size),
        defaults=defaults,
        takes_priorities=config.frontend.takes_priorities,
        logprobs=config.scheduler.logprobs,
        adapters=adapters,
        pooler=config.model.pooler,
    )
    return LoadedModel(config, processor, executors, profiler, names, place.devices)


def _stated_pooling(checkpoint: Checkpoint, options: EngineOptions) -> StatedPooling | None:
    spec, assets = checkpoint.spec, checkpoint.assets
    if not options.pools(by_default=not spec.has_head or is_embedding_model(assets)):
        return None
    return read_pooling(assets, is_cross_encoder=bool(spec.encoder and spec.encoder.scores))


def _log_pooler(pooler: PoolerConfig) -> None:
    activates = pooler.defaults.use_activation
    if pooler.scores:
        logger.info("A cross-encoder, whose scores are %s", "sigmoids" if activates else "logits")
    else:
        how = "normalized" if activates else "not normalized"
        logger.info("An embedding model, with %s pooling, %s", pooler.pooling_type, how)


def _load_adapters(
    options: EngineOptions, config: EngineConfig, names: WeightNames, renderer: ChatRenderer
) -> AdapterRegistry:
    if not (lora := config.model.lora):
        return AdapterRegistry()
    template = renderer.template.source if renderer.template else None
    dtype = config.model.kernels.dtype
    reader = AdapterReader(names, dtype, lora.max_rank, options.download_path, template)
    adapters = AdapterRegistry(reader, lora.slots, lora.max_on_host)
    for name, path in parse_modules(options.lora_modules or ()).items():
        try:
            adapters.load(name, name, path, is_pinned=True)
        except RequestError as error:
            raise StartupError(str(error)) from None
    return adapters


def _usable_tower(checkpoint: Checkpoint, tokenizer: Tokenizer) -> VisionSpec | None:
    """Qwen3.5 is often tuned for text and saved with its tower, but with no processor."""
    vision = checkpoint.spec.vision
    if (
        vision
        and vision.native
        and (why := missing_for_images(checkpoint.assets, vision, tokenizer))
    ):
        logger.warning("Only text is served. %s", why)
        return None
    return vision


def _require_same_on_all_hosts(
    checkpoints: list[Checkpoint], vocab_size: int, options: EngineOptions, place: devices.Place
) -> None:
    model, *draft = (
        (each.manifest.digest, hashlib.sha256(repr(each.spec).encode()).hexdigest()[:8])
        for each in checkpoints
    )
    shared = asdict(options).items()
    cluster.require_same(
        {
            "the model": (*model, vocab_size),
            "the draft model": draft,
            "versions": (__version__, jax.__version__),
            **{flag(name): value for name, value in shared if name not in _HOST_LOCAL_OPTIONS},
        },
        place.devices,
    )


def _open_in_subprocess(
    model: str, revision: str | None, download_dir: Path | None, as_int4: bool, overrides: Overrides
) -> Checkpoint:
    """Converting starts JAX, after which this process could no longer join the other hosts."""
    spawn = multiprocessing.get_context("spawn")
    with (
        phase(f"Finding {model}, and converting it if it is new"),
        ProcessPoolExecutor(1, spawn) as pool,
    ):
        path = pool.submit(_converted, model, revision, download_dir, as_int4, overrides).result()
        # While the child still holds the entry, so that no other process can evict it.
        return effects.applied(open_model(path), overrides.config)


def _converted(*arguments: Any) -> str:
    jax.config.update("jax_platforms", "cpu")
    return str(open_model(*arguments).path)
