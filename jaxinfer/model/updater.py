"""From a WeightUpdate to served weights, one unit at a time, as the loader makes them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxinfer.model.loader import Sources, as_served
from jaxinfer.model.sharding import SHARDED, shard, stored_partition
from jaxinfer.model.sources import ArraySource, MatrixSource
from jaxinfer.platform.compile_cache import compiled
from jaxinfer.platform.placement import placed
from jaxinfer.platform.settings import own_settings
from jaxinfer_convert.encoding import encoded
from jaxinfer_convert.spec import Parameter, Parameters, leaves_of
from jaxinfer_convert.update import Piece, WeightUpdate, describe_view

# Bytes that differ in every bit, and are ordinary numbers when repeated in any float type.
PATTERNS = 0x55, 0xAA


@dataclass(frozen=True, repr=False)
class _Input:
    """How a program makes one parameter. Like units have equal ones."""

    leaves: dict[str, Parameter]  # as stored, by the ends of their paths
    is_kernel: bool
    num_experts: int
    pieces: tuple[tuple[int, Piece], ...]  # each with its tensor's place among the arguments

    def __repr__(self) -> str:
        pieces = [(i, p.leaf, p.expert, *map(describe_view, p.views)) for i, p in self.pieces]
        return repr((self.leaves, self.is_kernel, self.num_experts, pieces))

    @property
    def is_new(self) -> np.ndarray:
        """For each expert, or for the parameter."""
        experts = {piece.expert for _, piece in self.pieces}
        if None in experts or not self.num_experts or not experts:
            return np.array(bool(experts))
        return np.array([expert in experts for expert in range(self.num_experts)])

    def stored(self, tensors: list[jax.Array], block: int, mesh: Mesh) -> dict[str, jax.Array]:
        """Its leaves, with zeros for whatever is not given. Floats keep the dtype they came in."""
        given: dict[str, dict[int | None, jax.Array]] = defaultdict(dict)
        for place, piece in self.pieces:
            array = tensors[place]
            for view in piece.views:
                array = view(array)
            given[piece.leaf][piece.expert] = array
        if not given:
            return {end: jnp.zeros(leaf.shape, leaf.dtype) for end, leaf in self.leaves.items()}
        leaves = {end: self._stacked(by_expert) for end, by_expert in given.items()}
        if len(leaves) < len(self.leaves):
            return encoded(leaves[""], self.leaves[""], self.is_kernel, block, mesh)
        return leaves

    def _stacked(self, by_expert: dict[int | None, jax.Array]) -> jax.Array:
        if None in by_expert:
            return by_expert[None]
        zeros = jnp.zeros_like(next(iter(by_expert.values())))
        return jnp.stack([by_expert.get(expert, zeros) for expert in range(self.num_experts)])


class WeightUpdater:
    """Its programs are compiled once for each kind of unit and each layout of its tensors."""

    def __init__(
        self, sources: Sources, declared: Parameters, stored: Parameters, block: int, mesh: Mesh
    ) -> None:
        self._declared, self._stored, self._block, self._mesh = declared, stored, block, mesh
        self._sources: dict[str, list[Any]] = defaultdict(list)  # by unit
        for source in sources:
            self._sources[source.unit].append(source)
        self._programs: dict[str, Any] = {}
        # A CPU may run these programs before their launch returns, so they have a thread. It is
        # kept, because each new one would get a heap of its own, and leave freed memory there.
        self._thread = ThreadPoolExecutor(1, "weight-updater")

    def weights(
        self, update: WeightUpdate, current: Callable[[str], Any]
    ) -> Iterator[tuple[str, Any]]:
        """Each weight that changes, with its name. `current` gives a served one, or None.

        The devices arrange one unit while the caller stores the last.
        """
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in update.pieces:
            pieces[piece.path].append(piece)

        def is_changed(source: Any) -> bool:
            return any(f"{source.unit}/{path}" in pieces for path, _ in source.parameters)

        changed = {
            unit: own
            for unit, sources in self._sources.items()
            if (own := list(filter(is_changed, sources)))
        }
        arranged: dict[str, Any] = {}
        for unit, sources in changed.items():
            arranging = self._thread.submit(self._arrange, unit, sources, pieces, update, current)
            try:
                yield from jax.block_until_ready(arranged).items()
            finally:  # it reads the served weights, which the caller may free next
                wait([arranging])
            arranged = arranging.result()
        yield from jax.block_until_ready(arranged).items()

    @own_settings()
    def _arrange(
        self,
        unit: str,
        sources: Sources,
        pieces: dict[str, list[Piece]],
        update: WeightUpdate,
        current: Callable[[str], Any],
    ) -> dict[str, Any]:
        places: dict[str, int] = {}
        inputs: dict[str, _Input] = {}
        for own in (own for source in sources for own, _ in source.parameters):
            path = f"{unit}/{own}"
            leaves = leaves_of(path, self._stored)
            inputs[own] = _Input(
                leaves={leaf.removeprefix(path): self._stored[leaf] for leaf in leaves},
                is_kernel=self._declared[path].input_axis == -2,
                num_experts=self._declared[path].num_experts,
                pieces=tuple(
                    (places.setdefault(piece.tensor, len(places)), piece)
                    for piece in sorted(pieces.get(path, ()), key=lambda p: (p.leaf, p.expert or 0))
                ),
            )
        read = update.read(list(places))
        tensors = [placed(read[name], self._mesh) for name in places]
        kept = [
            None if all(inputs[own].is_new.all() for own, _ in s.parameters) else current(s.name)
            for s in sources
        ]
        sources = [self._oriented(source, inputs) for source in sources]
        weights = self._program(sources, inputs, tensors, kept)(tensors, kept)
        return dict(zip((source.name for source in sources), weights, strict=True))

    def _oriented(self, source: Any, inputs: dict[str, _Input]) -> Any:
        """Hugging Face's matrices, which come through views, and all embeddings are [out, in]."""
        if not isinstance(source, MatrixSource) or self._mesh.size > 1:
            return source
        own = [inputs[path] for path, _ in source.parameters]
        has_views = any(piece.views for each in own for _, piece in each.pieces)
        return replace(source, is_transposed=has_views or not own[0].is_kernel)

    def _program(
        self, sources: Sources, inputs: dict[str, _Input], tensors: list[jax.Array], kept: list[Any]
    ) -> Any:
        mesh = self._mesh

        def update_weights(tensors: list[jax.Array], kept: list[Any]) -> list[Any]:
            stored = {
                own + end: jax.lax.with_sharding_constraint(
                    leaf, NamedSharding(mesh, stored_partition(each.leaves[end], mesh.size))
                )
                for own, each in inputs.items()
                for end, leaf in each.stored(tensors, self._block, mesh).items()
            }
            return [
                as_served(source.build(stored))
                if old is None
                else merged(source, stored, old, [inputs[p].is_new for p, _ in source.parameters])
                for source, old in zip(sources, kept, strict=True)
            ]

        shapes = [(tensor.shape, tensor.dtype.name) for tensor in tensors]
        identity = repr((sources, inputs, shapes, [old is None for old in kept], self._block))
        if identity not in self._programs:
            self._programs[identity] = compiled(
                update_weights,
                [tensors, kept],
                list(mesh.devices.flat),
                identity,
                out_shardings=NamedSharding(mesh, SHARDED),
            )
        return self._programs[identity]


