"""After `update_weights`, an engine gives the very bits of a fresh one on the new weights."""

import gc
import json
import os
import random
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx, traverse_util
from safetensors.numpy import load_file

import cases
import drawing
import families
import gguf_files
import tiny
from jaxinfer import EngineError, RequestError, SamplingParams
from jaxinfer.model import updater
from jaxinfer.platform import host
from jaxinfer_convert.blocks import E2M1, unpack_bits
from jaxinfer_convert.locate import convert_model, open_model
from updating import PARAMS, bits, start, trained

SLOW = pytest.mark.slow
QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def new(tiny_folder, tmp_path_factory):
    """The folder of the new weights, their tensors, and a fresh engine's results."""
    folder = tmp_path_factory.mktemp("new") / "model"
    tensors = trained(tiny_folder, folder)
    return folder, tensors, bits(start(folder))


@pytest.fixture(scope="module")
def engine(tiny_folder):
    with start(tiny_folder, enable_sleep_mode=True) as llm:
        yield llm, bits(llm)


@pytest.fixture
def llm(engine, tiny_folder):
    llm, first = engine
    llm.wake_up()
    llm.update_weights(load_file(tiny_folder / "model.safetensors"))
    assert bits(llm) == first
    return llm


def slow(name, **options):
    return pytest.param(name, options, marks=SLOW, id="-".join([name, *map(str, options.values())]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {"quantization": "int8", "dtype": "bfloat16"}),
        slow("llama", quantization="int4"),
        slow("tied-with-biases", tensor_parallel_size=2, quantization="int4"),
        slow("odd-sizes", dtype="bfloat16"),
        slow("odd-sizes", tensor_parallel_size=3, dtype="bfloat16"),
        slow("llama", attention_backend="xla", quantization="fp8"),
        slow("mixtral", tensor_parallel_size=2, enable_expert_parallel=True),
        slow("mixtral", tensor_parallel_size=2, data_parallel_size=2),
        *(slow(name) for name in [*cases.FAMILIES, *families.TINY] if "mxfp4" not in name),
    ],
)
def test_a_part_and_then_the_rest(tmp_path, name, options):
    old = (families if name in families.TINY else cases).write_case(tmp_path / "old", name)
    llm, draw = start(old, **options), random.Random(0)
    before = bits(llm)
    part = trained(old, tmp_path / "part", lambda _: draw.random() < 0.4)
    llm.update_weights(part)
    assert before != bits(llm) == bits(start(tmp_path / "part", **options))
    whole = trained(old, tmp_path / "whole")
    llm.update_weights({name: jax.numpy.asarray(whole[name]) for name in whole.keys() - part})
    assert bits(llm) == bits(start(tmp_path / "whole", **options))


@SLOW
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_checkpoint_that_was_converted_quantized(tiny_folder, new, tmp_path, quantization):
    folder, tensors, _ = new
    for source, name in [(tiny_folder, "old"), (folder, "new")]:
        convert_model(str(source), tmp_path / name, None, None, "auto", quantization)
    llm = start(tmp_path / "old")
    before = bits(llm)
    llm.update_weights(tensors)
    assert bits(llm) == bits(start(tmp_path / "new"))
    llm.update_weights(tmp_path / "old")
    assert bits(llm) == before
    with pytest.raises(RequestError, match="one leaf of a quantized parameter"):
        llm.update_weights({"head/kernel_scale": np.zeros(1)})
    with pytest.raises(RequestError, match="quantized in another way"):
        start(tiny_folder).update_weights(tmp_path / "new")


@SLOW
@pytest.mark.parametrize("case", ["llama", "gemma3"])
def test_a_gguf_model_takes_hugging_faces_names(tmp_path, case):
    file, source = (
        gguf_files.write_case(tmp_path, case),
        gguf_files.source_of(tmp_path / "hf", case),
    )
    llm = start(file, load_format="dummy", dtype="float32")
    llm.update_weights(load_file(source / "model.safetensors"))
    np.testing.assert_allclose(bits(llm)[1][1], bits(start(source))[1][1], atol=1e-4)


