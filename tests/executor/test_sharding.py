"""Several devices, replicas and hosts give what one device gives."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import openai
import pytest
from etils import epath
from safetensors.numpy import load_file

import cases
import tiny
from adapters import write_random
from converting import flip
from jaxinfer import LLM, LoRARequest, SamplingParams, StartupError, StructuredOutputsParams
from jaxinfer.config.options import EngineOptions
from jaxinfer.executor import multihost
from jaxinfer.platform import host
from jaxinfer.platform.cluster import Cluster
from jaxinfer.startup import load_checkpoints
from jaxinfer_convert.locate import open_model
from jaxinfer_convert.store import Checkpoint
from serving import SMALL, SMOLLM, Server, environment, wait_for
from updating import trained

EVERYTHING = {
    "seed": 1,
    "top_k": 200,
    "top_p": 0.9,
    "min_p": 0.001,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.2,
    "logit_bias": {3: 1.0, 290: 2.0},
    "bad_words": ["a"],
    "min_tokens": 30,
    "max_tokens": 30,
    "logprobs": 5,
}


def test_sampling_over_a_sharded_vocabulary(tiny_folder, tiny_llm):
    params = SamplingParams(n=4, **EVERYTHING)
    sharded = tiny.start(tiny_folder, tensor_parallel_size=4)
    ours, alone = (llm.generate(tiny.prompt(20), params)[0].outputs for llm in (sharded, tiny_llm))
    for first, second in zip(ours, alone, strict=True):
        assert first.token_ids == second.token_ids
        assert first.cumulative_logprob == pytest.approx(second.cumulative_logprob, abs=1e-3)
        assert [(t, e.rank) for table in first.logprobs for t, e in table.items()] == [
            (t, e.rank) for table in second.logprobs for t, e in table.items()
        ]


@pytest.mark.slow
def test_the_real_model_on_three_devices_each_with_a_third_of_it(smollm_folder):
    llm = LLM(SMOLLM, dtype="float32", tensor_parallel_size=3, num_blocks=64, max_model_len=1024)
    held = dict.fromkeys(jax.devices()[:3], 0)
    weights = llm._client.call(lambda router: router.engines[0].executor.state["decoder"])
    for leaf in jax.tree.leaves(weights):
        for shard in leaf.addressable_shards:
            held[shard.device] += shard.data.nbytes
    assert list(held.values()) == pytest.approx([134.5e6 * 4 / 3] * 3, rel=0.02)
    params = SamplingParams(temperature=0, max_tokens=cases.REAL_REPLY, ignore_eos=True)
    for result in llm.generate(cases.real_prompts(smollm_folder)[:-1], params):
        expected = cases.expected("smollm")[str(len(result.prompt_token_ids))]
        assert result.outputs[0].token_ids == expected["tokens"]


@pytest.mark.slow
def test_eight_devices(tmp_path):
    folder = tiny.write_model(tmp_path, num_attention_heads=8)
    program = (
        "import sys; from jaxinfer import LLM, SamplingParams\n"
        "for degree in (1, 8):\n"
        "    llm = LLM(sys.argv[1], tensor_parallel_size=degree, num_blocks=16)\n"
        "    print(llm.generate('Hello', SamplingParams(temperature=0))[0].outputs[0].token_ids)"
    )
    command, env = [sys.executable, "-c", program, folder], environment(JAX_NUM_CPU_DEVICES="8")
    one, eight = map(json.loads, subprocess.check_output(command, env=env).splitlines())
    assert one == eight != []


def test_replicas_are_chosen_by_load_and_by_prefix(tiny_folder, tiny_llm, caplog):
    llm = tiny.start(tiny_folder, data_parallel_size=2, tensor_parallel_size=None)
    assert "idle" not in caplog.text
    params = SamplingParams(temperature=0, ignore_eos=True)
    prompts = [tiny.prompt(130, seed) for seed in range(4)]
    expected = [result.outputs for result in tiny_llm.generate(prompts, params)]
    assert [result.outputs for result in llm.generate(prompts, params)] == expected
    for prompt in reversed(prompts):  # with no load to go by, only the prefix leads to its pages
        assert llm.generate(prompt, params)[0].num_cached_tokens == 128

    requests = [llm._processor.request(prompts[0], params) for _ in range(40)]

    def waiting_after_adding(router):
        for request in requests:
            router.add(request)
        waiting = [engine.stats().waiting for engine in router.engines]
        for request in requests:
            router.abort(request)
        return waiting

    assert all(15 <= count <= 25 for count in llm._client.call(waiting_after_adding))


def test_too_many_replicas_are_refused(tiny_folder):
    with pytest.raises(StartupError, match="--data-parallel-size 5 needs"):
        tiny.start(tiny_folder, data_parallel_size=5)


def test_a_checkpoint_opens_through_the_path_type_of_buckets(tiny_folder):
    local = open_model(str(tiny_folder))
    remote = Checkpoint.open(epath.Path(local.path))
    assert remote.assets != local.assets
    options = EngineOptions(num_blocks=64, max_num_batched_tokens=1, tensor_parallel_size=1)
    assert load_checkpoints([remote], options).processor.renderer.template.source == tiny.TEMPLATE


@pytest.mark.parametrize(("workers", "joins"), [(None, True), ("a,b", True), ("localhost", False)])
def test_a_tpu_slice_needs_no_flags(monkeypatch, workers, joins):
    monkeypatch.setattr(host, "accelerator", lambda: "tpu")
    assert Cluster.find(None, None, None) is None  # JAX_PLATFORMS=cpu
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", workers) if workers else monkeypatch.delenv(
        "TPU_WORKER_HOSTNAMES"
    )
    assert (Cluster.find(None, None, None) == Cluster()) == joins


@contextlib.contextmanager
def hosts(*commands, **env):
    """A process for each (model, *flags), not yet ready."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        flags = "--coordinator", f"127.0.0.1:{spare.getsockname()[1]}"
    flags += "--num-processes", str(len(commands)), *SMALL
    with contextlib.ExitStack() as stack:
        yield [
            stack.push(Server(*command, *flags, "--process-id", str(index), **env))
            for index, command in enumerate(commands)
        ]


