"""The settings of JAX that the engine's own code assumes, whatever a trainer has chosen."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np

from jaxinfer.platform import private

# Collectives are matched by a program's fingerprint, which covers the Python stack that traced it.
# Hosts whose stacks differ would wait for each other forever. These settings leave the stack out,
# and keep JAX's cache from returning a program that was compiled with one.
ACROSS_HOSTS = {
    "jax_traceback_in_locations_limit": 0,
    "jax_compilation_cache_include_metadata_in_key": True,
}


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
        private.thread_settings(ACROSS_HOSTS if jax.distributed.is_initialized() else {}),
    ):
        yield
