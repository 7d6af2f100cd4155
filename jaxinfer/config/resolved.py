"""What the flat options mean for one model on one machine. `resolve` decides every default."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxinfer.config.images import ImageConfig
from jaxinfer.config.lora import LoraConfig
from jaxinfer.config.options import EngineOptions, flag
from jaxinfer.config.parallel import Hardware, ParallelConfig, resolve_parallel
from jaxinfer.config.pooling import PoolerConfig, PoolerOverrides, resolve_pooler
from jaxinfer.config.sampling_params import DEFAULT_MAX_LOGPROBS
from jaxinfer.config.speculative import SpeculativeConfig
from jaxinfer.errors import StartupError
from jaxinfer_convert.pooling import StatedPooling
from jaxinfer_convert.spec import ExpertsSpec, ModelSpec

# Small blocks share more of a prefix. Accelerators need large ones to move memory at full speed.
BLOCK_SIZES = {"cpu": 16, "gpu": 64, "tpu": 128}
CPU_POOL_BYTES = 1 << 30
INVARIANT_ROWS = 16  # a batch-invariant step is a multiple of this


@dataclass(frozen=True)
class KernelConfig:
    backend: str  # "auto", "xla" or the platform
    dtype: str  # of the activations and the KV cache, and of most weights
    block_size: int
    fp8_cache: bool = False
    batch_invariant: bool = False


@dataclass(frozen=True)
class ModelConfig:
    spec: ModelSpec
    kernels: KernelConfig
    quantization: str | None  # as asked for
    keeps_stored_dtypes: bool  # float32 matrices stay so, and float16 ones if kernels read them
    can_widen: bool  # memory allows serving 8-bit weights in `dtype`, if kernels cannot read them
    quantizes_activations: bool
    expert_parallel: bool
    image_tokens: int  # the most in one tile; with 0, no vision tower is served
    lora: LoraConfig | None = None
    pooler: PoolerConfig | None = None  # in place of the head and the sampler


@dataclass(frozen=True)
class MemoryConfig:
    utilization: float
    max_model_len: int | None  # None is the model's context, or as much of it as fits
    num_blocks: int | None
    pool_bytes: int | None  # of the default KV pool on one device; None is all that is left
    useful_blocks: int | None = None  # the most in the default pool


@dataclass(frozen=True)
class LogprobsConfig:
    most: int = DEFAULT_MAX_LOGPROBS  # alternatives for one token
    is_processed: bool = False  # after penalties, masks, temperature and truncation
    is_normalized: bool = True  # or else logits


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    token_buckets: tuple[int, ...]  # the compiled sizes of a step, rising
    logits_buckets: tuple[int, ...]  # the compiled numbers of rows of logits, rising
    prefix_caching: bool = True
    has_drafts: bool = False
    logprobs: LogprobsConfig = LogprobsConfig()
    adapter_slots: int = 0
    whole_prompts: bool = False  # none is cut into chunks

    @property
    def max_step_tokens(self) -> int:
        return self.token_buckets[-1]


@dataclass(frozen=True)
class GenerationConfig:
    uses_own: bool = True  # the model's generation_config.json
    folder: Path | None = None  # with one in its place
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FrontendConfig:
    chat_template: str | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    allowed_media_domains: tuple[str, ...] = ()
    allowed_special_tokens: tuple[str, ...] = ()
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    takes_priorities: bool = False
    images: ImageConfig = field(default_factory=ImageConfig)
    template_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EngineConfig:
    model: ModelConfig
    draft_model: ModelConfig | None
    speculative: SpeculativeConfig | None
    parallel: ParallelConfig
    memory: MemoryConfig
    scheduler: SchedulerConfig
    frontend: FrontendConfig
    seed: int | None
    profile_dir: str | Path | None
    may_sleep: bool


def resolve(
    options: EngineOptions,
    spec: ModelSpec,
    hardware: Hardware,
    draft: ModelSpec | None = None,
    pooling: StatedPooling | None = None,
) -> EngineConfig:
    """`pooling` is given for a model whose files say that it pools, or that is asked to."""
    pooler = _pooler(options, spec, pooling)
    options = _for_pooling(options, pooler, spec.context, hardware.platform) if pooler else options
    for name, each in {"model": spec, "draft model": draft}.items():
        if each and not (pooler or each.has_head):
            raise StartupError(f"The {name} has no head, so it cannot generate. Use another.")
        if each and not each.attentions:
            raise StartupError(f"The {name} has no attention layer. jaxinfer needs at least one.")
        if each and each.is_recurrent and options.speculative:
            raise StartupError(
                f"--speculative-config cannot be used: the {name} has recurrent layers, whose "
                "state cannot take back a rejected draft token. Leave it out."
            )
    if (options.max_model_len or 0) > spec.longest_context:
        raise StartupError(
            f"--max-model-len {options.max_model_len} is beyond the positions that this model "
            f"knows. Use --max-model-len {spec.longest_context} or less, or scale its rope "
            "with --hf-overrides."
        )
    if options.attention_backend not in ("auto", "xla", hardware.platform):
        raise StartupError(
            f"--attention-backend {options.attention_backend} cannot run on a "
            f"{hardware.platform}. Leave it out."
        )
    if options.enable_expert_parallel and not _has_experts(spec):
        raise StartupError("--enable-expert-parallel needs a model with experts. Leave it out.")
    options.images.check(spec.vision)
    parallel = resolve_parallel(hardware, options.tensor_parallel_size, options.data_parallel_size)
    speculative, draft_model = options.speculative, None
    if draft and speculative:
        draft_model = _model(options, draft, hardware.platform)
        draft_model = replace(
            draft_model, quantization=speculative.quantization, image_tokens=0, lora=None
        )
    on_cpu = hardware.platform == "cpu"
    model = replace(_model(options, spec, hardware.platform), pooler=pooler)
    scheduler, useful_blocks = _scheduler(options, on_cpu, spec.vocab_size), None
    if pooler and pooler.needs_whole_prompts:
        scheduler = replace(scheduler, prefix_caching=False, whole_prompts=True)
        # A few steps' prompts, from which each step is packed.
        useful_blocks = 8 * scheduler.max_step_tokens // model.kernels.block_size
        useful_blocks += scheduler.max_num_seqs
    return EngineConfig(
        model=model,
        draft_model=draft_model,
        speculative=speculative,
        parallel=parallel,
        memory=MemoryConfig(
            utilization=options.gpu_memory_utilization,
            max_model_len=options.max_model_len,
            num_blocks=options.num_blocks,
            pool_bytes=CPU_POOL_BYTES // parallel.num_devices if on_cpu else None,
            useful_blocks=useful_blocks,
        ),
        scheduler=scheduler,
        frontend=FrontendConfig(
            chat_template=options.chat_template,
            tool_call_parser=options.tool_call_parser,
            reasoning_parser=options.reasoning_parser,
            allowed_media_domains=tuple(options.allowed_media_domains or ()),
            allowed_special_tokens=tuple(options.allowed_special_tokens or ()),
            generation=GenerationConfig(
                options.generation_config == "auto",
                options.generation_folder,
                options.generation_overrides,
            ),
            takes_priorities=options.scheduling_policy == "priority",
            images=options.images,
            template_variables=options.template_variables,
        ),
        seed=options.seed,
        profile_dir=options.profile,
        may_sleep=options.enable_sleep_mode,
    )


def _pooler(
    options: EngineOptions, spec: ModelSpec, stated: StatedPooling | None
) -> PoolerConfig | None:
    if options.pools(by_default=stated is not None or not spec.has_head):
        overrides = PoolerOverrides.parse(options.pooler_config)
        return resolve_pooler(spec, stated or StatedPooling(), overrides)
    if options.pooler_config:
        raise StartupError("--pooler-config is for a model that pools. Add --runner pooling.")
    return None


def _for_pooling(
    options: EngineOptions, pooler: PoolerConfig, context: int, platform: str
) -> EngineOptions:
    for name in (
        "speculative_config",
        "chat_template",
        "default_chat_template_kwargs",
        "override_generation_config",
    ):
        if getattr(options, name):
            raise StartupError(f"{flag(name)} is for a model that generates. Leave it out.")
    options = replace(options, language_model_only=True)
    if not pooler.needs_whole_prompts:
        is_shorter = pooler.max_length < context and not options.max_model_len
        return replace(options, max_model_len=pooler.max_length) if is_shorter else options
    length, step = options.max_model_len or pooler.max_length, options.max_num_batched_tokens
    if step and step < length:
        raise StartupError(
            f"This model reads a text in one step, and a text may have {length} tokens. Use "
            f"--max-num-batched-tokens {length}, or --max-model-len {step}."
        )
    usual = 512 if platform == "cpu" else 2048
    step = step or max(usual, -(-length // INVARIANT_ROWS) * INVARIANT_ROWS)
    return replace(options, max_model_len=length, max_num_batched_tokens=step)


def _model(options: EngineOptions, spec: ModelSpec, platform: str) -> ModelConfig:
    keeps_stored_dtypes = options.dtype == "auto" and platform != "gpu"  # its kernels need bfloat16
    automatic = "float32" if keeps_stored_dtypes and spec.is_float32 else "bfloat16"
    return ModelConfig(
        spec=spec,
        kernels=KernelConfig(
            backend=options.attention_backend,
            dtype=automatic if options.dtype == "auto" else options.dtype,
            block_size=options.block_size or BLOCK_SIZES.get(platform, 16),
            fp8_cache=options.kv_cache_dtype != "auto",
            batch_invariant=options.is_batch_invariant,
        ),
        quantization=options.quantization,
        keeps_stored_dtypes=keeps_stored_dtypes,
        can_widen=platform == "cpu" or options.dtype == "float32",
        quantizes_activations=options.quantize_activations and options.dtype != "float32",
        expert_parallel=options.enable_expert_parallel,
        image_tokens=options.images.max_tokens(spec.vision),
        lora=options.lora,
    )


def _has_experts(spec: ModelSpec) -> bool:
    return any(isinstance(layer.ffn, ExpertsSpec) for layer in spec.layers)


def _scheduler(options: EngineOptions, on_cpu: bool, vocab_size: int) -> SchedulerConfig:
    sequences = options.max_num_seqs or (64 if on_cpu else 256)
    tokens = options.max_num_batched_tokens or max(sequences, 512 if on_cpu else 2048)
    if options.is_batch_invariant and (options.attention_backend == "xla" or not on_cpu):
        # A compiler picks its fusions and its orders of summation by shape, so there is one shape.
        tokens = _invariant_step(options.max_num_batched_tokens, sequences, on_cpu)
        token_buckets: tuple[int, ...] = (tokens,)
        logits_buckets: tuple[int, ...] = (min(tokens, 16 if on_cpu else 64),)
    elif on_cpu:  # the kernels skip padding, so a few buckets are enough
        token_buckets = _buckets(first=1, growth=4, last=tokens)
        logits_buckets = _buckets(first=1, growth=4, last=min(tokens, 16))
    else:  # a matrix unit is no faster on fewer than 16 rows
        token_buckets = _buckets(first=16, growth=2, last=tokens)
        logits_buckets = _buckets(first=16, growth=4, last=min(tokens, 256))
    return SchedulerConfig(
        max_num_seqs=sequences,
        token_buckets=token_buckets,
        logits_buckets=logits_buckets,
        prefix_caching=options.enable_prefix_caching,
        has_drafts=options.speculative is not None,
        logprobs=LogprobsConfig(
            most=vocab_size if options.max_logprobs < 0 else options.max_logprobs,
            is_processed=options.logprobs_mode.startswith("processed"),
            is_normalized=options.logprobs_mode.endswith("logprobs"),
        ),
        adapter_slots=options.lora.slots if options.lora else 0,
    )


def _invariant_step(asked: int | None, sequences: int, on_cpu: bool) -> int:
    """In tokens. A lone decode has this size too, so by default it is about where an accelerator's
    products stop waiting for their weights."""
    tokens = asked or max(sequences, 64 if on_cpu else 256)
    whole = -(-tokens // INVARIANT_ROWS) * INVARIANT_ROWS
    if asked and asked != whole:
        raise StartupError(
            f"--batch-invariant needs steps of a multiple of {INVARIANT_ROWS} tokens, because a "
            f"remainder is computed in another way. Use --max-num-batched-tokens {whole}."
        )
    return whole


def bucket_for(size: int, buckets: tuple[int, ...]) -> int:
    return buckets[bisect_left(buckets, size)]


def _buckets(first: int, growth: int, last: int) -> tuple[int, ...]:
    return (last,) if first >= last else (first, *_buckets(first * growth, growth, last))
