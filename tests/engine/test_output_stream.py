"""Deltas on their way from the engine to one reader."""

import asyncio
from unittest import mock

import pytest

from jaxinfer import SamplingParams
from jaxinfer.frontend.request import Output, Request
from jaxinfer_server.errors import ApiError
from jaxinfer_server.generation import Generation


def test_a_fault_in_writing_a_delta_fails_only_its_own_stream():
    async def run():
        request = Request([1], SamplingParams(), 5, frozenset())
        generation = Generation([request], 0, mock.MagicMock())
        generation.shortcut = mock.Mock(side_effect=KeyError)
        reader = asyncio.create_task(generation.take())
        await asyncio.sleep(0)
        generation.push(Output(request, 0, "a", [1]), 0)
        with pytest.raises(ApiError, match="server failed"):
            await reader

    asyncio.run(run())
