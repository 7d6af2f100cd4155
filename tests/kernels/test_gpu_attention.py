"""The GPU's attention without a GPU: in Mosaic's interpreter, and through the real compiler."""

import itertools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import gpu_interpreter
from attention_oracle import (
    attending,
    dense_attention,
    latent_dim_of,
    paged_attention,
    random_sequences,
)
from gpu_interpreter import A10, A100, B200, H100
from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams, AttentionShape
from jaxinfer.platform.targets import Target
from serving import in_new_process

pytestmark = pytest.mark.accelerators

TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3}  # weights and results are rounded


def gpu_kernels(card, page_size=16, dtype="bfloat16", **options):
    from jaxinfer.kernels.gpu.attention import GpuAttention

    return GpuAttention(np.dtype(dtype), page_size, compute_capability=card, **options)


@pytest.fixture
def interpreted(card, monkeypatch):
    # The interpreter visits the unused jobs too, at a cost.
    monkeypatch.setattr("jaxinfer.kernels.gpu.attention.THREAD_BLOCKS", 8)
    with gpu_interpreter.interpreted(card, monkeypatch):
        yield


def last_step(kernels, sequences, counts, params, bucket):
    """Attends for each sequence's last tokens, over a pool that holds only what they may see."""
    size, (_, kv_heads, head_dim) = kernels.page_size, sequences[0][1].shape
    lengths = [len(queries) for queries, _, _ in sequences]
    width = max(lengths) // size + 2
    table = np.random.RandomState(0).permutation(len(counts) * width).reshape(-1, width)
    latent_dim = latent_dim_of(sequences)
    cache = np.full(kernels.cache_shape(table.size, kv_heads, head_dim, latent_dim).shape, np.nan)
    slots, spans = np.arange(len(counts))[::-1], []
    for slot, (_, keys, values), count in zip(slots, sequences, counts, strict=True):
        span = np.arange(len(keys) - count, len(keys))
        oldest = max(span[0] + 1 - params.window, 0) if params.window else 0
        seen = np.arange(oldest, span[0])
        kv = np.stack([keys] if latent_dim else [keys, values], 2)
        kv = np.pad(kv, [(0, 0)] * 3 + [(0, cache.shape[-1] - head_dim)])
        cache[table[slot, seen // size], :, :, seen % size] = kv[seen]
        # To follow an entry that is not in use is to read zeros from beyond the pool.
        table[slot, : oldest // size] = table[slot, span[-1] // size + 1 :] = table.size
        spans.append(span)

    def padded(parts, fill):
        joined = np.concatenate(parts)
        padding = [(0, bucket - len(joined))] + [(0, 0)] * (joined.ndim - 1)
        return np.pad(joined, padding, constant_values=fill)

    pages = [table[slot, span // size] for slot, span in zip(slots, spans, strict=True)]
    rows = (np.append(column, 0) for column in (slots, counts, lengths))
    batch = AttentionMetadata(
        sum(counts), padded(spans, 0), padded(pages, pages[0][0]), *rows, table
    )
    new = (
        padded([sequence[i][-n:] for sequence, n in zip(sequences, counts, strict=True)], np.nan)
        for i in range(3)
    )
    attend = jax.jit(attending(kernels, params, latent_dim))
    out, _ = attend(*new, cache.astype(kernels.kv_dtype), jax.tree.map(np.int32, batch))
    expected = [
        dense_attention(*sequence, params)[-n:]
        for sequence, n in zip(sequences, counts, strict=True)
    ]
    return out, padded(expected, 0)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("card", [H100, pytest.param(A100, marks=pytest.mark.slow)])
def test_sequences_fed_in_ragged_chunks(card):
    sequences, params = random_sequences("bfloat16", 6, 2, 64, (1, 19, 70)), AttentionParams(0.125)
    outs = paged_attention(gpu_kernels(card), sequences, 0, params)
    for sequence, out in zip(sequences, outs, strict=True):
        expected = dense_attention(*sequence, params)
        np.testing.assert_allclose(out, expected, atol=TOLERANCE["bfloat16"])


SLOPES = np.float32([0.5, 0.1, 0.01, 0.001])


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("card", "dtype", "heads", "kv_heads", "head_dim", "page_size", "params"),
    [
        (H100, "bfloat16", 8, 2, 96, 16, AttentionParams(0.09)),
        (H100, "float16", 2, 2, 64, 48, AttentionParams(0.125, window=21)),
        (H100, "bfloat16", 7, 1, 256, 16, AttentionParams(0.2, soft_cap=2.5, window=150)),
        (H100, "float16", 4, 2, 128, 128, AttentionParams(0.09, slopes=SLOPES)),
        (A100, "bfloat16", 4, 1, 80, 16, AttentionParams(0.09, slopes=SLOPES)),
        (A100, "float16", 1, 1, 64, 32, AttentionParams(0.125)),
        (A100, "bfloat16", 3, 1, 256, 64, AttentionParams(0.2, soft_cap=2.5, window=150)),
        (B200, "bfloat16", 5, 1, 128, 32, AttentionParams(0.09)),
    ],
)
def test_decodes_mixed_with_prefills(card, dtype, heads, kv_heads, head_dim, page_size, params):
    counts, lengths = (1, 1, 1, 67, 5), (1, 64, 333, 131, 5)
    sequences = random_sequences(dtype, heads, kv_heads, head_dim, lengths)
    out, expected = last_step(gpu_kernels(card, page_size, dtype), sequences, counts, params, 80)
    np.testing.assert_allclose(out, expected, atol=TOLERANCE[dtype])


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("card", [H100, pytest.param(A100, marks=pytest.mark.slow)])
def test_a_sink_counts_once_in_a_split_context(card):
    sequences = random_sequences("float16", 4, 2, 64, (1, 700, 9))
    params = AttentionParams(0.125, window=600, sinks=np.float32([-np.inf, 1, 7, 120]))
    out, expected = last_step(gpu_kernels(card, 64, "float16"), sequences, (1, 1, 9), params, 16)
    np.testing.assert_allclose(out, expected, atol=TOLERANCE["float16"])


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("card", "kv_dtype", "heads", "kv_heads", "head_dim", "latent_dim"),
    [
        (H100, "float16", 16, 1, 576, 512),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (H100, "float16", 16, 2, 512, 0),
                (H100, "float8_e4m3fn", 128, 1, 576, 512),
                (H100, "float8_e4m3fn", 8, 1, 400, 0),
                (H100, "float16", 4, 1, 80, 48),
                (A100, "float16", 16, 1, 576, 512),
                (A100, "float16", 8, 1, 512, 0),
                (A10, "float16", 4, 2, 512, 0),
                (A10, "float16", 16, 1, 576, 512),
                (B200, "float16", 16, 1, 576, 512),
            ]
        ),
    ],
)
def test_wide_heads_and_latent_rows(card, kv_dtype, heads, kv_heads, head_dim, latent_dim):
    sequences = random_sequences(kv_dtype, heads, kv_heads, head_dim, (170, 21), latent_dim)
    kernels = gpu_kernels(card, 32, "float16", fp8_cache=kv_dtype != "float16")
    out, expected = last_step(kernels, sequences, (1, 5), AttentionParams(head_dim**-0.5), 8)
    np.testing.assert_allclose(out, expected, atol=TOLERANCE["float16"])


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("card", "counts", "lengths", "window", "bucket"),
    [
        (H100, (1, 1), (30, 1101), 0, 2),
        (A100, (1,), (1101,), 700, 1),
        (H100, (1, 23), (300, 523), 0, 32),
        (H100, (1, 1, 1, 70), (9, 777, 500, 70), 0, 128),
    ],
)
def test_long_contexts_are_split(card, counts, lengths, window, bucket, monkeypatch):
    from jaxinfer.kernels.gpu import attention

    splits, merge = [], attention.merge

    def noting_splits(plan, *outputs):
        jax.debug.callback(splits.append, plan.splits.max())
        return merge(plan, *outputs)

    monkeypatch.setattr(attention, "merge", noting_splits)
    sequences = random_sequences("float16", 3, 1, 128, lengths)
    params = AttentionParams(0.2, window=window)
    out, expected = last_step(gpu_kernels(card, 32, "float16"), sequences, counts, params, bucket)
    np.testing.assert_allclose(out, expected, atol=TOLERANCE["float16"])
    jax.effects_barrier()
    assert splits[0] >= 3


