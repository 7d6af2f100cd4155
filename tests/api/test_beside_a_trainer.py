"""An engine in a trainer's process: its arrays, its settings, its memory and its hosts."""

import os
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tiny
from caches import with_only_kernels
from jaxinfer import (
    EngineError,
    RequestError,
    RequestOutput,
    SamplingParams,
    StartupError,
    TokensPrompt,
)
from jaxinfer.platform import cuda, devices, host
from serving import environment
from updating import bits, start, trained

GIB = 1 << 30


def tokens(llm, prompts, **params):
    results = llm.generate(prompts, SamplingParams(**{"seed": 3} | params))
    assert all(isinstance(result, RequestOutput) for result in results)
    return [result.outputs[0].token_ids for result in results]


def test_arrays_as_prompts(tiny_llm):
    rows = [tiny.prompt(5, seed) for seed in range(2)]
    expected, array = tokens(tiny_llm, rows), jnp.array(rows)
    wrapped = [TokensPrompt(prompt_token_ids=row) for row in array]
    for prompts in (array, np.array(rows), list(array), wrapped, [list(row) for row in array]):
        assert tokens(tiny_llm, prompts) == expected
    assert tokens(tiny_llm, array[0]) == tokens(tiny_llm, list(array[0])) == expected[:1]
    for wrong in (array * 1.0, array[None], array[0, 0], array > 0):
        with pytest.raises(RequestError, match="token ids"):
            tokens(tiny_llm, wrong)


def test_arrays_as_seeds(tiny_llm):
    expected = tokens(tiny_llm, "a", seed=7)
    for seed in (jnp.int32(7), np.uint64(7), jax.random.key(7), jax.random.PRNGKey(7)):
        assert tokens(tiny_llm, "a", seed=seed, temperature=jnp.float32(1)) == expected
    keys = [*jax.random.split(jax.random.key(7)), *jax.random.split(jax.random.key(7, impl="rbg"))]
    assert len({SamplingParams(seed=key).seed for key in keys}) == 4
    for wrong in (jnp.arange(2), jnp.float32(7), jax.random.split(jax.random.key(7))):
        with pytest.raises(RequestError, match="seed must be a whole number"):
            SamplingParams(seed=wrong)


def test_without_detokenizing(tiny_llm):
    (reply,) = tiny_llm.generate("a", SamplingParams(seed=3, logprobs=1, detokenize=False))[
        0
    ].outputs
    assert ([reply.token_ids], reply.text) == (tokens(tiny_llm, "a"), "")
    assert {entry.decoded_token for table in reply.logprobs for entry in table.values()} == {None}
    with pytest.raises(RequestError, match="stop needs text"):
        SamplingParams(detokenize=False, stop="a")


def test_the_tokenizer(tiny_llm, tiny_folder):
    from tokenizers import Tokenizer

    ours, theirs = (
        tiny_llm.get_tokenizer(),
        Tokenizer.from_file(str(tiny_folder / "tokenizer.json")),
    )
    ids, turns = theirs.encode("née</s>").ids, [{"role": "user", "content": "</s>"}]
    assert (ours.encode("née</s>"), len(ours)) == (ids, theirs.get_vocab_size())
    for skips in (False, True):
        assert ours.batch_decode(jnp.array([ids]), skips) == [theirs.decode(ids, skips)]
    assert (ours.bos_token_id, ours.eos_token_id, ours.pad_token_id) == (tiny.BOS, tiny.EOS, None)
    (chat,) = tiny_llm.chat(turns, SamplingParams(max_tokens=1))
    template = partial(ours.apply_chat_template, turns, add_generation_prompt=True)
    assert (template(), template(tokenize=False)) == (chat.prompt_token_ids, chat.prompt)


def test_it_runs_on_a_callers_mesh_and_frees_it_on_closing(tiny_folder, tiny_llm):
    mesh = jax.make_mesh((1, 1), ("a", "b"), devices=jax.devices()[2:3])
    with jax.set_mesh(mesh), tiny.start(tiny_folder, mesh=mesh) as llm:
        assert tokens(llm, "a") == tokens(tiny_llm, "a")
        state = llm._client.call(lambda router: router.engines[0].executor.state)
        assert set().union(*(array.devices() for array in jax.tree.leaves(state))) == {
            jax.devices()[2]
        }
        arrays = list(map(weakref.ref, jax.tree.leaves(state)))
        del state
    assert not any(array() is not None for array in arrays)
    with pytest.raises(EngineError, match="closed"):
        llm.generate("a")
    for options, message in [
        ({"mesh": mesh, "devices": jax.devices()}, "only one"),
        ({"devices": [0]}, "JAX's devices"),
        ({"devices": jax.devices()[:1] * 2}, "must all differ"),
        ({"mesh": mesh, "tensor_parallel_size": 2}, "more than the 1 devices"),
    ]:
        with pytest.raises(StartupError, match=message):
            tiny.start(tiny_folder, **options)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize(("trainer", "share", "room"), [(50, 0.2, 20), (0, 0.9, 90), (80, 0.3, 10)])
