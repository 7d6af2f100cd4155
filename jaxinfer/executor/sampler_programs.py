"""Sampling as a program for each stage, so that the host picks the rows that pay for each.

The stages meet in the state's `logits`. Its first half holds the model's own, for logprobs. A row
with penalties or a mask has its adjusted copy in the second half.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.config.resolved import SchedulerConfig
from jaxinfer.config.sampling_params import DEFAULT_MAX_LOGPROBS
from jaxinfer.executor import logprobs, sampler
from jaxinfer.executor.logprobs import LogprobsStage
from jaxinfer.executor.program import Compiler, Program, State, replicated
from jaxinfer.executor.sampling_inputs import ROW, PenaltyState, Variant
from jaxinfer.model.params import params
from jaxinfer.model.sharded import Arrays, ShardedModel
from jaxinfer.model.sharding import all_gather
from jaxinfer.scheduling.plan import SAMPLE

NOWHERE = 2**30  # an index at which a write is dropped
Stage = str | Variant | LogprobsStage


class SamplerPrograms:
    """Each takes a bucket's number of ROWs, as `words`."""

    def __init__(
        self, compiler: Compiler, model: ShardedModel, usable_vocab: int, scheduler: SchedulerConfig
    ) -> None:
        self.buckets = scheduler.logits_buckets
        self._compiler = compiler
        self._model = model
        modelled = model.spec.vocab_size
        self._vocabulary = sampler.Vocabulary(min(usable_vocab, modelled), modelled)
        self._config = config = scheduler.logprobs
        # Over 20 alternatives have programs of their own, so that other rows do not pay for them.
        most = min(config.most, self._vocabulary.usable)
        self.logprobs_stages = [
            LogprobsStage(alternatives, truncates)
            for alternatives in sorted({DEFAULT_MAX_LOGPROBS, max(most, DEFAULT_MAX_LOGPROBS)})
            for truncates in sorted({False, config.is_processed})
        ]

    @property
    def stages(self) -> dict[Stage, Callable[[int], Program]]:
        """Each compiles its program for a bucket."""
        return {
            "head": self.head,
            "penalize": self.penalize,
            "mask": self.mask,
            **{variant: partial(self.draw, variant) for variant in Variant},
            **{stage: partial(self.score, stage) for stage in self.logprobs_stages},
        }

    def head(self, size: int) -> Program:
        """Its result is whether each row's logits are finite."""
        model, module = self._model, self._model.modules.head
        assert module is not None

        def head(logits: jax.Array, head: Arrays, hidden: jax.Array, words: jax.Array) -> Any:
            rows = sampler.unpack_rows(words)
            new = model.bind(module, head)(hidden[rows["offset"][:, 0]], _is_used(rows).sum())
            logits = jax.lax.dynamic_update_slice(logits, new, (0, 0))
            return {"logits": logits}, sampler.are_finite(new, self._vocabulary)

        # Not `model.identity`, so that models which differ only in their layers share it.
        sources = [param.source for param in params(module)]
        spec = model.spec
        identity = sources, spec.final_norm, spec.logit_scale, spec.logit_soft_cap
        return self._compile(head, size, identity, updates=("logits",), reads=("head", "hidden"))

    def penalize(self, size: int) -> Program:
        def penalize(logits: jax.Array, penalties: PenaltyState, words: jax.Array) -> Any:
            rows = sampler.unpack_rows(words)
            return _adjust(logits, rows, partial(sampler.penalized, rows=rows, penalties=penalties))

        return self._compile(penalize, size, updates=("logits",), reads=("penalties",))

    def mask(self, size: int) -> Program:
        def mask(logits: jax.Array, words: jax.Array, masks: jax.Array) -> Any:
            return _adjust(logits, sampler.unpack_rows(words), partial(sampler.masked, masks=masks))

        masks = replicated(self._model.mesh, (size, self._model.padded_vocab // 8), np.uint8)
        return self._compile(mask, size, updates=("logits",), masks=masks)

    def draw(self, variant: Variant, size: int) -> Program:
        """Its result is each row's token."""
        backends, usable = self._model.backends, self._vocabulary.usable
        name, choose = sampler.drawing(variant, unroll=backends.loops_wait_for_host)

        def choose_tokens(logits: jax.Array, rows: sampler.Rows) -> jax.Array:
            if backends.draw:
                return backends.draw(all_gather(logits), rows, usable, variant == Variant.GREEDY)
            return choose(sampler.first_ids(logits[rows["source"][:, 0]], usable), rows)

        def draw(
            drawn: jax.Array,
            last_tokens: jax.Array,
            penalties: PenaltyState,
            logits: jax.Array,
            words: jax.Array,
        ) -> tuple[State, jax.Array]:
            rows = sampler.unpack_rows(words)
            tokens, is_used = choose_tokens(logits, rows), _is_used(rows)
            places = jnp.where(is_used, rows["index"][:, 0], NOWHERE)
            is_recorded = is_used & (rows["target"][:, 0] == SAMPLE)
            slots = jnp.where(is_recorded, rows["slot"][:, 0], NOWHERE)
            updated = {
                "drawn": drawn.at[places].set(tokens, mode="drop"),
                "last_tokens": last_tokens.at[slots].set(tokens, mode="drop"),
                "penalties": sampler.count_tokens(penalties, slots, tokens),
            }
            return updated, tokens

        draw.__name__ = f"draw_{name}"
        updates = "drawn", "last_tokens", "penalties"
        return self._compile(draw, size, updates=updates, reads=("logits",))

    def score(self, stage: LogprobsStage, size: int) -> Program:
        """Its result has a `stage.record` for each row, as int32 words."""
        config, vocabulary, backends = self._config, self._vocabulary, self._model.backends

        def score(logits: jax.Array, drawn: jax.Array, words: jax.Array) -> Any:
            rows = sampler.unpack_rows(words)
            index, target = rows["index"][:, 0], rows["target"][:, 0]
            tokens = jnp.where(target < 0, drawn[index], target)
            source = rows["source"][:, 0]
            to_list = jnp.where(rows["masks_alternatives"][:, 0] > 0, source, index)
            settings = stage.alternatives, config.is_normalized
            if backends.logprobs and not config.is_processed and self._model.mesh.size == 1:
                wanted = jnp.stack([index, to_list, jnp.where(_is_used(rows), tokens, -1)], 1)
                return {}, backends.logprobs(logits, wanted, vocabulary, *settings)
            logits, listed = logits[source if config.is_processed else index], logits[to_list]
            if config.is_processed:
                unroll = backends.loops_wait_for_host
                listed = logits = logprobs.processed(
                    logits, tokens, rows, vocabulary, backends.rows, stage.truncates, unroll
                )
            return {}, logprobs.records(
                logits, tokens, vocabulary, backends.rows, *settings, listed
            )

        score.__name__ = f"logprobs_{stage.alternatives}{'_truncated' if stage.truncates else ''}"
        return self._compile(score, size, config, reads=("logits", "drawn"))

    def _compile(
        self,
        function: Callable[..., Any],
        size: int,
        identity: Any = None,
        *,
        updates: tuple[str, ...] = (),
        reads: tuple[str, ...] = (),
        **inputs: Any,
    ) -> Program:
        words = replicated(self._model.mesh, (size, ROW.itemsize // 4), np.int32)
        return self._compiler.compile(
            function,
            updates=updates,
            reads=reads,
            inputs=inputs | {"words": words},
            version=size,
            identity=(identity, self._vocabulary, self._model.backends.rows),
        )


def _is_used(rows: sampler.Rows) -> jax.Array:
    return rows["position"][:, 0] > 0


def _adjust(
    logits: jax.Array, rows: sampler.Rows, change: Callable[[jax.Array], jax.Array]
) -> tuple[State, None]:
    # Were the read fused into the write, XLA would copy all of `logits` first.
    adjusted = jax.lax.optimization_barrier(change(logits[rows["source"][:, 0]]))
    places = jnp.where(_is_used(rows), len(logits) // 2 + rows["index"][:, 0], NOWHERE)
    return {"logits": logits.at[places].set(adjusted, mode="drop")}, None
