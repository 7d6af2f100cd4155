"""NumPy's and JAX's arrays, where a request takes Python's numbers and lists."""

import hashlib
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """An array as a number or as nested lists. Anything else stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def plain_seed(seed: Any) -> Any:
    """One of JAX's keys, typed or raw, stands for its 64 bits, or a hash of a longer one."""
    if str(getattr(seed, "dtype", "")).startswith("key<") and not seed.shape:
        import jax

        seed = jax.random.key_data(seed)
    if getattr(seed, "shape", None) in ((2,), (4,)) and seed.dtype == np.uint32:
        words = np.asarray(seed).astype(">u4").tobytes()
        return int.from_bytes(words if len(words) == 8 else hashlib.sha256(words).digest()[:8])
    return seed if getattr(seed, "shape", ()) else plain(seed)
