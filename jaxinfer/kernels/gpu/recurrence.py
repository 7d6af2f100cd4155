"""The delta rule and Mamba-2 on a GPU, through our Pallas kernel. XLA fuses what comes before."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxinfer.kernels.gpu.recurrence_kernel import (
    KEY_ALIGNMENT,
    LINE_ALIGNMENT,
    MAX_KEY_DIM,
    Spans,
    Tokens,
    run_sequences,
    run_token_by_token,
)
from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.recurrence import DeltaShape, RecurrenceShape
from jaxinfer.kernels.xla.recurrence import Operands, XlaRecurrence


@dataclass(frozen=True)
class GpuRecurrence(XlaRecurrence):
    name = "gpu"

    def unsupported(self, shape: RecurrenceShape) -> str | None:
        for _, value_dim, key_dim in self.state_shapes(shape)[1:]:
            if key_dim % KEY_ALIGNMENT or key_dim > MAX_KEY_DIM:
                return (
                    f"it needs a recurrence's keys to be a multiple of {KEY_ALIGNMENT} wide, up to "
                    f"{MAX_KEY_DIM}, not {key_dim}"
                )
            if value_dim % LINE_ALIGNMENT:
                return (
                    f"it needs a recurrence's values to be a multiple of {LINE_ALIGNMENT} wide, "
                    f"not {value_dim}"
                )
        return None

    def state_shapes(self, shape: RecurrenceShape) -> tuple[tuple[int, ...], ...]:
        """Every matrix is transposed, as the portable path has only Mamba's."""
        portable = super().state_shapes(shape)
        if isinstance(shape, DeltaShape):
            return portable[0], (shape.value_heads, shape.value_dim, shape.key_dim)
        return portable

    def scan(
        self, operands: Operands, matrices: jax.Array, metadata: StateMetadata, transposed: bool
    ) -> tuple[jax.Array, jax.Array]:
        queries, keys, values, log_decay, beta = operands
        counts = metadata.query_lens
        resumes = (metadata.seq_lens > counts).astype(jnp.int32)
        spans = Spans(metadata.rows, jnp.cumsum(counts) - counts, counts, resumes)
        run = run_token_by_token if self.batch_invariant else run_sequences
        return run(matrices, spans, Tokens(queries, keys, values, jnp.exp(log_decay), beta))