@pytest.mark.parametrize(("group", "window", "aim"), [(1, 0, 512), (7, 900, 64), (71, 0, 5)])
def test_jobs_cover_what_each_line_sees_once(group, window, aim):
    from jaxinfer.kernels.gpu.schedule import schedule

    draw, tokens, rows, block, context = np.random.RandomState(0), 128, 100, 64, 20000
    make_plan = jax.jit(lambda batch: schedule(batch, group, window, block, context, aim))
    for _ in range(30):
        counts = np.sort(draw.choice([1, draw.randint(1, 40)], draw.randint(1, rows + 1)))
        counts = counts[np.cumsum(counts) <= tokens]
        lengths = counts + (draw.rand(len(counts)) ** 4 * (context - 40)).astype(int)
        spans = [np.arange(end - n, end) for n, end in zip(counts, lengths, strict=True)]
        columns = (np.pad(column, (0, rows - len(counts))) for column in (counts, lengths))
        unread = np.zeros(tokens)
        plan = make_plan(
            AttentionMetadata(counts.sum(), unread, unread, np.arange(rows), *columns, unread)
        )
        plan = jax.tree.map(np.asarray, plan)
        if plan.split_lines is not None:
            assert set(plan.split_lines) - {tokens * group} == set(np.flatnonzero(plan.splits > 1))
        jobs, positions = plan.jobs, np.repeat(np.concatenate(spans), group)
        ends = jobs.first_block + jobs.blocks
        assert not plan.splits[len(positions) :].any()
        for line, position in enumerate(positions):
            own = plan.first_job[line] + np.arange(plan.splits[line])
            assert (jobs.first_line[own] + plan.place[line] == line).all()
            assert (jobs.blocks[own] > 0).all()
            assert (jobs.first_block[own[1:]] == ends[own[:-1]]).all()
            oldest = max(position + 1 - window, 0) if window else 0
            assert jobs.first_block[own[0]] * block <= oldest <= position < ends[own[-1]] * block


