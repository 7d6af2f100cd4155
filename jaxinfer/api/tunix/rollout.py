"""Tunix's `BaseRollout`, on an `LLM` that shares the trainer's process and devices."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxinfer.api.llm import LLM
from jaxinfer.api.outputs import CompletionOutput
from jaxinfer.api.tunix import weights
from jaxinfer.config.arrays import plain_seed
from jaxinfer.config.sampling_params import DEFAULT_MAX_LOGPROBS, SamplingParams
from jaxinfer.errors import RequestError
from jaxinfer.model.new_weights import named_leaves
from jaxinfer.platform.placement import in_device_memory

MEMORY_SHARE = 0.3  # of each device; the trainer needs the rest
_UNSUPPORTED = "beam_size", "return_logits", "return_routed_experts"


class TunixRollout(BaseRollout):
    """Give `functools.partial(TunixRollout, model=...)` as a ClusterConfig's `rollout_engine`.

    Of `model`, only the config and the tokenizer are read. Other keywords are those of `LLM`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: jax.sharding.Mesh | None,
        rollout_config: RolloutConfig,
        lora_alpha: float | None = None,
        to_weights: Callable[[Mapping[str, jax.Array]], Any] | None = None,
        **options: Any,
    ) -> None:
        self._actor = rollout_actor
        graph, state = nnx.split(rollout_actor)
        self._stand_in = nnx.merge(graph, jax.tree.map(lambda _: jnp.zeros(0), state))
        self._to_weights = to_weights or partial(weights.tensors, lora_alpha=lora_alpha)
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        self._calls = itertools.count()
        self.llm = LLM(model, **_engine_options(rollout_config, mesh) | options)
        self.llm.sleep(2)  # so that no random weight is left, if the actor lacks one
        self.update_params(nnx.state(rollout_actor, nnx.Param))
        self.llm.wake_up()

    def generate(
        self,
        prompts: list[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
    ) -> RolloutOutput:
        config = rollout_config
        if asked := [name for name in _UNSUPPORTED if getattr(config, name, None)]:
            raise RequestError(
                f"RolloutConfig.{asked[0]} is not supported. Leave it out.", asked[0]
            )
        rows = (
            list(map(self._encode, prompts or ())) if prompt_token_ids is None else prompt_token_ids
        )
        results = self.llm.generate(rows, self._sampling_params(config, len(rows)), use_tqdm=False)
        replies = [result.outputs[0] for result in results]
        limit = config.max_tokens_to_generate
        if any(r.finish_reason == "length" and len(r.token_ids) < limit for r in replies):
            raise RequestError(
                f"A prompt leaves no room for {limit} tokens in the context. Shorten it, or give "
                "TunixRollout a larger max_model_len."
            )
        output = RolloutOutput(
            text=[self._text(reply) for reply in replies],
            logits=None,
            tokens=[np.array(reply.token_ids, np.int32) for reply in replies],
            left_padded_prompt_tokens=self._left_padded(rows, config.max_prompt_length),
            logprobs=list(map(_logprobs, replies)) if config.return_logprobs else None,
        )
        # Tunix has these fields from 0.1.8 on.
        output.prompt_lengths = np.array(list(map(len, rows)), np.int32)
        if config.return_logprobs and (count := _alternatives(config)):
            tops = [self._likeliest(reply, count) for reply in replies]
            output.topk_token_ids, output.topk_logprobs = map(list, zip(*tops, strict=True))
        return output

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """[batch, length], with no temperature, as from Tunix's own sampler. Padding has 0."""
        prompts = [self._unpadded(row[::-1])[::-1] for row in np.asarray(prompt_tokens).tolist()]
        replies = list(map(self._unpadded, np.asarray(completion_tokens).tolist()))
        rows = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        params = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)
        scores = np.zeros(completion_tokens.shape, np.float32)
        for row, result in enumerate(self.llm.generate(rows, params, use_tqdm=False)):
            tables: Any = (result.prompt_logprobs or [])[len(prompts[row]) :]
            own = [table[token].logprob for table, token in zip(tables, replies[row], strict=True)]
            scores[row, : len(own)] = own
        return jnp.asarray(scores)

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        """When only a LoRA is trained, the other weights come from the actor."""
        given = _by_name(params)
        if not any(array.size for array in given.values()):  # the state of `model()`
            return
        whole = _by_name(nnx.state(self._actor, nnx.Param)) | given
        # On a CPU, Tunix forbids transfers here, and a program's constants count as some.
        with jax.transfer_guard("allow"):
            self.llm.update_weights(self._to_weights(jax.tree.map(in_device_memory, whole)))

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        self.llm.sleep(2 if free_weights else 1)

    def restore_after_training(self) -> None:
        self.llm.wake_up()

    def close(self) -> None:
        self.llm.close()

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> nnx.Module:
        """The actor's structure, with empty arrays: Tunix compares it with the actor, and may
        offload it. The engine shares no array with the actor, and offloads by sleeping."""
        return self._stand_in

    def _encode(self, prompt: str) -> list[int]:
        """As Tunix's own sampler does."""
        bos = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids(bos + self._tokenizer.encode(prompt))

    def _sampling_params(self, config: RolloutConfig, count: int) -> list[SamplingParams]:
        """Each row gets its own seed: a group is one prompt repeated, and every call has one."""
        settings: dict[str, Any] = {
            "max_tokens": config.max_tokens_to_generate,
            "temperature": config.temperature,
            "top_p": 1 if config.top_p is None else config.top_p,
            "top_k": config.top_k or 0,
            "stop_token_ids": config.eos_tokens or [self.eos_id()],
            "ignore_eos": True,
            "logprobs": _alternatives(config) if config.return_logprobs else None,
            "detokenize": False,
        }
        if config.seed is None:
            return [SamplingParams(**settings)] * count
        seeds = np.random.SeedSequence([plain_seed(config.seed) % 2**64, next(self._calls)])
        return [SamplingParams(**settings, seed=seed) for seed in seeds.generate_state(count)]

    def _text(self, reply: CompletionOutput) -> str:
        has_eos = reply.finish_reason == "stop"
        return self._tokenizer.decode(reply.token_ids[:-1] if has_eos else reply.token_ids)

    def _left_padded(self, rows: Sequence[Sequence[int]], width: int) -> np.ndarray:
        """As in Tunix, a longer prompt widens all of them to a power of two."""
        longest = max(map(len, rows))
        width = width if longest <= width else 1 << (longest - 1).bit_length()
        padding = partial(np.pad, constant_values=self.pad_id())
        return np.array([padding(row, (width - len(row), 0)) for row in rows], np.int32)

    def _unpadded(self, row: list[int]) -> list[int]:
        while row and row[-1] == self.pad_id():
            row.pop()
        return row

    def _likeliest(self, reply: CompletionOutput, count: int) -> tuple[np.ndarray, np.ndarray]:
        """[tokens, count] ids and logprobs. Where truncation leaves fewer, the rest have -inf."""
        ids = np.full((len(reply.token_ids), count), self.pad_id(), np.int32)
        values = np.full(ids.shape, -np.inf, np.float32)
        for row, table in enumerate(reply.logprobs or ()):
            best = sorted(table, key=lambda token: table[token].rank)[:count]
            ids[row, : len(best)] = best
            values[row, : len(best)] = [table[token].logprob for token in best]
        return ids, values


