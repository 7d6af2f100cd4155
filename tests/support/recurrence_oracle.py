"""Token-by-token float64 recurrences, and a driver that takes any backend through ragged steps."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.kernels.interfaces import StateMetadata
from jaxinfer.kernels.recurrence import ConvShape, DeltaShape
from jaxinfer.kernels.recurrence_check import operation, random_inputs, random_weights


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def convolved(x, convolution):
    taps, bias = convolution
    padded = np.pad(x.astype(float), ((len(taps) - 1, 0), (0, 0)))
    y = sum(tap * padded[i : i + len(x)] for i, tap in enumerate(taps))
    return y if bias is None else y + bias


def plain_delta(shape, weights, qkv, b, a):
    qkv, edge = convolved(qkv, weights.convolution), shape.key_heads * shape.key_dim
    state, results = np.zeros((shape.value_heads, shape.key_dim, shape.value_dim)), []
    for t, row in enumerate(qkv * sigmoid(qkv)):
        qk = row[: 2 * edge].reshape(2, shape.key_heads, -1)
        qk = qk / np.sqrt((qk * qk).sum(-1, keepdims=True) + 1e-6)
        q, k = qk.repeat(shape.value_heads // shape.key_heads, 1)
        v = row[2 * edge :].reshape(shape.value_heads, -1)
        rate = np.exp(weights.a_log) * np.logaddexp(0, a[t] + weights.dt_bias)
        state *= np.exp(-rate)[:, None, None]
        change = sigmoid(b[t])[:, None] * (v - np.einsum("hk,hkv->hv", k, state))
        state += k[:, :, None] * change[:, None]
        results.append(np.einsum("hk,hkv->hv", q, state) / shape.key_dim**0.5)
    return np.array(results)


def plain_mamba(shape, weights, xbc, dt):
    xbc, edge = convolved(xbc, weights.convolution), shape.heads * shape.head_dim
    state, results = np.zeros((shape.heads, shape.head_dim, shape.state_size)), []
    for t, row in enumerate(xbc * sigmoid(xbc)):
        x = row[:edge].reshape(shape.heads, -1)
        b, c = row[edge:].reshape(2, shape.groups, -1).repeat(shape.heads // shape.groups, 1)
        step = np.clip(np.logaddexp(0, dt[t] + weights.dt_bias), *shape.dt_limit)[:, None, None]
        state *= np.exp(-np.exp(weights.a_log)[:, None, None] * step)
        state += step * x[:, :, None] * b[:, None]
        results.append(np.einsum("hpn,hn->hp", state, c) + weights.skip[:, None] * x)
    return np.array(results)


def plain_recurrence(shape, weights, inputs):
    """The results for one whole sequence."""
    if isinstance(shape, ConvShape):
        return convolved(*inputs, weights)
    return (plain_delta if isinstance(shape, DeltaShape) else plain_mamba)(shape, weights, *inputs)


def ragged_recurrence(
    backend, shape, weights, sequences, seed, bucket=160, max_sequences=8, **jit_options
):
    """Feeds the sequences in random chunks, through shuffled rows of a pool full of NaN.

    The tokens of padding are NaN too, and unused sequences point at the rows of live ones. After
    each step, every row outside it must be as it was.
    """
    draw, lengths = np.random.default_rng(seed), [len(inputs[0]) for inputs in sequences]
    pool_rows = len(sequences) + 3
    own_rows = draw.permutation(pool_rows)[: len(sequences)]
    state = [jnp.full((pool_rows, *each), np.nan) for each in backend.state_shapes(shape)]
    recur = jax.jit(operation(backend, shape), donate_argnums=len(sequences[0]) + 1, **jit_options)
    done, results = np.zeros(len(sequences), int), [[] for _ in sequences]

    def padded(values, length, filler):
        return np.concatenate([values, np.full((length - len(values), *values.shape[1:]), filler)])

    while (done < lengths).any():
        counts = np.zeros_like(done)
        for s in draw.permutation(len(sequences))[:max_sequences]:
            wanted = draw.choice([0, 1, 1, 1, 2, 3, draw.integers(bucket), bucket])
            counts[s] = min(wanted, lengths[s] - done[s], bucket - counts.sum())
        order = sorted(draw.permutation(np.flatnonzero(counts)), key=lambda s: counts[s] > 1)
        if not order:
            continue
        metadata = StateMetadata(
            num_tokens=counts.sum(),
            rows=padded(own_rows[order], max_sequences, draw.choice(own_rows)),
            query_lens=padded(counts[order], max_sequences, 0),
            seq_lens=padded((done + counts)[order], max_sequences, 0),
        )
        chunks = [[a[done[s] : done[s] + counts[s]] for a in sequences[s]] for s in order]
        inputs = [
            padded(np.concatenate(parts), bucket, np.float32("nan"))
            for parts in zip(*chunks, strict=True)
        ]
        others = np.setdiff1d(np.arange(pool_rows), own_rows[order])
        before = [np.array(array)[others] for array in state]
        out, state = recur(*inputs, weights, list(state), jax.tree.map(np.int32, metadata))
        for array, expected in zip(state, before, strict=True):
            np.testing.assert_array_equal(np.array(array)[others], expected, "another's row")
        for s, part in zip(order, np.split(np.array(out), np.cumsum(counts[order])), strict=False):
            results[s].append(part)
        done += counts
    return [np.concatenate(parts) for parts in results]


def assert_matches(backend, shape, seed=0, lengths=(1, 2, 37, 90, 260), tolerance=1e-4, **sizes):
    """Within `tolerance` of the largest result, beside one more sequence that is all NaN.

    `sizes` are the `bucket` and `max_sequences` of `ragged_recurrence`.
    """
    draw = np.random.default_rng(seed)
    weights = random_weights(shape, draw)
    sequences = [random_inputs(shape, length, draw) for length in lengths]
    poisoned = [array * np.nan for array in random_inputs(shape, max(lengths) // 2 + 1, draw)]
    results = ragged_recurrence(backend, shape, weights, [*sequences, poisoned], seed, **sizes)
    expected = np.concatenate([plain_recurrence(shape, weights, inputs) for inputs in sequences])
    limit = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(np.concatenate(results[:-1]), expected, rtol=0, atol=limit)