@pytest.mark.parametrize(
    ("card", "page_size", "dtype", "head_dim", "reason"),
    [
        (H100, 8, "bfloat16", 64, "page size"),
        (H100, 16, "float32", 64, "float32"),
        (H100, 16, "bfloat16", 640, "heads of"),
    ],
)
def test_refusals(card, page_size, dtype, head_dim, reason):
    assert reason in gpu_kernels(card, page_size, dtype).unsupported(
        AttentionShape(4, 2, head_dim, AttentionParams(1.0))
    )


def test_wide_heads_with_an_fp8_cache_are_refused_on_a_small_card():
    shape = AttentionShape(8, 1, 512, AttentionParams(1.0))
    assert gpu_kernels(12.0).unsupported(shape) is None
    assert "shared memory" in gpu_kernels(12.0, fp8_cache=True).unsupported(shape)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(("card", "head_dim"), [(H100, 128), (H100, 64)])
def test_an_fp8_cache(card, head_dim):
    sequences = random_sequences("float8_e4m3fn", 4, 2, head_dim, (1, 333, 131))
    kernels = gpu_kernels(card, 32, fp8_cache=True)
    out, expected = last_step(kernels, sequences, (1, 1, 20), AttentionParams(0.09, window=200), 32)
    np.testing.assert_allclose(out, expected, atol=TOLERANCE["bfloat16"])


def compile_attend(card, *layer):
    """The bytes of the pool, of what is updated in place, and of scratch memory."""
    from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

    name, shared_kib = {H100: ("h100", 227), A100: ("a100", 163), A10: ("a10", 99)}[card]
    with Target(name, 1).devices() as devices, artificial_shared_memory_limit(shared_kib * 1024):
        return compile_on(Mesh(devices, "model"), card, *layer)


def compile_on(mesh, card, tokens, heads, kv_heads, head_dim, page_size, dtype, params, latent=0):
    kernels = gpu_kernels(card, page_size, dtype)
    whole = PartitionSpec()

    def array(*shape, dtype=np.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, whole))

    pool, rows = kernels.cache_shape(32768, kv_heads, head_dim, latent), array(min(tokens, 64))
    arguments = (
        *(array(tokens, h, head_dim, dtype=dtype) for h in (heads, kv_heads, kv_heads)),
        array(*pool.shape, dtype=dtype),
        AttentionMetadata(array(), array(tokens), array(tokens), rows, rows, rows, array(64, 2048)),
    )
    attend = jax.shard_map(
        attending(kernels, params, latent),
        mesh=mesh,
        in_specs=whole,
        out_specs=whole,
        check_vma=False,
    )
    memory = jax.jit(attend, donate_argnums=3).lower(*arguments).compile().memory_analysis()
    return pool.size * pool.dtype.itemsize, memory.alias_size_in_bytes, memory.temp_size_in_bytes


LAYERS = [
    (1, 32, 8, 128, 16, "bfloat16", AttentionParams(0.09)),
    (512, 4, 4, 64, 16, "float16", AttentionParams(0.125, slopes=SLOPES, sinks=SLOPES)),
    (64, 7, 1, 256, 64, "bfloat16", AttentionParams(0.06, soft_cap=50.0, window=4096)),
]
LATENT_LAYER = 256, 128, 1, 576, 64, "bfloat16", AttentionParams(0.1), 512
WIDE_LAYER = 16, 32, 4, 512, 64, "bfloat16", AttentionParams(1.0)


@pytest.mark.parametrize(
    ("card", "layer"),
    [
        *itertools.product([H100, A100], LAYERS),
        (H100, LATENT_LAYER),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (H100, WIDE_LAYER),
                *itertools.product([A100, A10], [LATENT_LAYER, WIDE_LAYER]),
            ]
        ),
    ],
)
def test_compiles_and_leaves_the_pool_in_place(card, layer, monkeypatch, tmp_path):
    architecture = {H100: "sm_90a", A100: "sm_80", A10: "sm_86"}[card]
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    pool, in_place, scratch = in_new_process(compile_attend, card, *layer)
    assert in_place == pool
    assert scratch < pool / 8
    attention, merge = (path.read_text() for path in tmp_path.glob("*.ptxas"))
    for report in (attention, merge):
        assert f"for '{architecture}'" in report
        assert " 0 bytes spill stores" in report
