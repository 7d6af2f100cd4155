"""`make gpu-check`: the kernel's correctness, then the engine's speed, on a GPU or a TPU.

It needs no network and no installation: the weights are random, in Llama-3.1-8B's shape.
"""

import argparse
import importlib.util
import json
import logging
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import published
import tiny

TINY = tiny.LLAMA | {"max_position_embeddings": 2048}
STREAMS, PROMPT, STEPS, PREFILL = (1, 32, 256), 128, 48, 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a shape that any CPU can run")
    parser.add_argument("--transformers", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    config = TINY if args.tiny else published.LLAMA_8B
    if args.transformers:
        return print(json.dumps(transformers_rates(config)))
    logging.basicConfig(format="%(relativeCreated)7d ms  %(message)s")
    logging.getLogger("jaxinfer").setLevel(logging.INFO)
    theirs = run_transformers(args.tiny)  # first, while the device's memory is free

    import jax

    from jaxinfer.platform.devices import configure_jax

    configure_jax(0.9)
    if jax.default_backend() == "cpu" and not args.tiny:
        sys.exit("JAX finds no GPU or TPU. To try this script on the CPU: ARGS=--tiny")
    bandwidth, flops = machine_limits(256 if args.tiny else 8192)
    print(f"{jax.devices()[0].device_kind}: {bandwidth / 1e9:.0f} GB/s, {flops / 1e12:.3g} TFLOP/s")
    spec = published.spec_of(config)
    compare_attention(spec.layers[0].mixer, bandwidth)
    with tempfile.TemporaryDirectory() as folder:
        loaded = load_random_model(spec, Path(folder))
    engine, processor = loaded.router(), loaded.processor  # driven from here, step by step
    from jaxinfer.executor.forecast import cost_of_a_token

    devices = loaded.config.parallel.tp_size
    print(f"\n{'':<20}{'tokens/s':>10}{'bandwidth':>11}{'FLOPs':>8}{'transformers':>14}")
    for streams in (*STREAMS, 0):
        name = f"decode, {streams} streams" if streams else f"prefill of {PREFILL}"
        rate = (
            decode_rate(engine, processor, streams) if streams else prefill_rate(engine, processor)
        )
        context = PROMPT + STEPS / 2 if streams else PREFILL / 2
        read, done = cost_of_a_token(spec, streams or PREFILL, context, prefill=not streams)
        shares = f"{rate * read / bandwidth / devices:>11.0%}{rate * done / flops / devices:>8.0%}"
        print(
            f"{name:<20}{rate:>10.1f}{shares}{theirs.get(str(streams), 'not run'):>14}", flush=True
        )
    return None


def best_seconds(work, repeats=5):
    def once():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    work()
    return min(once() for _ in range(repeats))


def machine_limits(side):
    """What one device reaches on a plain read and on a large matrix product."""
    import jax
    import jax.numpy as jnp

    def seconds(function, *arrays):
        compiled = jax.jit(function)
        return (
            best_seconds(lambda: jax.block_until_ready([compiled(*arrays) for _ in range(10)])) / 10
        )

    data = jnp.ones((8 * side, side), jnp.float32)
    matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
    return data.nbytes / seconds(jnp.sum, data), 2 * side**3 / seconds(jnp.matmul, matrix, matrix)


def compare_attention(spec, bandwidth):
    """The tuned kernel must agree with the portable path. Then it races dense attention."""
    import jax
    import jax.numpy as jnp

    from jaxinfer.config.resolved import BLOCK_SIZES, KernelConfig
    from jaxinfer.kernels.interfaces import AttentionMetadata, AttentionParams
    from jaxinfer.kernels.selection import select_backends
    from jaxinfer.model.mixers.attention import attention_shape

    device, plain = jax.devices()[0], attention_shape(spec, 1)
    others = [
        plain._replace(head_dim=size, params=AttentionParams(1, 30, window=99))
        for size in (64, 256)
    ]
    config = KernelConfig(device.platform, "bfloat16", BLOCK_SIZES[device.platform])
    backends = select_backends(config, device, [plain, *others])
    kernels = backends.attention[plain]
    print(f"The {kernels.name} kernel agrees with the portable path.\n")
    dense = "cudnn" if device.platform == "gpu" else "xla"
    print(f"{'attention, a layer':<28}{'paged':>10}{'bandwidth':>11}{dense + ' dense':>14}")
    normal = partial(jax.random.normal, jax.random.key(0), dtype=backends.matmul.activation_dtype)

    def seconds(step, *arrays):
        """Twenty in one program, each fed by the last, so that launching costs nothing."""

        def repeated(carry, *rest):
            return jax.lax.fori_loop(
                0, 20, lambda _, carry: step(carry, *rest), carry, unroll=False
            )

        compiled = jax.jit(repeated)
        return best_seconds(lambda: jax.block_until_ready(compiled(*arrays))) / 20

    def paged_step(carry, keys, batch):
        out, cache = kernels.attend(carry[0], keys, keys, carry[1], batch, plain.params)
        return out.astype(carry[0].dtype), cache

    for rows, count, length in [(1, 1, 8192), (32, 1, 1024), (256, 1, 256), (1, PREFILL, PREFILL)]:
        table = np.arange(rows * length // kernels.page_size).reshape(rows, -1)
        positions = np.tile(np.arange(length - count, length), rows)
        pages = table[np.repeat(np.arange(rows), count), positions // kernels.page_size]
        fields = (
            rows * count,
            positions,
            pages,
            np.arange(rows),
            [count] * rows,
            [length] * rows,
            table,
        )
        batch = AttentionMetadata(*(jnp.asarray(field, jnp.int32) for field in fields))
        pool = kernels.cache_shape(table.size, spec.num_kv_heads, spec.head_dim)
        queries = normal((rows * count, spec.num_heads, spec.head_dim))
        keys = normal((rows, length, spec.num_kv_heads, spec.head_dim))
        fresh = keys[:, :count].reshape(rows * count, *keys.shape[2:])
        cache = kernels.layer_cache([jnp.zeros(pool.shape, pool.dtype)], level=0, depth=1)
        ours = seconds(paged_step, (queries, cache), fresh, batch)
        attend = partial(jax.nn.dot_product_attention, is_causal=count > 1, implementation=dense)
        try:
            shaped = queries.reshape(rows, count, *queries.shape[1:])
            theirs = f"{seconds(attend, shaped, keys, keys + 1) * 1e6:.0f} us"
        except (NotImplementedError, RuntimeError) as error:
            theirs = f"  failed: {error!s:.60}"
        name, share = f"{rows} x {count} over {length}", 4 * keys.size / ours / bandwidth
        print(f"{name:<28}{ours * 1e6:>7.0f} us{share:>11.0%}{theirs:>14}", flush=True)


def load_random_model(spec, folder):
    import jax
    from tokenizers import Tokenizer, decoders, models

    from jaxinfer.config.options import EngineOptions
    from jaxinfer.startup import load_checkpoints
    from jaxinfer_convert.store import Checkpoint, Manifest

    stored = spec.parameters()

    class RandomCheckpoint(Checkpoint):
        def restore(self, shardings):
            return {
                name: jax.device_put(
                    jax.random.normal(jax.random.key(0), stored[name].shape, "bfloat16") / 50, to
                )
                for name, to in shardings.items()
            }

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(spec.vocab_size)}, "w0"))
    tokenizer.decoder = decoders.ByteLevel()
    (folder / "assets").mkdir()
    tokenizer.save(str(folder / "assets/tokenizer.json"))
    options = EngineOptions(
        max_model_len=2048,
        max_num_seqs=max(STREAMS),
        max_num_batched_tokens=PREFILL,
        num_blocks=None if jax.default_backend() != "cpu" else 4096,
        attention_backend=jax.default_backend(),
        enable_prefix_caching=False,
    )
    manifest = Manifest(source="random", eos_token_ids=(), generation={}, spec=spec)
    return load_checkpoints([RandomCheckpoint(folder, manifest)], options)


