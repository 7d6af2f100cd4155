"""What a caller may give as new weights: arrays in any tree, or a folder."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxinfer.errors import RequestError
from jaxinfer.platform.placement import placed
from jaxinfer.platform.settings import own_settings
from jaxinfer_convert.errors import CheckpointError
from jaxinfer_convert.folder_update import folder_update
from jaxinfer_convert.update import WeightNames, WeightUpdate


class NewWeights:
    def __init__(self, weights: Any, names: WeightNames) -> None:
        is_folder = isinstance(weights, str | os.PathLike)
        self._weights = Path(weights).expanduser().absolute() if is_folder else weights
        self._names = names
        self._update: WeightUpdate | None = None

    def __reduce__(self) -> Any:
        """Each following host opens a folder for itself."""
        return NewWeights, (self._weights, self._names)

    def open(self) -> WeightUpdate:
        if self._update is None:
            with _as_refusal(), own_settings():
                self._update = self._opened()
        return self._update

    def _opened(self) -> WeightUpdate:
        if isinstance(self._weights, Path):
            return folder_update(self._weights, self._names)
        arrays: dict[str, Any] = {}
        for name, leaf in named_leaves(self._weights):
            if name in arrays:
                raise CheckpointError(f"{name:.200} is given twice. Leave one out.")
            arrays[name] = _checked(name, leaf)
        update = self._names.update(arrays, lambda _: arrays)
        if update.tied and not _are_equal(*(arrays[name] for name in update.tied)):
            raise CheckpointError(
                f"This model ties {' and '.join(update.tied)}, and these differ. Give only one."
            )
        return update


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise RequestError(f"No weight has changed. {error}", "weights") from None


def named_leaves(weights: Any) -> Iterator[tuple[str, Any]]:
    """By their paths. vLLM's pairs of a name and a tensor are taken too."""
    if isinstance(weights, nnx.Module):
        weights = nnx.state(weights, nnx.Param)
    pairs: list[Any] = [("", weights)]
    if isinstance(weights, Mapping):
        pairs = list(weights.items())
    elif isinstance(weights, Iterable) and not hasattr(weights, "_fields"):
        pairs = list(weights)
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise CheckpointError("The weights have no names. Give a mapping from names to arrays.")
        key, tree = pair
        root = [str(part) for part in (key if isinstance(key, tuple) else [key]) if part != ""]
        leaves = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, nnx.Variable))
        for path, leaf in leaves:
            name = "/".join([*root, *(jax.tree_util.keystr((step,), simple=True) for step in path)])
            yield name, leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf


def _checked(name: str, array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.astype(np.float32) if array.dtype == np.float64 else np.asarray(array)
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        kind = type(array).__name__
        raise CheckpointError(f"{name!r:.200} is a {kind}. Give NumPy's or JAX's arrays, by name.")
    if array.is_deleted():
        raise CheckpointError(
            f"{name:.200} has been deleted or donated. Give the trainer's latest."
        )
    if not array.sharding.addressable_devices:
        raise CheckpointError(
            f"{name:.200} has no shard on this host. Move it to the engine's mesh."
        )
    return array


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, jax.Array) and isinstance(second, jax.Array):
        mesh = jax.sharding.Mesh(np.array(sorted(first.devices(), key=lambda d: d.id)), "all")
        first, second = placed(first, mesh), placed(second, mesh)
    if first.dtype == second.dtype:  # NumPy compares bfloat16 slowly, and a NaN equals nothing
        first, second = (array.view(f"uint{8 * array.dtype.itemsize}") for array in (first, second))
    return first.shape == second.shape and bool((first == second).all())
