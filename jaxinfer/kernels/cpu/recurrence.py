"""Recurrences in the C++ kernels."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxinfer.kernels.cpu.rows import CpuRows
from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.recurrence import Convolution, DeltaShape, MambaShape, RecurrenceShape
from jaxinfer.kernels.weight import pad_to
from jaxinfer.kernels.xla.recurrence import Operands, XlaRecurrence

STRIP = 32  # columns of a head's matrix that are stored together


@dataclass(frozen=True)
class CpuRecurrence(XlaRecurrence):
    name = "cpu"
    rows = CpuRows()

    def state_shapes(self, shape: RecurrenceShape) -> tuple[tuple[int, ...], ...]:
        tail = shape.width - 1, shape.channels
        if isinstance(shape, DeltaShape):
            return tail, (shape.value_heads, -(-shape.value_dim // STRIP), shape.key_dim, STRIP)
        if isinstance(shape, MambaShape):
            return tail, (shape.heads, -(-shape.head_dim // STRIP), shape.state_size, STRIP)
        return (tail,)

    def convolve(
        self, x: jax.Array, weights: Convolution, tails: jax.Array, metadata: StateMetadata
    ) -> tuple[jax.Array, jax.Array]:
        return _call("jaxinfer_convolve", tails, metadata, x, weights.taps, weights.bias)

    def scan(
        self, operands: Operands, matrices: jax.Array, metadata: StateMetadata, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        """The strips suit either order, so `transposed` changes nothing."""
        queries, keys, values, log_decay, beta = operands
        tokens, heads, value_dim = values.shape
        padded = pad_to(values, (tokens, heads, matrices.shape[2] * STRIP))
        inputs = padded, queries, keys, self.rows.apply("exp", log_decay), beta
        y, matrices = _call("jaxinfer_scan", matrices, metadata, *inputs)
        return y[..., :value_dim], matrices


def _call(
    kernel: str, pool: jax.Array, metadata: StateMetadata, x: jax.Array, *others: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """A result like x, and the pool, updated in place. None goes as an empty array."""
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x, pool)]
    arrays = [jnp.zeros(0, jnp.float32) if other is None else other for other in others]
    y, pool = jax.ffi.ffi_call(kernel, results, input_output_aliases={0: 1})(
        pool, metadata.rows, metadata.query_lens, metadata.seq_lens, x, *arrays
    )
    return y, pool