@pytest.mark.slow
def test_adapters_and_beams_across_hosts(tiny_folder, tmp_path):
    flags = "--enable-lora", "--lora-modules", f"a={write_random(tmp_path, tiny_folder)}"
    params = SamplingParams(use_beam_search=True, n=3)
    llm = tiny.start(tiny_folder, enable_lora=True)
    (expected,) = llm.generate("Hi", params, lora_request=LoRARequest("a", 1, tmp_path))
    with hosts((tiny_folder, *flags), (tiny_folder, *flags)) as (leader, _):
        leader.wait_until_ready()
        choices = leader.complete("Hi", model="a", use_beam_search=True, n=3)["choices"]
    assert [choice["text"] for choice in choices] == [reply.text for reply in expected.outputs]


def long_stream(server):
    options = {"n": 200, "max_tokens": 250, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = server.client.completions.create(model=server.model, prompt="a", **options)
    next(stream)
    return stream


@pytest.mark.parametrize(
    "idle", [0, pytest.param(multihost.SILENCE_SECONDS + 20, marks=pytest.mark.slow)]
)
def test_two_hosts_serve_as_one_and_end_cleanly(tiny_folder, tiny_llm, tmp_path, idle):
    commands = [(tiny_folder, "--download-dir", tmp_path / name) for name in "ab"]
    with hosts(*commands, JAX_NUM_CPU_DEVICES="2") as (leader, follower):
        leader.wait_until_ready()
        assert "on 4 x cpu" in follower.log
        long_stream(leader).close()
        leader.wait_until_idle()
        time.sleep(idle)
        for options in ({"temperature": 0}, {"temperature": 1} | EVERYTHING):
            expected = tiny_llm.generate("Hello", SamplingParams(**options))[0].outputs[0]
            choice = leader.complete("Hello", **options)["choices"][0]
            assert choice["text"] == expected.text
        total = sum(choice["logprobs"]["token_logprobs"])
        assert total == pytest.approx(expected.cumulative_logprob, abs=1e-3)
        (leader if idle else follower).process.send_signal(signal.SIGTERM)
        assert (leader.process.wait(30), follower.process.wait(30)) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "how"),
    [
        (1, signal.SIGKILL),
        (0, signal.SIGKILL),
        (1, signal.SIGSTOP),  # as when its power is cut
    ],
)
def test_a_dead_host_ends_all_with_errors(tiny_folder, victim, how):
    with hosts((tiny_folder,), (tiny_folder,)) as servers:
        servers[0].wait_until_ready()
        stream = long_stream(servers[0])
        servers[victim].process.send_signal(how)
        if victim:
            with pytest.raises(openai.APIError, match="server's log"):
                list(stream)
        assert servers[1 - victim].process.wait(30) != 0