def merged(
    source: ArraySource | MatrixSource, stored: Any, old: Any, is_new: list[np.ndarray]
) -> Any:
    """A fused weight with only some of its parameters, or some of their experts, replaced.

    Every backend's layout only moves bits about. So two weights that are packed from patterns,
    which differ just in the new parameters, differ in just the bits that hold those.
    """
    parts = source.parts(stored)
    # By device, and by expert. The barrier stops the compiler from making the masks constants.
    flags = jax.lax.optimization_barrier(
        [
            shard(jnp.asarray(own), parameter.axes[: own.ndim], source.tp_size)
            for own, (_, parameter) in zip(is_new, source.parameters, strict=True)
        ]
    )

    def patterned(other: int) -> Any:
        return [
            jax.tree.map(lambda like, own=own: _pattern(like, own, other), part)
            for part, own in zip(parts, flags, strict=True)
        ]

    def select(old: jax.Array, new: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
        mask = _bits(first) ^ _bits(second)
        return jax.lax.bitcast_convert_type(_bits(old) & ~mask | _bits(new) & mask, old.dtype)

    fused = (as_served(source.fuse(each)) for each in (parts, *map(patterned, PATTERNS)))
    return jax.tree.map(select, old, *fused)


def _pattern(like: jax.Array, flags: jax.Array, other: int) -> jax.Array:
    """The first pattern, with the `other` where the `flags` of its first axes are set."""
    if_set, otherwise = (
        np.full(like.dtype.itemsize, byte, np.uint8).view(like.dtype)[0]
        for byte in (other, PATTERNS[0])
    )
    flags = flags.reshape(flags.shape + (1,) * (like.ndim - flags.ndim))
    return jnp.broadcast_to(jnp.where(flags, if_set, otherwise), like.shape)


def _bits(array: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")