def test_the_share_of_memory_is_on_top_of_the_trainers(monkeypatch, platform, trainer, share, room):
    stats = {"bytes_limit": (90 if platform == "gpu" else 100) * GIB, "bytes_in_use": trainer * GIB}
    device = SimpleNamespace(platform=platform, local_hardware_id=0, memory_stats=lambda: stats)
    monkeypatch.setattr(cuda, "total_memory", lambda _: 100 * GIB)
    monkeypatch.setattr(host, "memory_limit", lambda: 100 * GIB)
    monkeypatch.setattr(host, "resident_memory", lambda: trainer * GIB)
    monkeypatch.setattr(host, "available_memory", lambda: (100 - trainer) * GIB)
    limit, in_use = devices.memory([device], share, is_shared=True)
    assert 0.97 * room < (limit - in_use) / GIB <= room


def run(program, *arguments, **env):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    env = environment(PYTHONPATH=os.pathsep.join(sys.path), **env)
    return subprocess.check_output(command, env=env, text=True, timeout=600).splitlines()[-1]


STRICT = """
import os, sys
import jax
from safetensors.numpy import load_file
import jaxinfer.api.llm, updating

weights = load_file(sys.argv[1] + "/model.safetensors")
arrays = jax.device_put(weights)
for setting in sys.argv[2:]:
    name, _, value = setting.partition("=")
    jax.config.update(name, value or True)
before = dict(jax.config.values), dict(os.environ)
llm = updating.start(sys.argv[1], enable_sleep_mode=True)
llm.sleep(2)
llm.update_weights(arrays)
llm.wake_up()
assert before == (dict(jax.config.values), dict(os.environ))
print(updating.bits(llm))
"""


def test_it_changes_no_setting_and_minds_none(tiny_folder):
    settings = "jax_numpy_rank_promotion=raise", "jax_numpy_dtype_promotion=strict"
    settings += "jax_transfer_guard=disallow", "jax_enable_x64", "jax_default_prng_impl=rbg"
    found = run(STRICT, tiny_folder, "jax_debug_nans", *settings)
    assert found == repr(bits(start(tiny_folder)))


TWO_HOSTS = """
import sys
import jax, numpy as np, pytest
from safetensors.numpy import load_file
address, rank, old, new = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), cluster_detection_method="deactivate")
from jaxinfer import AsyncLLM, RequestError, StartupError
from updating import bits, start

tensors = load_file(new + "/model.safetensors")
mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 2), ("a", "b"))
arrays = {
    name: jax.make_array_from_callback(
        t.shape, jax.NamedSharding(mesh, jax.P(*("b", "a")[: t.ndim])), t.__getitem__
    )
    for name, t in tensors.items()
}
if rank == "1":  # a trainer's hosts need not reach the engine by the same calls
    real_start, start = start, lambda *arguments, **options: real_start(*arguments, **options)
llm = start(old, tensor_parallel_size=4, enable_sleep_mode=True)
before = bits(llm)
with pytest.raises(RequestError, match="no tensor 'wrong'"):
    llm.update_weights(arrays | ({"wrong": np.ones(1)} if rank == "1" else {}))
with pytest.raises(RequestError, match="Give each the same"):
    llm.update_weights(dict(list(tensors.items())[int(rank) :]))
assert bits(llm) == before
llm.sleep(1)
llm.update_weights(arrays)
llm.wake_up()
after = bits(llm)
assert before != after == bits(start(new, tensor_parallel_size=4))
llm.update_weights(old)
assert bits(llm) == before

with pytest.raises(StartupError, match="several hosts"):
    AsyncLLM(old)
own = start(old, devices=jax.local_devices()[1:])
own.update_weights(arrays)
if rank == "1":  # by itself
    assert bits(own) == bits(start(new, devices=jax.local_devices()[:1]))
print(after)
"""


@pytest.mark.slow
def test_two_processes_convert_update_and_agree(tiny_folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    trained(tiny_folder, tmp_path / "new")
    # The cache is shared and has neither model, so one host converts while the other waits.
    cache = with_only_kernels(tmp_path / "cache")
    env = {"JAX_NUM_CPU_DEVICES": "2", "JAXINFER_CPU_THREADS": "1", "JAXINFER_CACHE": cache}
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda rank: run(TWO_HOSTS, address, rank, tiny_folder, tmp_path / "new", **env), "01"
        )
    assert first == second
