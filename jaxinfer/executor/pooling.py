"""What a model that pools runs after its forward pass, in place of the sampler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.config.resolved import SchedulerConfig, bucket_for
from jaxinfer.executor.interface import RowResult
from jaxinfer.executor.program import Compiler, Program, State, replicated
from jaxinfer.executor.sampling_inputs import ROW
from jaxinfer.model.sharded import Arrays, ShardedModel


class PoolerPrograms:
    def __init__(self, compiler: Compiler, model: ShardedModel, config: SchedulerConfig) -> None:
        self._compiler = compiler
        self._model = model
        self._config = config

    @property
    def stages(self) -> dict[str, Callable[[int], Program]]:
        return {"pool": self.pool}

    @property
    def buckets(self) -> tuple[int, ...]:
        """Of the tokens that it reads. To pick single rows, one size is as fast as another."""
        assert self._model.pooler
        reads_all = self._model.pooler.pooling_type in ("mean", "max")
        return self._config.token_buckets[0 if reads_all else -1 :]

    def num_rows(self, tokens: int) -> int:
        return min(tokens, self._config.max_num_seqs)

    def pool(self, tokens: int) -> Program:
        """It takes each sequence's last row, and each one's length."""
        model, module = self._model, self._model.modules.pooler
        assert module is not None

        def pool(pooler: Arrays, hidden: jax.Array, rows: jax.Array) -> Any:
            return {}, model.bind(module, pooler)(hidden[:tokens], *rows)

        return self._compiler.compile(
            pool,
            reads=("pooler", "hidden"),
            inputs={"rows": replicated(model.mesh, (2, self.num_rows(tokens)), np.int32)},
            version=tokens,
            identity=model.identity,
        )


class PooledResults(NamedTuple):
    padded: Any
    num_rows: int

    def done(self) -> bool:
        return self.padded.is_ready()

    def result(self) -> list[RowResult]:
        rows = np.asarray(self.padded)[: self.num_rows]
        return [RowResult(0, bool(np.isfinite(row).all()), None, row.copy()) for row in rows]


class PoolerLauncher:
    def __init__(self, programs: PoolerPrograms, state: State) -> None:
        self._programs = programs
        self._state = state

    def sample(self, rows: np.ndarray, masks: dict[int, np.ndarray]) -> PooledResults:
        """As the sampler does, it launches even for no rows, so that the host has to wait."""
        tokens = bucket_for(rows["offset"].max(initial=0) + 1, self._programs.buckets)
        padded = np.zeros((2, self._programs.num_rows(tokens)), np.int32)
        padded[:, : len(rows)] = rows["offset"], rows["position"]
        result = self._programs.pool(tokens)(self._state, rows=padded)
        result.copy_to_host_async()
        return PooledResults(result, len(rows))

    def warm_up(self) -> None:
        for tokens in self._programs.buckets:
            rows = np.zeros(1, ROW)
            rows["offset"] = tokens - 1
            self.sample(rows, {}).result()
