"""The settings of JAX that the engine's own code assumes, whatever a trainer has chosen."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np


@contextmanager
def own_settings() -> Iterator[None]:
    """They hold only on this thread, and only inside the block."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ())),
    ):
        yield
