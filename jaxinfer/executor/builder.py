"""A model on a mesh before anything is loaded: its kernels, its programs and its budget.

The server and `jaxinfer plan` both reason from this.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxinfer.config.options import EngineOptions
from jaxinfer.errors import StartupError
from jaxinfer.executor.memory import CPU_POOL_BYTES, Budget
from jaxinfer.executor.programs import Programs, Sizes
from jaxinfer.kernels import choose_kernels
from jaxinfer.kernels.interfaces import AttentionShape
from jaxinfer.model.arena import Arena
from jaxinfer.model.block import scoring
from jaxinfer.model.decoder import Decoder
from jaxinfer.model.loader import WeightLoader, Weights
from jaxinfer.model.precision import served_quantization
from jaxinfer.model.rope import longest_context
from jaxinfer.model.sharding import Shard, possible_tp_sizes
from jaxinfer_convert.spec import ModelSpec
from jaxinfer_convert.store import Checkpoint


class Blueprint:
    def __init__(
        self,
        spec: ModelSpec,
        stored_dtype: str,
        usable_vocab: int,
        mesh: Mesh,
        options: EngineOptions,
        has_devices: bool = True,
        draft: "Blueprint | None" = None,
    ) -> None:
        """Without `has_devices`, the mesh can only be compiled for. A `draft` model shares the
        budget, and has as many pages."""
        if (options.max_model_len or 0) > longest_context(spec):
            raise StartupError(
                f"--max-model-len {options.max_model_len} is beyond the positions that this model "
                f"knows. Use --max-model-len {longest_context(spec)} or less."
            )
        self.spec = spec
        self.mesh = mesh
        self.draft = draft
        self._options = options
        self._usable_vocab = usable_vocab
        self._shard = shard = Shard.of(spec, mesh.size)
        device = mesh.local_devices[0] if has_devices else mesh.devices.flat[0]
        self._on_cpu = device.platform == "cpu"
        dtype = options.dtype
        if dtype == "auto":
            dtype = "float32" if stored_dtype == "float32" else "bfloat16"
        shapes = [
            AttentionShape(
                shard.heads, shard.kv_heads, spec.head_dim, scoring(spec, layer, shard, 0)
            )
            for layer in {layer.window: layer for layer in spec.layers}.values()
        ]
        self.kernels = choose_kernels(
            options.attention_backend,
            device,
            np.dtype(dtype),
            options.block_size,
            shapes,
            has_devices,
            fp8_cache=options.kv_cache_dtype != "auto",
        )
        is_roomy = self._on_cpu or options.dtype == "float32"
        served = served_quantization(spec, options.quantization, self.kernels, is_roomy)
        self.weight_type = served.kind if served else dtype
        self.loader = WeightLoader(spec, stored_dtype, self.kernels, mesh, served)
        self._weights = self.loader.abstract()
        self._arena = None
        if self.kernels.name == "cpu" and mesh.size == 1:
            self._arena = Arena(self._weights)
            self._weights = self._arena.abstract
        self._programs: dict[tuple[int, int], Programs] = {}

    @classmethod
    def of_draft(
        cls,
        spec: ModelSpec,
        stored_dtype: str,
        usable_vocab: int,
        mesh: Mesh,
        options: EngineOptions,
        has_devices: bool = True,
    ) -> "Blueprint":
        if mesh.size not in (degrees := possible_tp_sizes(spec)):
            raise StartupError(
                f"The draft model's heads cannot be cut over {mesh.size} devices. Use another "
                f"draft, or a --tensor-parallel-size of {', '.join(map(str, degrees))}."
            )
        quantization = options.speculation and options.speculation.quantization
        own = replace(options, max_model_len=None, quantization=quantization or None)
        return cls(spec, stored_dtype, min(usable_vocab, spec.vocab_size), mesh, own, has_devices)

    def load(self, checkpoint: Checkpoint) -> Weights:
        parts = self.loader.parts(checkpoint)
        return self._arena.fill(parts) if self._arena else dict(parts)

    def budget_without_scratch(self, limit: int, runtime: int) -> Budget:
        page = self.kernels.cache_shape(1, self._shard.kv_heads, self.spec.head_dim)
        page_bytes = page.size * page.dtype.itemsize * len(self.spec.layers)
        weights = _bytes_on_device(self._weights)
        if self.draft:
            more = self.draft.budget_without_scratch(limit, runtime)
            weights, page_bytes = weights + more.weights, page_bytes + more.page_bytes
        return Budget(limit, runtime, weights, 0, page_bytes, self.kernels.page_size)

    def with_scratch(self, budget: Budget) -> Budget:
        """Scratch memory is known only from a compiled step, which needs a pool of some size.

        It does not depend on that size. A CPU's pool seldom changes once scratch is counted, so
        these programs serve. An accelerator's always does, and must leave scratch some room.
        """
        try:
            length, pages = self.choose(budget)
        except StartupError:  # compile all the same, so that the refusal has the whole sum
            length, pages = self.kernels.page_size, 1
        scratch = 0
        for model in filter(None, (self, self.draft)):
            programs = model.programs(length, pages if self._on_cpu else max(1, pages // 2))
            scratch += programs.scratch_bytes() + _bytes_on_device(programs.state[1:])
        return replace(budget, scratch=scratch)

    def choose(self, budget: Budget) -> tuple[int, int]:
        """The context length and the number of pages."""
        options = self._options
        pool_bytes = (
            CPU_POOL_BYTES // (self.mesh.size * options.data_parallel_size)
            if self._on_cpu
            else None
        )
        return budget.choose(
            self.spec.context, options.max_model_len, options.num_blocks, pool_bytes
        )

    def programs(self, length: int, pages: int) -> Programs:
        if (length, pages) not in self._programs:
            decoder = Decoder(self.spec, self._shard, self.kernels, length, self._arena)
            sizes = self._sizes(length, pages)
            self._programs = {
                (length, pages): Programs(
                    decoder, self.mesh, self._weights, sizes, self._usable_vocab
                )
            }
        return self._programs[length, pages]

    def _sizes(self, length: int, pages: int) -> Sizes:
        slots = self._options.max_num_seqs or (64 if self._on_cpu else 256)
        tokens = self._options.max_num_batched_tokens or max(slots, 512 if self._on_cpu else 2048)
        if self._on_cpu:  # the kernels skip padding, so few buckets will do
            return Sizes(
                pages, length, slots, _buckets(1, 4, tokens), _buckets(1, 4, min(tokens, 16))
            )
        # Below 16 rows a matrix unit is no faster, and the step is bound by memory up to some 200.
        return Sizes(
            pages, length, slots, _buckets(16, 2, tokens), _buckets(16, 4, min(tokens, 256))
        )


def _buckets(first: int, growth: int, last: int) -> tuple[int, ...]:
    return (last,) if first >= last else (first, *_buckets(first * growth, growth, last))


def _bytes_on_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
