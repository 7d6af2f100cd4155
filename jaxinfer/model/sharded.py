"""A model on a mesh: its modules, its cache layout, and the arrays that hold its weights."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxinfer.config.resolved import ModelConfig
from jaxinfer.kernels import self_check
from jaxinfer.model.causal_lm import CausalLM, backends_for, stored_parameters
from jaxinfer.model.loader import WeightLoader
from jaxinfer.model.lora import LoraLayout, LoraVariable
from jaxinfer.model.params import params
from jaxinfer.model.precision import block_format_name
from jaxinfer.model.sharding import global_shape
from jaxinfer.model.sources import MatrixSource
from jaxinfer.model.updater import WeightUpdater
from jaxinfer_convert.store import Checkpoint
from jaxinfer_convert.update import WeightUpdate

M = TypeVar("M", bound=nnx.Module)
Arrays = dict[str, Any]  # as a WeightStore holds them


class ShardedModel:
    """The modules hold only shapes. A program gets the arrays as arguments, and calls `bind`."""

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        self.spec = config.spec
        self.mesh = mesh
        self.dtype = np.dtype(config.kernels.dtype)
        self.pooler = config.pooler
        self.image_tokens = config.image_tokens
        self._config = config
        # The mesh of `jaxinfer plan` has no local devices.
        devices = list(mesh.devices.flat)
        device = next((d for d in devices if d in jax.local_devices()), devices[0])
        self.backends = backends_for(config, device, mesh.size)
        self.identity = config, self.backends, mesh.size  # all that the modules are built from
        self.modules = CausalLM(config, self.backends, mesh.size)
        self.cache_layout = self.modules.cache_layout()
        self.lora = (
            LoraLayout(self.modules, config.lora, self.backends.lora) if config.lora else None
        )
        self.padded_vocab = self.modules.decoder.embed.weight.get_value().outputs * mesh.size
        # Walking an NNX graph is slow, so it is done once.
        self._params = {str(name): params(child) for name, child in nnx.iter_children(self.modules)}
        everything = {p.source.name: p for own in self._params.values() for p in own}
        self._sources = [param.source for param in everything.values()]
        # A part that is not served is read only for the checkpoint's digest.
        for name, is_served in {"vision": config.image_tokens, "head": not config.pooler}.items():
            if not is_served:
                self._params.pop(name, None)
        served = {p.source.name: p for own in self._params.values() for p in own}
        self._served = set(served)
        shapes = {name: param.get_value() for name, param in served.items()}
        self.store = self.backends.matmul.weight_store(
            jax.tree.map(lambda leaf: global_shape(leaf, mesh), shapes),
            [source.name for source in self._sources if source.unit.startswith("layers/")],
        )
        self._check_kernels(device)
        formats = {s.format for s in self._sources if isinstance(s, MatrixSource)}
        # Of the matrices that are not block-quantized, and of the model as a whole.
        self.plain_format: str = min(formats & {"int8", "fp8"}, default=config.kernels.dtype)
        self.weight_format = block_format_name(config.spec) or self.plain_format

    def _check_kernels(self, device: Any) -> None:
        """Once for each format that a product's kernel will read."""
        experts, kinds = self.backends.experts, {}
        has_own_kernel = experts.name != self.backends.matmul.name
        for source in {source for source in self._sources if isinstance(source, MatrixSource)}:
            like, is_dense = source.abstract(), not (has_own_kernel and source.backend is experts)
            if not is_dense or source.backend.has_kernel_for(like):
                kind = is_dense, like.format, like.scale_block, repr(like.blocks)
                kinds[kind] = replace(like, inputs=0, outputs=0, order=None)
        for (is_dense, *_), like in sorted(kinds.items()):
            if is_dense:
                self_check.check_dense(self.backends.matmul, like, device)
            else:
                self_check.check_experts(experts, like, device)

    def load(self, checkpoint: Checkpoint) -> Arrays:
        """Arrays like `store.shapes`."""
        loader = WeightLoader(self._sources, stored_parameters(self._config), self.mesh)
        arrays: Arrays = {}
        self.store.fill(arrays, (w for w in loader.weights(checkpoint) if w[0] in self._served))
        return arrays

    def update(self, arrays: Arrays, update: WeightUpdate) -> None:
        """In place. Each old weight is freed as it is replaced, unless something else holds it."""
        self.store.fill(arrays, self._updater.weights(update, partial(self.store.fetch, arrays)))

    def discard_text_model(self, arrays: Arrays) -> None:
        own = (param for child in self._params.keys() - {"vision"} for param in self._params[child])
        self.store.discard(arrays, (param.source.name for param in own))

    @cached_property
    def _updater(self) -> WeightUpdater:
        return WeightUpdater(
            sources=[source for source in self._sources if source.name in self._served],
            declared=self.spec.declared_parameters(),
            stored=stored_parameters(self._config),
            block=self.spec.quantization.block if self.spec.quantization else 0,
            mesh=self.mesh,
        )

    def by_child(self, arrays: Arrays) -> dict[str, Arrays]:
        """What each child of the model reads: every argument of a program costs host time."""
        return {
            child: self.store.select(arrays, (param.source.name for param in own))
            for child, own in self._params.items()
        }

    def bind(self, module: M, arrays: Arrays, *lora: Any) -> M:
        """A copy of `module` that holds its weights. For use inside a program.

        If adapters are served, the decoder also needs their tables, and each token's adapter.
        """

        def bound(_: Any, variable: Any) -> Any:
            if self.lora and isinstance(variable, LoraVariable):
                return variable.replace(self.lora.inputs(variable.product, *lora))
            return variable.replace(self.store.read(arrays, variable.source.name))

        graphdef, state = nnx.split(module)
        return nnx.merge(graphdef, nnx.map_state(bound, state))
