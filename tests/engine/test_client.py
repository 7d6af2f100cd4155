"""The one loop around the engine, from threads and from an event loop."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest

from fake_executor import expected_reply, fake_engine, request
from jaxinfer import EngineError
from jaxinfer.engine.async_client import AsyncEngineClient
from jaxinfer.engine.client import EngineClient
from jaxinfer.engine.router import DataParallelRouter
from jaxinfer.frontend.request_id import REQUEST_ID, on_behalf_of


@pytest.fixture
def client():
    with closing(EngineClient(DataParallelRouter([fake_engine(100)]))) as started:
        yield started


def reply(client, asked):
    with client.generate([asked]) as outputs:
        return [token for output in outputs for token in output.token_ids]


def test_threads_get_their_own_outputs(client):
    requests = [request([number % 3] * (number + 1), 20) for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(reply, [client] * 24, requests))
    assert replies == list(map(expected_reply, requests))


def test_an_interrupted_caller_leaves_the_engine_clean(client):
    asked = request([1, 2] * 30, 300)
    with pytest.raises(KeyboardInterrupt), client.generate([asked]) as outputs:
        next(outputs)
        raise KeyboardInterrupt
    stats = client.call(DataParallelRouter.stats)
    assert (stats.running, stats.used_blocks) == (0, 0)
    again = request(asked.prompt_ids, 5)
    assert reply(client, again) == expected_reply(again)


def test_a_failed_control_action_fails_only_its_caller(client):
    with pytest.raises(ZeroDivisionError):
        client.call(lambda _: 1 / 0)
    assert len(reply(client, request([1], 3))) == 3


def test_a_request_that_cannot_be_added_fails_alone(client):
    with client.generate([request([1], 9999, n=2), request([1], 1)]) as outputs:
        assert [output.finish_reason for output in outputs] == ["error", "error", "length"]


def test_the_engines_thread_logs_under_the_id_of_the_request(client, caplog, monkeypatch):
    ids = []
    monkeypatch.setattr(caplog.handler, "filters", [lambda _: ids.append(REQUEST_ID.get()) or True])
    with on_behalf_of("req-7"):
        asked = request([1], 3)
        assert client.call(lambda _: REQUEST_ID.get()) == "req-7"
    fault = ValueError("my secret")
    with mock.patch.object(DataParallelRouter, "add", side_effect=fault):
        assert reply(client, asked) == []
    assert (ids, client.call(lambda _: REQUEST_ID.get())) == (["req-7"], None)
    assert "ValueError" in caplog.text and "my secret" not in caplog.text


def test_a_failed_step_fails_this_call_and_every_later_one(client):
    executor = client.call(lambda router: router.engines[0].executor)
    executor.submit = mock.Mock(side_effect=RuntimeError("the chip fell out"))
    for _ in range(2):
        with pytest.raises(EngineError, match="the chip fell out"):
            reply(client, request([1], 3))
    with pytest.raises(EngineError, match="the chip fell out"):
        client.call(DataParallelRouter.stats)


def test_a_closed_engine_refuses_work(client):
    assert client.close()
    with pytest.raises(EngineError, match="closed"):
        reply(client, request([1], 3))


def test_a_fault_in_writing_a_delta_fails_only_its_own_stream(client):
    async def run():
        engine, requests = AsyncEngineClient(client, mock.Mock()), [request([1], 9) for _ in "ab"]
        with (
            engine.generate(requests[:1], mock.Mock()) as faulty,
            engine.generate(requests[1:], mock.Mock()) as healthy,
        ):
            faulty.fast_path = mock.AsyncMock(side_effect=KeyError)
            with pytest.raises(KeyError):
                await faulty.take()
            assert (await healthy.whole())[0].token_ids == expected_reply(requests[1])

    asyncio.run(run())


def test_the_engine_imports_no_jax():
    modules = "jaxinfer.engine.async_client, jaxinfer.engine.factory, jaxinfer.executor.memory"
    program = f"import sys, {modules}, jaxinfer.frontend.input_processor; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "jaxinfer.scheduling.scheduler" in loaded
    assert "jax" not in loaded
