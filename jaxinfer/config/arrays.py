"""NumPy's and JAX's arrays, where a request takes Python's numbers and lists."""

from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """An array as a number or as nested lists. Anything else stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def plain_seed(seed: Any) -> Any:
    """One of JAX's keys, typed or raw, stands for the 64 bits that it holds."""
    if str(getattr(seed, "dtype", "")).startswith("key<") and not seed.shape:
        import jax

        seed = jax.random.key_data(seed)
    if getattr(seed, "shape", None) in ((2,), (4,)) and seed.dtype == np.uint32:
        high, low = np.bitwise_xor.reduce(np.asarray(seed).reshape(-1, 2)).tolist()
        return high << 32 | low
    return seed if getattr(seed, "shape", ()) else plain(seed)
