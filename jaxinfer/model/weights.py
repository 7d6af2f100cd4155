"""From a checkpoint's plain parameters to each device's fused, padded and packed piece."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinfer.kernels.base import Kernels
from jaxinfer.model.sharding import AXIS, PIECES, WHOLE, Shard
from jaxinfer_convert.spec import ModelSpec, Shape
from jaxinfer_convert.store import BATCH_BYTES, Checkpoint

Parameters = dict[str, jax.Array]
Weights = dict[str, Any]  # by part: "embed", "layers/0", ..., "final_norm", "head"


class WeightLoader:
    def __init__(self, spec: ModelSpec, kernels: Kernels, mesh: Mesh) -> None:
        self._spec = spec
        self._kernels = kernels
        self._mesh = mesh
        self._shard = Shard.of(spec, mesh.size)
        self._parts: dict[str, dict[str, Shape]] = {}
        for path, shape in spec.parameter_shapes().items():
            words = path.split("/")
            depth = 2 if words[0] == "layers" else 1
            self._parts.setdefault("/".join(words[:depth]), {})["/".join(words[depth:])] = shape
        self._arrange = {
            "embed": self._compiled(lambda part: self._by_vocab(part["embedding"].T)),
            "positions": self._compiled(lambda part: self._copies(part["embedding"])),
            "layers": self._compiled(self._layer),
            "final_norm": self._compiled(self._norm),
            "head": self._compiled(lambda part: self._by_vocab(part["kernel"])),
        }

    def abstract(self, stored_dtype: str) -> Weights:
        """The shapes that `load` returns, without reading anything."""
        pieces = NamedSharding(self._mesh, PIECES)
        weights = {
            part: self._arranger(part).eval_shape(
                {name: jax.ShapeDtypeStruct(shape, stored_dtype) for name, shape in shapes.items()}
            )
            for part, shapes in self._parts.items()
        }
        return jax.tree.map(
            lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=pieces), weights
        )

    def load(self, checkpoint: Checkpoint, keep: Callable[[jax.Array], jax.Array]) -> Weights:
        """Only one batch of parts is ever held in both forms. `keep` may move each result."""
        weights = {}
        for parts in self._batches(np.dtype(checkpoint.dtype).itemsize):
            stored = checkpoint.restore(
                {
                    f"{part}/{name}": NamedSharding(self._mesh, self._stored_spec(name, shape))
                    for part in parts
                    for name, shape in self._parts[part].items()
                }
            )
            for part in parts:
                arranged = self._arranger(part)(
                    {name: stored.pop(f"{part}/{name}") for name in self._parts[part]}
                )
                weights[part] = jax.tree.map(keep, arranged)
            jax.block_until_ready(weights)
        return weights

    def _batches(self, itemsize: int) -> Iterator[list[str]]:
        batch: list[str] = []
        size = 0
        for part, shapes in self._parts.items():
            part_size = sum(map(math.prod, shapes.values())) * itemsize
            if batch and size + part_size > BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(part)
            size += part_size
        yield batch

    def _stored_spec(self, name: str, shape: Shape) -> PartitionSpec:
        """Each device reads the slice that it keeps, where that needs no padding."""
        axis = len(shape) - (2 if name.endswith(("embedding", "out/kernel", "down/kernel")) else 1)
        if len(shape) == 1 or shape[axis] % self._mesh.size:
            return WHOLE
        return PartitionSpec(*[None] * axis, AXIS)

    def _arranger(self, part: str) -> Any:
        return self._arrange[part.partition("/")[0]]

    def _compiled(self, arrange: Callable[[Parameters], Any]) -> Any:
        """`arrange` stacks the devices' pieces on a new first axis."""

        def joined(part: Parameters) -> Any:
            return jax.tree.map(lambda stack: stack.reshape(-1, *stack.shape[2:]), arrange(part))

        return jax.jit(joined, out_shardings=NamedSharding(self._mesh, PIECES))

    def _layer(self, layer: Parameters) -> dict[str, Any]:
        layer = self._with_copied_kv_heads(layer)
        query = self._shard.heads * self._spec.head_dim
        key = self._shard.kv_heads * self._spec.head_dim
        mlp = "experts" if "router/kernel" in layer else "mlp"
        inner = self._shard.part_of(layer[f"{mlp}/up/kernel"].shape[-1])
        widening = ["gate", "up"] if self._spec.mlp == "gated" else ["up"]
        weights = {
            "qkv": self._by_outputs(
                layer, {"attention/query": query, "attention/key": key, "attention/value": key}
            ),
            "out": self._by_inputs(layer, "attention/out", query),
            "up": self._by_outputs(layer, {f"{mlp}/{name}": inner for name in widening}),
            "down": self._by_inputs(layer, f"{mlp}/down", inner),
        }
        if mlp == "experts":
            weights["router"] = {"kernel": self._pack(self._copies(layer["router/kernel"]))}
        for norm in (name.removesuffix("/scale") for name in layer if name.endswith("/scale")):
            leaves = {leaf: f"{norm}/{leaf}" for leaf in ("scale", "bias")}
            weights[norm] = self._norm({k: layer[v] for k, v in leaves.items() if v in layer})
        return weights

    def _norm(self, norm: Parameters) -> Parameters:
        weights = {leaf: self._copies(array) for leaf, array in norm.items()}
        return weights | {"scale": weights["scale"] + self._spec.norm_offset}

    def _by_outputs(self, layer: Parameters, widths: dict[str, int]) -> Parameters:
        """Projections of the same input become one."""

        def fused(leaf: str) -> jax.Array:
            cuts = [self._cut(layer[f"{name}/{leaf}"], -1, width) for name, width in widths.items()]
            return jnp.concatenate(cuts, -1)

        weights = {"kernel": self._pack(fused("kernel"))}
        if f"{next(iter(widths))}/bias" in layer:
            weights["bias"] = fused("bias").astype(jnp.float32)
        return weights

    def _by_inputs(self, layer: Parameters, name: str, width: int) -> Parameters:
        weights = {"kernel": self._pack(self._cut(layer[f"{name}/kernel"], -2, width))}
        if f"{name}/bias" in layer:
            weights["bias"] = self._copies(layer[f"{name}/bias"])
        return weights

    def _by_vocab(self, kernel: jax.Array) -> jax.Array:
        return self._pack(self._cut(kernel, 1, self._shard.vocab))

    def _pack(self, kernels: jax.Array) -> jax.Array:
        """From [devices, in, out], or [devices, experts, in, out]."""
        pack = self._kernels.pack if kernels.ndim == 3 else jax.vmap(self._kernels.pack_expert)
        return jax.vmap(pack)(kernels)

    def _cut(self, array: jax.Array, axis: int, width: int) -> jax.Array:
        """To [devices, ...], with `width` along `axis`. Zeros fill what is missing."""
        axis %= array.ndim
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, width * self._shard.degree - array.shape[axis])
        shape = (*array.shape[:axis], self._shard.degree, width, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)

    def _with_copied_kv_heads(self, layer: Parameters) -> Parameters:
        copies = self._shard.kv_heads * self._shard.degree // self._spec.num_kv_heads

        def copied(array: jax.Array) -> jax.Array:
            heads = array.reshape(*array.shape[:-1], -1, self._spec.head_dim)
            return jnp.repeat(heads, copies, -2).reshape(*array.shape[:-1], -1)

        return {
            name: copied(array)
            if name.startswith(("attention/key/", "attention/value/"))
            else array
            for name, array in layer.items()
        }

    def _copies(self, array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array.astype(jnp.float32), (self._shard.degree, *array.shape))
