"""Drawing tokens, and their logprobs, in the C++ kernels."""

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


def logprobs(
    logits: jax.Array,
    rows: jax.Array,
    vocabulary: tuple[int, int],
    alternatives: int,
    is_normalized: bool,
) -> jax.Array:
    """As `records` of executor/logprobs.py, but it reads its rows of `logits` in place.

    Each of `rows` is one of those, another for the alternatives, and a token, or -1 if unused.
    """
    result = jax.ShapeDtypeStruct((len(rows), 2 + 2 * alternatives), jnp.int32)
    usable, modelled = map(np.int64, vocabulary)
    return jax.ffi.ffi_call("jaxinfer_logprobs", result)(
        logits, rows, usable=usable, modelled=modelled, is_normalized=is_normalized
    )