@SLOW
@pytest.mark.parametrize("name", ["qwen3_vl", "llava"])
def test_a_tower_survives_sleep_and_its_cached_images_do_not_survive_an_update(tmp_path, name):
    if name == "llava":
        old = drawing.write_model(tmp_path / "old", name, cases.expected("vision")[name]["shapes"])
    else:
        old = drawing.write_qwen(tmp_path / "old", name)

    def seen(llm):
        return cases.logprobs_of(llm.chat(drawing.ask(drawing.noise(30, 30)), PARAMS)[0])

    llm = tiny.start(old, enable_sleep_mode=True)
    before = seen(llm)
    tower = trained(old, tmp_path / "new", lambda name: "vis" in name or "projector" in name)
    llm.sleep(2)
    llm.update_weights(
        {n: t for n, t in load_file(old / "model.safetensors").items() if n not in tower}
    )
    llm.wake_up()
    assert seen(llm) == before
    llm.update_weights(tower)
    assert before != seen(llm) == seen(tiny.start(tmp_path / "new"))


@SLOW
def test_mxfp4_experts_are_quantized_again(tmp_path):
    checkpoint = open_model(str(families.write_case(tmp_path, "gpt_oss_mxfp4")))
    weights = checkpoint.read(list(checkpoint.spec.parameters()))
    for path in checkpoint.spec.quantization.paths:
        scales = np.repeat(2.0 ** (np.int32(weights.pop(f"{path}_scale")) - 127), 32, -2)
        weights[path] = E2M1[unpack_bits(weights[path].mT, 4)].mT * scales
    llm = start(tmp_path, load_format="dummy", dtype="float32")
    llm.update_weights(weights)
    assert bits(llm) == bits(start(tmp_path))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, pytest.param(np.float16, marks=SLOW)])
def test_16_bits_on_random_weights_with_no_file_to_read(tmp_path, dtype):
    def narrow(tensors):
        tensors.update({name: tensor.astype(dtype) for name, tensor in tensors.items()})

    real = tiny.write_model(tmp_path / "real", narrow, dtype=np.dtype(dtype).name)
    bare = shutil.copytree(real, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    llm, tensors = start(bare, load_format="dummy"), load_file(real / "model.safetensors")
    assert np.isfinite(bits(llm)[1][1]).all()
    llm.update_weights({name: tensor for name, tensor in tensors.items() if name != QUERY})
    llm.update_weights([(QUERY, tensors[QUERY].astype(np.float64))])
    assert bits(llm) == bits(start(real))


@pytest.mark.parametrize("form", ["flat", "tree", "state", "folder", "checkpoint"])
def test_our_own_layout_and_folders(llm, new, form):
    folder, _, expected = new
    checkpoint = open_model(str(folder))
    flat = checkpoint.read(list(checkpoint.spec.parameters()))
    tree = traverse_util.unflatten_dict(flat, sep="/")
    tree["layers"] = [tree["layers"][str(index)] for index in range(2)]
    params = {tuple(path.split("/")): nnx.Param(array) for path, array in flat.items()}
    forms = {"flat": flat, "tree": tree, "folder": str(folder), "checkpoint": checkpoint.path}
    llm.update_weights((forms | {"state": nnx.from_flat_state(params)})[form])
    assert bits(llm) == expected


@pytest.mark.parametrize("tp_size", [1, 2])
def test_any_sharding_moves_from_device_to_device(tiny_folder, new, tp_size):
    (folder, tensors, _), devices = new, np.array(jax.devices())
    llm = start(tiny_folder, devices=devices[:tp_size], tensor_parallel_size=tp_size)
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    meshes = [
        jax.sharding.Mesh(devices.reshape(2, 2), ("a", "b"), axis_types=explicit),
        jax.sharding.Mesh(devices[1::-1].reshape(1, 2), ("a", "b")),
        jax.sharding.Mesh(devices[:2].reshape(2, 1), ("a", "b"), axis_types=explicit),
        jax.sharding.Mesh(devices[3:].reshape(1, 1), ("a", "b")),
    ]
    specs, draw = [("a", "b"), ("b", "a"), (None, "a"), (None, None)], random.Random(0)

    def scattered(tensor):
        spec = jax.P(*draw.choice(specs)[: tensor.ndim])
        kind = draw.choice(["device", "device", "pinned_host"])
        return jax.device_put(
            tensor, jax.NamedSharding(draw.choice(meshes), spec, memory_kind=kind)
        )

    arrays = jax.tree.map(scattered, tensors)
    llm.update_weights(arrays)
    # JAX keeps the host's copy of an array that has been through the host.
    assert all(array._npy_value is None for array in arrays.values())
    for array in arrays.values():
        array.delete()  # as a trainer's next step does
    assert bits(llm) == bits(start(folder, tensor_parallel_size=tp_size))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"model.layers.1.self_attn.q_proj.wieght": np.ones(1)}, f"nearest name is {QUERY}"),
        ({"model.layers.2.mlp.up_proj.weight": np.ones((90, 64))}, "has no tensor"),
        ({"lm_head.weight": np.ones((64, 320))}, r"\(64, 320\), and this model needs \(320, 64\)"),
        ({"lm_head.weight": np.ones((320, 64), np.int8)}, "is int8. Give it unquantized"),
        ({"lm_head.weight": [[1.0]]}, "is a float"),
        ({"layers/1/attention/query/kernel": np.ones((64, 64))}, "are the same parameter"),
        ({"layers.1.self_attn.q_proj.weight": np.ones((64, 64))}, "are the same parameter"),
    ],
)
def test_a_wrong_tensor_is_refused_before_anything_changes(llm, new, wrong, message):
    before = bits(llm), llm.get_weight_version()
    with pytest.raises(RequestError, match=f"No weight has changed.*{message}"):
        llm.update_weights(new[1] | wrong)
    assert (bits(llm), llm.get_weight_version()) == before


