"""From a checkpoint's plain parameters to each device's fused, padded and packed piece."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxinfer.kernels.interfaces import Kernels
from jaxinfer.model.sharding import AXIS, REPLICATED, SHARDED, Shard
from jaxinfer.platform.compile_cache import can_run, compiled
from jaxinfer_convert.quantization import quantize
from jaxinfer_convert.spec import ModelSpec, QuantizationSpec, Shape, input_axis
from jaxinfer_convert.store import BATCH_BYTES, Checkpoint

Parameters = dict[str, jax.Array]
Weights = dict[str, Any]  # by part: "embed", "layers/0", ..., "final_norm", "head"
TOWER_PARTS = "patches", "tower", "projector"


class WeightLoader:
    def __init__(
        self,
        spec: ModelSpec,
        stored_dtype: str,
        kernels: Kernels,
        mesh: Mesh,
        served: QuantizationSpec | None = None,
    ) -> None:
        """`served` names the matrices to hold in 8 bits, however they are stored."""
        self._spec = spec
        self._kernels = kernels
        self._mesh = mesh
        self._served = served
        self._shard = Shard.of(spec, mesh.size)
        self._parts: dict[str, dict[str, jax.ShapeDtypeStruct]] = {}
        self._arrangers: dict[str, Any] = {}
        dtypes = spec.parameter_dtypes(stored_dtype)
        for path, shape in spec.parameter_shapes().items():
            words = path.split("/")
            depth = 2 if words[1].isdecimal() else 1
            sharding = NamedSharding(mesh, self._stored_spec(path, shape))
            leaf = jax.ShapeDtypeStruct(shape, dtypes[path], sharding=sharding)
            self._parts.setdefault("/".join(words[:depth]), {})["/".join(words[depth:])] = leaf

    def abstract(self) -> Weights:
        """The shapes that `parts` yields, without reading anything."""
        pieces = NamedSharding(self._mesh, SHARDED)
        weights = {part: self._arranger(part).out_info for part in self._parts}
        return jax.tree.map(
            lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=pieces), weights
        )

    def parts(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
        """Each part with its weights. Only one batch of them is ever held in both forms."""
        for parts in self._batches():
            stored = checkpoint.restore(
                {
                    f"{part}/{name}": leaf.sharding
                    for part in parts
                    for name, leaf in self._parts[part].items()
                }
            )
            for part in parts:
                leaves = {name: stored.pop(f"{part}/{name}") for name in self._parts[part]}
                yield part, jax.block_until_ready(self._arranger(part)(leaves))

    def _batches(self) -> Iterator[list[str]]:
        batch: list[str] = []
        size = 0
        for part, leaves in self._parts.items():
            part_size = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves.values())
            if batch and size + part_size > BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(part)
            size += part_size
        yield batch

    def _stored_spec(self, name: str, shape: Shape) -> PartitionSpec:
        """Each device reads the slice that it keeps, where that needs no padding."""
        axis = len(shape) - (2 if name.endswith(("embedding", "out/kernel", "down/kernel")) else 1)
        is_whole = len(shape) == 1 or name.startswith(TOWER_PARTS) or name.endswith("_scale")
        if is_whole or shape[axis] % self._mesh.size:
            return REPLICATED
        return PartitionSpec(*[None] * axis, AXIS)

    def _arranger(self, part: str) -> Any:
        """One program serves all the parts that are alike."""
        kind, leaves = part.partition("/")[0], self._parts[part]
        paths = self._served.paths if self._served else ()
        narrow = [name for name in leaves if f"{part}/{name}" in paths]
        identity = repr((kind, leaves, narrow))

        def arrange(stored: Parameters) -> Any:
            stacked = self._stacked(kind, self._as_served(stored, narrow))
            return jax.tree.map(lambda stack: stack.reshape(-1, *stack.shape[2:]), stacked)

        if identity not in self._arrangers:
            devices, pieces = list(self._mesh.devices.flat), NamedSharding(self._mesh, SHARDED)
            facts = identity, self._spec, self._kernels, self._served
            self._arrangers[identity] = (
                compiled(arrange, [leaves], devices, facts, out_shardings=pieces)
                if can_run(devices[0])
                else jax.jit(arrange).trace(leaves)  # which tells the shapes
            )
        return self._arrangers[identity]

    def _as_served(self, part: Parameters, narrow: list[str]) -> Parameters:
        """The `narrow` matrices get 8 bits and a scale for each output. The others get no scale."""
        part, stored, served = dict(part), self._spec.quantization, self._served
        is_kept = stored and served and (stored.kind, stored.block) == (served.kind, 0)
        for name in [name for name in part if not name.endswith("_scale")]:
            axis = input_axis(name)
            if stored and f"{name}_scale" in part:
                if is_kept and name in narrow:
                    continue
                inputs = part[name].shape[axis]
                blocks = np.arange(inputs) // (stored.block or inputs)
                scales = part.pop(f"{name}_scale").take(blocks, axis)
                part[name] = part[name].astype(jnp.float32) * scales
            if served and name in narrow:
                part[name], part[f"{name}_scale"] = quantize(part[name], served.kind, axis)
        return part

    def _stacked(self, kind: str, part: Parameters) -> Any:
        """The devices' pieces, on a new first axis."""
        match kind:
            case "embed":
                head = {name.replace("embedding", "kernel"): leaf.T for name, leaf in part.items()}
                return self._stacked("head", head)
            case "head":
                named = {f"head/{name}": leaf for name, leaf in part.items()}
                return self._by_outputs(named, {"head": self._shard.vocab})
            case "positions":
                return self._copies(part["embedding"])
            case "layers":
                return self._layer(part)
            case "final_norm":
                return self._norm(part)
        modules: dict[str, Parameters] = {}
        for name, array in part.items():  # of the vision tower
            module, leaf = name.split("/")
            copies = self._copies(array)
            modules.setdefault(module, {})[leaf] = (
                self._pack(copies) if leaf == "kernel" else copies
            )
        return modules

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
        first = next(iter(widths))
        if f"{first}/kernel_scale" in layer:
            weights["scale"] = fused("kernel_scale")[..., 0, :]
        if f"{first}/bias" in layer:
            weights["bias"] = fused("bias").astype(jnp.float32)
        return weights

    def _by_inputs(self, layer: Parameters, name: str, width: int) -> Parameters:
        weights = {"kernel": self._pack(self._cut(layer[f"{name}/kernel"], -2, width))}
        if f"{name}/kernel_scale" in layer:
            weights["scale"] = self._copies(layer[f"{name}/kernel_scale"][..., 0, :])
        if f"{name}/bias" in layer:
            weights["bias"] = self._copies(layer[f"{name}/bias"])
        return weights

    def _pack(self, kernels: jax.Array) -> jax.Array:
        """From [devices, in, out], or [devices, experts, in, out]."""
        pack = self._kernels.pack if kernels.ndim == 3 else jax.vmap(self._kernels.pack_expert)
        return jax.vmap(pack)(kernels)

    def _cut(self, array: jax.Array, axis: int, width: int) -> jax.Array:
        """To [devices, ...], with `width` along `axis`. Zeros fill what is missing."""
        axis %= array.ndim
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, width * self._shard.tp_size - array.shape[axis])
        shape = (*array.shape[:axis], self._shard.tp_size, width, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)

    def _with_copied_kv_heads(self, layer: Parameters) -> Parameters:
        copies = self._shard.kv_heads * self._shard.tp_size // self._spec.num_kv_heads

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
        return jnp.broadcast_to(array.astype(jnp.float32), (self._shard.tp_size, *array.shape))
