"""Rounding a matrix to blocks of a few bits, with a search for each block's scale and min.

It runs in JAX, which fuses each trial into one pass over the weights.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer_convert.blocks import Blocks
from jaxinfer_convert.host_device import host_device
from jaxinfer_convert.spec import BlockFormat

WEIGHTS_AT_ONCE = 1 << 19
# The first guesses: how many steps a block's lowest and highest weights lie outside its codes.
_OVERHANGS = list(itertools.product((-0.3, 0.1, 0.5), repeat=2))
_DOWN_OR_UP = list(itertools.product((0.0, 1.0), repeat=2))
_LARGEST = 127  # of an int8 scale or min
_TINY = 1e-30

Trial = tuple[jax.Array, jax.Array, jax.Array]  # each block's error, scale and min


def rounded(matrix: np.ndarray, fmt: BlockFormat) -> Iterator[tuple[slice, Blocks]]:
    """Of [outputs, inputs], some outputs at a time. `fmt` has mins, and one super-block."""
    (outputs, inputs), cpu = matrix.shape, host_device()
    count = _outputs_at_once(outputs, inputs)
    for first in range(0, outputs, count):
        first = min(first, outputs - count)  # an overlap, so that one shape is compiled
        rows = slice(first, first + count)
        blocks = _round(jax.device_put(np.asarray(matrix[rows]), cpu), fmt.bits, fmt.block)
        yield rows, jax.device_get(blocks)


def rounded_whole(matrices: jax.Array, fmt: BlockFormat, mesh: jax.sharding.Mesh) -> Blocks:
    """As `rounded`, inside a program, for [any experts, outputs, inputs].

    Each device takes whole runs of outputs. In another shape, XLA would round some sums otherwise.
    """
    *experts, outputs, inputs = matrices.shape
    count, by_device = _outputs_at_once(outputs, inputs), jax.P(mesh.axis_names)
    padding = [(0, 0)] * len(experts) + [(0, -outputs % count), (0, 0)]
    runs = jnp.pad(matrices, padding).reshape(-1, count, inputs)
    blocks = jax.shard_map(
        lambda own: jax.lax.map(lambda run: _round(run, fmt.bits, fmt.block), own),
        mesh=mesh,
        in_specs=by_device,
        out_specs=by_device,
        check_vma=False,
    )(jnp.pad(runs, [(0, -len(runs) % mesh.size), (0, 0), (0, 0)]))
    return jax.tree.map(
        lambda part: part[: len(runs)].reshape(*experts, -1, part.shape[-1])[..., :outputs, :],
        blocks,
    )


def _outputs_at_once(outputs: int, inputs: int) -> int:
    return min(outputs, -(-WEIGHTS_AT_ONCE // inputs))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _round(matrix: jax.Array, bits: int, block: int) -> Blocks:
    # [block, outputs, blocks], so that vectors run across blocks.
    x = jnp.moveaxis(matrix.astype(jnp.float32).reshape(len(matrix), -1, block), -1, 0)
    top, lowest, highest = 2**bits - 1, x.min(0), x.max(0)
    # Large weights matter more than their error shows, so clipping them must cost more.
    size = abs(x) / jnp.maximum(jnp.maximum(highest, -lowest), _TINY)
    importance = size + jnp.sqrt((size * size).mean(0)) + 1e-3
    total = importance.sum(0)
    mean = (importance * x).sum(0) / total

    def codes(weights: jax.Array, scale: jax.Array, least: jax.Array) -> jax.Array:
        inverse = 1 / jnp.maximum(scale, _TINY)
        return jnp.clip(jnp.floor((weights + least) * inverse + 0.5), 0, top)

    def summed(term: Callable[[jax.Array], jax.Array]) -> jax.Array:
        return functools.reduce(operator.add, (importance[i] * term(x[i]) for i in range(block)))

    def judged(scale: jax.Array, least: jax.Array) -> Trial:
        error = summed(lambda w: jnp.square(codes(w, scale, least) * scale - least - w))
        return error, scale, least

    def refitted(overhang: jax.Array) -> Trial:
        """The least-squares line through the codes of a first guess."""
        step = (highest - lowest) / (top + overhang.sum())
        least = -lowest - overhang[0] * step
        middle = summed(lambda w: codes(w, step, least)) / total
        spread = summed(lambda w: jnp.square(codes(w, step, least) - middle))
        scale = summed(lambda w: codes(w, step, least) * (w - mean)) / jnp.maximum(spread, _TINY)
        scale = jnp.where(spread > 1e-6, scale, 0)
        return judged(scale, scale * middle - mean)

    def best(
        trial: Callable[[jax.Array], Trial], choices: list[tuple[float, ...]]
    ) -> list[jax.Array]:
        def better(so_far: Trial, choice: jax.Array) -> tuple[Trial, None]:
            new = trial(choice)
            keeps = so_far[0] <= new[0]  # never with a NaN, so that it shows in the scales
            return jax.tree.map(functools.partial(jnp.where, keeps), so_far, new), None

        worst = (jnp.full_like(mean, np.inf),) * 3
        return list(jax.lax.scan(better, worst, jnp.float32(choices))[0][1:])

    exact = best(refitted, _OVERHANGS)
    units = [jnp.maximum(abs(part).max(-1, keepdims=True) / _LARGEST, _TINY) for part in exact]

    def whole(index: int, up: jax.Array) -> jax.Array:
        count = jnp.floor(exact[index] / units[index]) + up[index]
        return jnp.clip(count, -_LARGEST, _LARGEST) * units[index]

    scale, least = best(lambda up: judged(whole(0, up), whole(1, up)), _DOWN_OR_UP)
    return Blocks(
        codes=jnp.moveaxis(codes(x, scale, least).astype(jnp.uint8), 0, -1).reshape(matrix.shape),
        scale=jnp.round(scale / units[0]).astype(jnp.int8),
        min=jnp.round(least / units[1]).astype(jnp.int8),
        super_scale=units[0],
        super_min=units[1],
    )