def test_other_refusals(llm, new, tmp_path):
    before, (folder, tensors, _) = bits(llm), new
    donated = jax.numpy.asarray(tensors[QUERY])
    donated.delete()
    other = tiny.write_model(tmp_path / "other", rope_theta=5)
    cut = shutil.copytree(folder, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 100_000)
    damaged = shutil.copytree(open_model(str(folder)).path, tmp_path / "damaged")
    file = max(damaged.glob("params/**/d/*"), key=lambda file: file.stat().st_size)
    norm = tensors["model.embed_tokens.weight"][5].tobytes()
    file.write_bytes(file.read_bytes().replace(norm, norm[::-1]))
    for weights, message in [
        ({}, "no weights"),
        (list(tensors.values()), "no names"),
        ({QUERY: donated}, "deleted or donated"),
        (other, "another architecture.*layers"),
        (cut, "cut off"),
        (damaged, "digest"),
        (tmp_path / "absent", "no folder"),
    ]:
        with pytest.raises(RequestError, match=message):
            llm.update_weights(weights)
    for options in ({"mode": "later"}, {"weight_version": ""}):
        with pytest.raises(RequestError, match=f"{min(options)} must be"):
            llm.update_weights(tensors, **options)
    assert bits(llm) == before


def test_a_tied_head_may_be_listed_but_not_differ(tmp_path):
    old = tiny.write_model(tmp_path / "old", tie_word_embeddings=True)
    (embedding,) = trained(old, tmp_path / "new", lambda name: "embed" in name).values()
    llm, expected = start(old), bits(start(tmp_path / "new"))
    with pytest.raises(RequestError, match="these differ"):
        llm.update_weights({"model.embed_tokens.weight": embedding, "lm_head.weight": -embedding})
    for kind in (np.array, jax.numpy.array):
        llm.update_weights({"lm_head.weight": kind(-embedding)})
        assert bits(llm) != expected
        both = {"model.embed_tokens.weight": kind(embedding), "lm_head.weight": kind(embedding)}
        llm.update_weights(both | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)})
        assert bits(llm) == expected


def test_outputs_name_their_version_and_no_old_prefix_is_used(llm, new):
    def result():
        return llm.generate(cases.TINY_PROMPT, SamplingParams(max_tokens=3, ignore_eos=True))[0]

    assert result().num_cached_tokens
    assert llm.update_weights(new[1], weight_version="step-7") == llm.get_weight_version()
    first = result()
    assert [vars(span) for span in first.outputs[0].weight_versions] == [
        {"version": "step-7", "start": 0, "end": 3}
    ]
    assert (first.num_cached_tokens, result().num_cached_tokens) == (0, 64)
    assert llm.reset_prefix_cache()
    assert result().num_cached_tokens == 0