def submit(engine, processor, count, length, new_tokens):
    from jaxinfer import SamplingParams

    params = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=new_tokens, ignore_eos=True)
    prompts = np.random.default_rng(0).integers(processor.vocab_size, size=(count, length)).tolist()
    requests = [processor.request(prompt, params) for prompt in prompts]
    for request in requests:
        engine.add(request)
    return requests


def decode_rate(engine, processor, streams):
    """Steps in which every stream gains a token: sampling and detokenizing are included."""
    requests = submit(engine, processor, streams, PROMPT, 512)
    while engine.busy and len(engine.step()) < streams:
        pass
    start = time.perf_counter()
    tokens = sum(len(output.token_ids) for _ in range(STEPS) for output in engine.step())
    seconds = time.perf_counter() - start
    for request in requests:
        engine.abort(request)
    engine.step()
    assert tokens == streams * STEPS, "a stream failed or was preempted"
    return tokens / seconds


def prefill_rate(engine, processor):
    def prefill():
        submit(engine, processor, 4, PREFILL, 1)
        while engine.busy:
            assert all(output.finish_reason == "length" for output in engine.step())

    return 4 * PREFILL / best_seconds(prefill, 3)


def run_transformers(is_tiny):
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        print("torch or transformers is not installed, so that column stays empty.")
        return {}
    command = [sys.executable, __file__, "--transformers", *["--tiny"] * is_tiny]
    try:
        printed = subprocess.check_output(command, text=True, timeout=120)
    except subprocess.SubprocessError as error:
        print(f"transformers did not finish, so that column stays empty: {error}")
        return {}
    return json.loads(printed.splitlines()[-1])


def transformers_rates(config):
    """Greedy `generate` in bfloat16, by stream count; 0 is the prefill."""
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and config is not TINY:
        sys.exit("torch finds no GPU.")
    with torch.device(device):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()

    def seconds(streams, length, new):
        ids = torch.randint(config["vocab_size"], (streams, length), device=device)
        options = {
            "min_new_tokens": new,
            "max_new_tokens": new,
            "attention_mask": torch.ones_like(ids),
        }
        return best_seconds(lambda: model.generate(ids, pad_token_id=0, **options).cpu(), 2)

    rates = {
        n: n * STEPS / (seconds(n, PROMPT, STEPS + 1) - seconds(n, PROMPT, 1)) for n in STREAMS
    }
    rates[0] = 4 * PREFILL / seconds(4, PREFILL, 1)
    return {streams: round(rate, 1) for streams, rate in rates.items()}


if __name__ == "__main__":
    main()
