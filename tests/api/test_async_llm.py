"""Streams, pauses and new weights under open requests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

import tiny
from jaxinfer import AsyncLLM, EngineError, RequestError, RequestOutputKind, SamplingParams
from serving import wait_for
from updating import trained

PROMPT = tiny.prompt(20)
LONG = SamplingParams(seed=5, max_tokens=230, ignore_eos=True, logprobs=0)
SHORT = replace(LONG, max_tokens=12, n=2, prompt_logprobs=1)


@pytest.fixture(scope="module")
def engine(tiny_folder):
    with tiny.start(tiny_folder, kind=AsyncLLM, enable_sleep_mode=True) as started:
        yield started


@pytest.fixture
def llm(engine, tiny_folder):
    async def restore():
        await engine.resume_generation()
        weights = load_file(tiny_folder / "model.safetensors")
        await engine.update_weights(weights, weight_version="old", mode="abort")

    asyncio.run(restore())
    return engine


@pytest.fixture(scope="module")
def new(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("new") / "model"
    return trained(tiny_folder, folder), tiny.start(folder)


async def results(stream):
    return [result async for result in stream]


async def begun(llm, request_id="a", params=LONG):
    """Its request is in the middle of its reply, and the engine is paused."""
    stream = llm.generate(PROMPT, params, request_id)
    first = asyncio.ensure_future(anext(stream))
    await asyncio.sleep(0)

    def step_and_halt(router):
        llm._client._deliver([output for _ in range(6) for output in router.step()])
        llm._client.is_halted = True

    await asyncio.to_thread(llm._client.call, step_and_halt)
    await llm.pause_generation(mode="keep", clear_cache=False)
    assert not (await first).finished
    return stream


def comparable(result):
    choices = [(c.index, c.text, c.token_ids, c.logprobs, c.finish_reason) for c in result.outputs]
    return choices, result.prompt_logprobs


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_stream_adds_up_to_the_offline_result(llm, tiny_llm, kind):
    (expected,) = tiny_llm.generate("Hello", SHORT)
    found = asyncio.run(results(llm.generate("Hello", replace(SHORT, output_kind=kind), "id")))
    assert [result.finished for result in found] == [False] * (len(found) - 1) + [True]
    assert {(result.request_id, result.prompt) for result in found} == {("id", "Hello")}
    if kind is not RequestOutputKind.DELTA:
        assert comparable(found[-1]) == comparable(expected)
        assert len(found) == 1 or kind is RequestOutputKind.CUMULATIVE
        return
    assert found[0].prompt_logprobs == expected.prompt_logprobs
    for whole in expected.outputs:
        deltas = [c for result in found for c in result.outputs if c.index == whole.index]
        assert "".join(delta.text for delta in deltas) == whole.text
        assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
        assert deltas[-1].cumulative_logprob == pytest.approx(whole.cumulative_logprob)


def test_abort_ends_running_and_waiting_requests_and_frees_their_ids(llm):
    async def run():
        running = await begun(llm)
        waiting = asyncio.ensure_future(results(llm.generate(PROMPT, SHORT, "b")))
        await asyncio.sleep(0)
        with pytest.raises(RequestError, match="Use another id"):
            await anext(llm.generate(PROMPT, SHORT, "a"))
        await llm.abort(["a", "b", "unknown"])
        ended = [(await results(running))[-1], (await waiting)[-1]]
        assert [c.finish_reason for result in ended for c in result.outputs] == ["abort"] * 3
        await llm.resume_generation()
        await (await begun(llm)).aclose()

    asyncio.run(run())
    assert tiny.stats(llm)[:2] == (0, 0)


def test_a_kept_request_goes_on_as_the_new_weights_would(llm, tiny_llm, new):
    async def run():
        stream = await begun(llm)
        assert await llm.is_paused()
        await llm.sleep(2)
        await llm.update_weights(new[0], weight_version="new")
        await llm.wake_up()
        await llm.resume_generation()
        return (await results(stream))[-1].outputs[0]

    reply = asyncio.run(run())
    (old, _, cut), last = (tuple(vars(span).values()) for span in reply.weight_versions)
    assert (old, last) == ("old", ("new", cut, 230))
    assert reply.token_ids[:cut] == tiny_llm.generate(PROMPT, LONG)[0].outputs[0].token_ids[:cut]
    rest = new[1].generate(PROMPT + reply.token_ids[:cut], replace(LONG, max_tokens=230 - cut))
    assert reply.logprobs[cut:] == rest[0].outputs[0].logprobs


def test_by_default_an_update_waits_for_open_requests_and_a_pause_aborts_them(llm, tiny_llm, new):
    async def run():
        before = asyncio.ensure_future(results(llm.generate(PROMPT, LONG, "before")))
        await asyncio.sleep(0)
        await llm.update_weights(new[0])
        stream = await begun(llm)
        await llm.pause_generation()
        after = asyncio.ensure_future(results(llm.generate(PROMPT, LONG, "after")))
        assert (await results(stream))[-1].outputs[0].finish_reason == "abort"
        assert not after.done()
        await llm.resume_generation()
        return (await before)[-1], (await after)[-1]

    expected = (engine.generate(PROMPT, LONG)[0] for engine in (tiny_llm, new[1]))
    assert list(map(comparable, asyncio.run(run()))) == list(map(comparable, expected))


def test_shutdown_fails_open_streams_and_later_ones(tiny_folder):
    async def run():
        llm = tiny.start(tiny_folder, kind=AsyncLLM)
        stream = await begun(llm)
        llm.shutdown()
        for each in (stream, llm.generate(PROMPT, LONG, "b")):
            with pytest.raises(EngineError, match="closed"):
                await results(each)
        with pytest.raises(EngineError, match="closed"):
            await llm.resume_generation()

    asyncio.run(run())


def test_threads_on_one_llm_share_steps(tiny_folder):
    llm = tiny.start(tiny_folder)
    llm._client.operate(lambda _: setattr(llm._client, "is_halted", True), "keep")
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(llm.generate, [seed], LONG) for seed in range(4)]
        wait_for(lambda: llm._client.stats.waiting == 4)
        steps = llm._client.call(lambda router: _counting_steps(router.engines[0]))
        llm.wake_up()
        assert all(len(call.result()[0].outputs[0].token_ids) == 230 for call in calls)
    assert len(steps) < 240


def _counting_steps(engine):
    steps, step = [], engine.step
    engine.step = lambda: steps.append(None) or step()
    return steps