def test_fifty_updates_compile_nothing_and_keep_nothing(tmp_path):
    folder = tiny.write_model(tmp_path, hidden_size=256, intermediate_size=1024)
    llm, tensors = start(folder, enable_sleep_mode=True), load_file(folder / "model.safetensors")
    events = []

    def cycle(count):
        for number in range(count):
            if number % 5 == 0:
                llm.sleep(1 + number % 2)
            llm.update_weights(jax.tree.map(jax.numpy.array, tensors))
            llm.wake_up()
            llm.generate("a")
        gc.collect()
        host.release_freed_memory()
        return set(Path(os.environ["JAXINFER_CACHE"]).rglob("*")), len(jax.live_arrays())

    def record(event, *_, **__):
        events.extend([event] * ("compile" in event))

    before, resident = cycle(6), host.resident_memory()
    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        after = cycle(50)
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    assert (events, after[1]) == ([], before[1])
    if "PYTEST_XDIST_WORKER" not in os.environ:  # other workers write to the same cache
        assert after[0] == before[0]
    # A leak in each sleep would be 10 times the weights, and one in each update 50 times.
    assert host.resident_memory() - resident < 8 * sum(t.nbytes for t in tensors.values())


def test_sleep(llm, new):
    (_, tensors, expected), before = new, bits(llm)
    state = llm._client.call(lambda router: router.engines[0].executor.state)
    llm.sleep(1)
    assert llm.is_sleeping()
    assert "pools" not in state
    llm.wake_up(["weights"])
    with pytest.raises(EngineError, match=r"asleep \(kv_cache"):
        llm.generate("a")
    llm.wake_up(["kv_cache"])
    assert (llm.is_sleeping(), bits(llm)) == (False, before)

    llm.sleep(2)
    assert not state
    llm.wake_up()
    for name in tensors:  # one at a time, as through a trainer's buckets
        with pytest.raises(EngineError, match=r"lacks \d+ of its parameters"):
            llm.generate("a")
        llm.update_weights({name: tensors[name]})
    assert bits(llm) == expected
    with pytest.raises(RequestError, match="no tag 'cache'"):
        llm.wake_up(["cache"])
    with pytest.raises(RequestError, match="level must be"):
        llm.sleep(3)


def test_sleep_needs_its_option(tiny_llm):
    with pytest.raises(RequestError, match="enable_sleep_mode=True"):
        tiny_llm.sleep()


@pytest.mark.parametrize("level", [1, pytest.param(2, marks=SLOW)])
def test_a_sharded_engine_with_a_draft_model_sleeps_on_the_host(tiny_folder, level):
    draft = json.dumps({"model": str(tiny_folder)}) if level == 2 else None
    options = {"tensor_parallel_size": 2, "speculative_config": draft}
    llm = start(tiny_folder, enable_sleep_mode=True, **options)
    before = bits(llm)
    weights = llm._client.call(lambda router: router.engines[0].executor._weights)
    llm.sleep(level)
    kinds = {array.sharding.memory_kind for array in jax.tree.leaves(weights)}
    assert kinds == ({"pinned_host"} if level == 1 else set())
    llm.wake_up()
    if level == 2:
        llm.update_weights(tiny_folder)
    assert bits(llm) == before


def test_an_update_that_fails_halfway_serves_nothing_until_it_is_repeated(llm, new, monkeypatch):
    executor = llm._client.call(lambda router: router.engines[0].executor)
    monkeypatch.setattr(executor, "_pool_fills_memory", True)  # as on an accelerator

    def placed(array, mesh, real=updater.placed):
        assert "pools" not in executor.state
        if array is new[1]["lm_head.weight"]:
            raise MemoryError("RESOURCE_EXHAUSTED")
        return real(array, mesh)

    with monkeypatch.context() as patch, pytest.raises(EngineError, match="RESOURCE_EXHAUSTED"):
        patch.setattr(updater, "placed", placed)
        llm.update_weights(new[1])
    with pytest.raises(EngineError, match="failed update"):
        llm.generate("a")
    llm.update_weights(new[1])
    assert bits(llm) == new[2]
