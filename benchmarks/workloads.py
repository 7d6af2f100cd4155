"""The work that both servers are given, and the client that times it."""

import asyncio
import json
import time
import zlib
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle

import aiohttp

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt_tokens: int
    reply_tokens: int
    fields: dict = field(default_factory=dict)  # more of each request
    models: tuple = (None,)  # which the streams name in turn

    @property
    def is_prefill(self):
        return self.reply_tokens == 1

    def rounds(self, corpus):
        """An endless, seeded run of batches of prompts. No two begin alike, so no cache helps."""
        import grain  # `make gpu-check` runs without it

        def prompt(_, generator):
            start = generator.integers(len(corpus) - self.prompt_tokens)
            unique = generator.choice(corpus, 6).tolist()
            return (unique + corpus[start:])[: self.prompt_tokens]

        prompts = grain.MapDataset.range(self.streams).repeat()
        return prompts.random_map(prompt, seed=zlib.crc32(self.name.encode())).batch(
            self.streams, batch_fn=list
        )

    def tokens_a_second(self, url, prompts):
        """Prefill counts prompt tokens to the first reply. One stream is timed from its first
        token; several are timed from the send, because their prefills and decodes overlap."""
        start, firsts, end = asyncio.run(self._run(url, prompts))
        if self.is_prefill:
            return self.prompt_tokens * self.streams / (end - start)
        if self.streams == 1:
            return (self.reply_tokens - 1) / (end - firsts[0])
        return self.streams * self.reply_tokens / (end - start)

    async def _run(self, url, prompts):
        connector = aiohttp.TCPConnector(limit=0)  # by default, only 100 streams run at once
        async with aiohttp.ClientSession(url, connector=connector) as session:
            start = time.perf_counter()
            firsts = await asyncio.gather(
                *map(partial(self._stream, session), prompts, cycle(self.models))
            )
            return start, firsts, time.perf_counter()

    async def _stream(self, session, prompt, model):
        body = {"prompt": prompt, "max_tokens": self.reply_tokens, "stream": True, **SAMPLING}
        body |= {"model": model, "stream_options": {"include_usage": True}, **self.fields}
        async with session.post("/v1/completions", json=body) as response:
            response.raise_for_status()
            chunks, first = [], None
            async for chunk in response.content.iter_any():
                first = first or time.perf_counter()
                chunks.append(chunk)
        *_, last, done = b"".join(chunks).strip().split(b"\n\n")
        usage = json.loads(last.removeprefix(b"data: "))["usage"]
        assert (done, usage["completion_tokens"]) == (b"data: [DONE]", self.reply_tokens)
        return first


WORKLOADS = [
    Workload("1 stream", 1, 16, 128),
    Workload("16 streams", 16, 16, 128),
    Workload("prefill of 1,024", 1, 1024, 1),
    Workload("1 stream at 4,000", 1, 4000, 64),
]