def _engine_options(config: RolloutConfig, mesh: jax.sharding.Mesh | None) -> dict[str, Any]:
    options = {
        "mesh": None if mesh is None or mesh.empty else mesh,
        "load_format": "dummy",
        "enable_sleep_mode": True,
        "gpu_memory_utilization": MEMORY_SHARE,
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": max(_alternatives(config), DEFAULT_MAX_LOGPROBS),
        "dtype": "auto" if config.data_type is None else jnp.dtype(config.data_type).name,
        "enable_expert_parallel": getattr(config, "expert_parallel_size", 1) > 1,
    }
    sizes = {name: getattr(config, name) for name in ("tensor_parallel_size", "data_parallel_size")}
    return options | {name: size for name, size in sizes.items() if size > 0}


def _alternatives(config: RolloutConfig) -> int:
    """Tunix's 1 is the sampled token alone."""
    count = getattr(config, "num_logprobs", 1)
    return count if count > 1 else 0


def _logprobs(reply: CompletionOutput) -> np.ndarray:
    pairs = zip(reply.logprobs or (), reply.token_ids, strict=True)
    return np.array([table[token].logprob for table, token in pairs], np.float32)


def _by_name(state: Any) -> dict[str, jax.Array]:
    return {name.replace("/", "."): leaf for name, leaf in named_leaves(state)}