@pytest.mark.slow
@pytest.mark.parametrize("difference", ["the model", "--max-num-seqs"])
def test_hosts_that_differ_refuse_to_start(tiny_folder, tmp_path, difference):
    other = tiny_folder, difference, "3"
    if difference == "the model":
        other = (tiny.write_model(tmp_path, lambda tensors: tensors["lm_head.weight"].fill(0)),)
    with hosts((tiny_folder,), other) as servers:
        for server in servers:
            assert wait_for(server.process.poll, 120) == 1
            assert re.search(f"error: The hosts differ in {difference}", server.log)


@pytest.mark.slow
def test_two_hosts_speculate_with_a_draft_under_a_grammar(tiny_folder, tiny_llm):
    flags = tiny_folder, "--speculative-config", json.dumps({"model": str(tiny_folder)})
    form, options = {"regex": "[a-f ]{30}"}, {"temperature": 1, "seed": 3, "max_tokens": 40}
    params = SamplingParams(**options, structured_outputs=StructuredOutputsParams(**form))
    with hosts(flags, flags) as (leader, _):
        leader.wait_until_ready()
        choice = leader.complete("Hello", **options, structured_outputs=form)["choices"][0]
        assert choice["text"] == tiny_llm.generate("Hello", params)[0].outputs[0].text
        assert leader.metric("spec_decode_num_draft_tokens_total") > 0


MIRRORED = """
import sys
import jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate")
import tiny
from jaxinfer import SamplingParams, StructuredOutputsParams
llm = tiny.start(sys.argv[3], tensor_parallel_size=2)
form = StructuredOutputsParams(regex="[a-z]{20}")
print(llm.generate("a", SamplingParams(max_tokens=30, structured_outputs=form))[0].outputs[0].text)
"""


@pytest.mark.slow
def test_an_llm_on_each_host_draws_the_same_seeds(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    checkpoint = open_model(str(tiny_folder)).path
    env = environment(PYTHONPATH=os.pathsep.join(sys.path))
    commands = ([sys.executable, "-c", MIRRORED, address, rank, checkpoint] for rank in "01")
    with ThreadPoolExecutor(2) as pool:
        run = partial(subprocess.check_output, env=env, text=True, timeout=300)
        first, second = (output.split()[-1] for output in pool.map(run, commands))
    assert first == second
    assert re.fullmatch("[a-z]{20}", first)


@pytest.mark.slow
def test_two_hosts_convert_again_when_one_has_read_a_flipped_weight(
    tiny_folder, tiny_llm, tmp_path
):
    entry = open_model(str(tiny_folder), download_dir=tmp_path / "b").path
    file = max(entry.glob("params/**/d/*"), key=lambda file: file.stat().st_size)
    intact = file.read_bytes()
    # The head is sharded by its columns, and the second host reads the last ones.
    last = load_file(tiny_folder / "model.safetensors")["lm_head.weight"][-4:, 9].tobytes()
    flip(file, intact.index(last))
    with hosts(*[(tiny_folder, "--download-dir", tmp_path / name) for name in "ab"]) as (leader, _):
        leader.wait_until_ready()
        assert "converted again: the weights" in leader.log
        expected = tiny_llm.generate("Hello", SamplingParams(temperature=0))[0].outputs[0]
        assert leader.complete("Hello", temperature=0)["choices"][0]["text"] == expected.text


@pytest.mark.slow
def test_two_hosts_take_new_weights_over_http(tiny_folder, tmp_path):
    trained(tiny_folder, tmp_path / "new")
    flags = "--api-key", "k", "--enable-control-routes", "--enable-sleep-mode"
    command, key = (tiny_folder, *flags, "--allowed-weights-path", tmp_path), {"X-Api-Key": "k"}
    with hosts(command, command) as (leader, _):
        leader.wait_until_ready()
        steps = ("/sleep", {"level": 2}), ("/update_weights", {"path": "new"}), ("/wake_up", {})
        assert [leader.call(*step, key)[0] for step in steps] == [200] * 3
        body = {"prompt": "Hello", "temperature": 0, "logprobs": 0}
        (choice,) = leader.call("/v1/completions", body, key)[1]["choices"]
    fresh = tiny.start(tmp_path / "new", tensor_parallel_size=2)
    (result,) = fresh.generate("Hello", SamplingParams(temperature=0, logprobs=0))
    assert choice["logprobs"]["token_logprobs"] == cases.logprobs_of(result)
