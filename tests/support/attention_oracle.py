"""A dense float64 attention, and a driver that takes any backend through ragged batches."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams


def exact(values, dtype):
    """Random values that `dtype` holds exactly, so that only the kernel's own error is left."""
    return np.asarray(jnp.asarray(values, dtype), np.float32)


def dense_attention(queries, keys, values, params):
    keys, values = (np.repeat(a, queries.shape[1] // a.shape[1], 1) for a in (keys, values))
    scores = np.einsum("thd,khd->htk", queries.astype(float), keys) * params.scale
    distances = np.subtract.outer(np.arange(len(keys)), np.arange(len(keys)))
    if params.soft_cap:
        scores = params.soft_cap * np.tanh(scores / params.soft_cap)
    if params.slopes is not None:
        scores -= params.slopes[:, None, None] * distances
    if params.is_causal:
        is_seen = (distances >= 0) & (distances < (params.window or np.inf))
        scores = np.where(is_seen, scores, -np.inf)
    if params.sinks is not None:  # as one more key, whose value is zero
        scores = np.dstack([scores, np.tile(params.sinks[:, None], len(keys))])
        values = np.pad(values, [(0, 1), (0, 0), (0, 0)])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("htk,khd->thd", weights / weights.sum(-1, keepdims=True), values)


def latent_dim_of(sequences):
    """Values that are shorter than their keys are the keys' first elements."""
    _, keys, values = sequences[0]
    return values.shape[2] if values.shape != keys.shape else 0


def attending(backend, params, latent_dim):
    def attend(queries, keys, values, cache, metadata):
        values = None if latent_dim else values
        return backend.attend(queries, keys, values, cache, metadata, params, latent_dim)

    return attend


def paged_attention(backend, sequences, seed, params, bucket=96, **jit_options):
    """Feeds the sequences in random chunks, through shuffled pages of a pool full of NaN.

    A page that has left its window points at NaN again, as when another sequence has taken it.
    """
    draw, size = np.random.RandomState(seed), backend.page_size
    width = max(len(queries) for queries, _, _ in sequences) // size + 1
    table = draw.permutation(len(sequences) * width).reshape(-1, width).astype(np.int32)
    latent_dim = latent_dim_of(sequences)
    shape = backend.cache_shape(table.size + 1, *sequences[0][1].shape[1:], latent_dim)
    nan = np.iinfo(shape.dtype).max if shape.dtype.kind == "u" else np.nan  # some store raw bits
    cache = backend.layer_cache([jnp.full(shape.shape, nan, shape.dtype)], level=0, depth=1)
    attend = jax.jit(attending(backend, params, latent_dim), donate_argnums=3, **jit_options)
    done, results = [0] * len(sequences), [[] for _ in sequences]

    def padded(parts, length):
        joined = np.concatenate(parts)
        return np.pad(joined, [(0, length - len(joined))] + [(0, 0)] * (joined.ndim - 1))

    while any(done[s] < len(sequence[0]) for s, sequence in enumerate(sequences)):
        for s, length in enumerate(done if params.window else ()):
            table[s, : max(0, length + 1 - params.window) // size] = table.size
        wanted = [draw.choice([1, 1, draw.randint(2, bucket // len(done))]) for _ in sequences]
        counts = [min(n, len(sequences[s][0]) - done[s]) for s, n in enumerate(wanted)]
        rows = sorted((s for s, n in enumerate(counts) if n), key=lambda s: counts[s] > 1)
        spans = [np.arange(done[s], done[s] + counts[s]) for s in rows]
        spanned = list(zip(rows, spans, strict=True))
        metadata = AttentionMetadata(
            sum(counts),
            padded(spans, bucket),
            padded([table[s, span // size] for s, span in spanned], bucket),
            padded([rows], 5),
            padded([[counts[s] for s in rows]], 5),
            padded([[span[-1] + 1 for span in spans]], 5),
            table.copy(),
        )
        new = [padded([sequences[s][i][span] for s, span in spanned], bucket) for i in range(3)]
        out, cache = attend(*new, cache, jax.tree.map(np.int32, metadata))
        parts = np.split(np.asarray(out), np.cumsum([counts[s] for s in rows]))
        for s, part in zip(rows, parts, strict=False):
            results[s].append(part)
            done[s] += counts[s]
    return [np.concatenate(parts) for parts in results]


def random_sequences(dtype, heads, kv_heads, head_dim, lengths=(1, 37, 530), latent_dim=0):
    draw = np.random.RandomState(1)
    sequences = [
        [exact(draw.randn(length, h, head_dim), dtype) for h in (heads, kv_heads, kv_heads)]
        for length in lengths
    ]
    return [[q, k, k[..., :latent_dim] if latent_dim else v] for q, k, v in sequences]


def check_encoder_attention(backend, tolerance, lengths=(1, 70, 3, 150), bucket=240):
    """Whole sequences in one step. One of them is NaN, which the others must not notice."""
    sequences, size = random_sequences(backend.dtype, 3, 3, 32, lengths), backend.page_size
    sequences[2][1] = sequences[2][1].copy()
    sequences[2][1][-1, 0, 0] = np.nan
    params, width = AttentionParams(32**-0.5, is_causal=False), max(lengths) // size + 1
    table = np.arange(len(lengths) * width)[::-1].reshape(-1, width)
    positions = np.concatenate([np.arange(length) for length in lengths])
    pages = table[np.repeat(range(len(lengths)), lengths), positions // size]

    def padded(array, length=bucket):
        return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (np.ndim(array) - 1))

    rows = (padded(each, len(lengths) + 2) for each in (range(len(lengths)), lengths, lengths))
    metadata = AttentionMetadata(sum(lengths), padded(positions), padded(pages), *rows, table)
    shape = backend.cache_shape(table.size, 3, 32)
    cache = backend.layer_cache([jnp.zeros(shape.shape, shape.dtype)], level=0, depth=1)
    inputs = (padded(np.concatenate(parts)) for parts in zip(*sequences, strict=True))
    out, _ = jax.jit(attending(backend, params, 0))(
        *inputs, cache, jax.tree.map(np.int32, metadata)
    )
    for index, own in enumerate(np.split(np.asarray(out), np.cumsum(lengths))[:-1]):
        if index == 2:
            assert np.isnan(own).any((1, 2)).all()
        else:
            np.testing.assert_allclose(
                own, dense_attention(*sequences[index], params), atol=tolerance
            )
