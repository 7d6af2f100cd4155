"""Drawing tokens in the C++ kernels."""

import jax
import jax.numpy as jnp
import numpy as np

FIELDS = (
    *("source", "position", "top_k", "seed_high", "seed_low", "choice"),
    *("temperature", "top_p", "min_p"),
)


def draw(logits: jax.Array, rows: dict[str, jax.Array], usable: int, is_greedy: bool) -> jax.Array:
    """A token for each of the sampler's rows, from its `source` among the whole rows of logits."""
    words = [jax.lax.bitcast_convert_type(rows[name], jnp.int32) for name in FIELDS]
    settings = jnp.concatenate(words, -1)
    result = jax.ShapeDtypeStruct((len(settings),), jnp.int32)
    return jax.ffi.ffi_call("jaxinfer_draw", result)(
        logits, settings, usable=np.int64(usable), is_greedy=is_greedy
    )
