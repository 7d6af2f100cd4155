"""Each feature against the same work without it."""

import asyncio
import json
import pydoc_data.topics
import re
import time
from dataclasses import replace
from functools import partial

import aiohttp
import numpy as np
import pytest
from PIL import Image

import drawing
from serving import Server, run_cli
from test_race import rate
from workloads import SAMPLING, WORKLOADS, Workload

PASSAGE = (
    "The harbor town wakes early. Before the sun is up, the boats have left the quay and the "
    "baker has sold her first loaves to the men who mend the nets. By eight the market is full, "
    "and the narrow streets smell of coffee, salt and diesel. Visitors usually climb to the old "
    "lighthouse first, although the path is steep and there is little shade. From the top they "
    "can see three islands, the ruins of a fort, and on clear days the mountains of the mainland. "
    "In the afternoon the wind turns, the boats come home, and the whole town gathers on the quay "
    "to see what the sea has given. Nobody hurries, because there is nowhere else to be."
)
MISSPELT = PASSAGE.replace("baker", "bakker").replace("narrow", "narow").replace("steep", "steap")
OPENING = PASSAGE.partition(" sold")[0]
REWRITE = f"Draft:\n{MISSPELT}\n\nThe same text with its spelling corrected:\n{OPENING}"
STORY = "Here is a story about a lighthouse keeper.\n\n"
LOOKUP = '{"method": "ngram", "num_speculative_tokens": 8}'


@pytest.fixture(scope="module")
def speculating(serve):
    with serve("--speculative-config", LOOKUP) as server:
        yield server


@pytest.mark.parametrize(
    ("task", "temperature"), [("rewriting", 0.2), ("rewriting", 0.8), ("free text", 0.8)]
)
def test_speculation(alternate, report, ours, speculating, task, temperature):
    """With one seed, both write the same text. At 0.8 a small model often strays from its task."""

    def speed(server, seed):
        workload = Workload(task, 1, 0, 110, {"seed": seed, "temperature": temperature})
        return workload.tokens_a_second(server.url, [REWRITE if task == "rewriting" else STORY])

    on, off = alternate(partial(speed, speculating), partial(speed, ours))
    report(f"n-grams, {task} at {temperature}: {on:.0f} against {off:.0f}: {on / off:.2f} times")


def test_prefix_cache(alternate, report, ours, corpus):
    workload = Workload("cached", 1, 2016, 1)

    def seconds(ending, number):
        prompt = workload.rounds(corpus)[number][0][:2000] + corpus[ending : ending + 16]
        return workload.prompt_tokens / workload.tokens_a_second(ours.url, [prompt])

    cold, cached = alternate(partial(seconds, 0), partial(seconds, 16))
    report(f"2,000 cached: {cached:.3f} against {cold:.3f} s: {cold / cached:.0f} times sooner")


def test_constrained_decoding(alternate, report, ours, corpus):
    person = {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "bio": {"type": "string"},
    }
    item = {
        "type": "object",
        "properties": person,
        "required": list(person),
        "additionalProperties": False,
    }
    schema = {"type": "array", "items": item, "minItems": 50}  # so that no reply ends early
    bound = replace(WORKLOADS[1], name="bound", fields={"structured_outputs": {"json": schema}})
    on, off = alternate(*(partial(rate, load, corpus, ours.url) for load in (bound, WORKLOADS[1])))
    report(f"16 streams under a schema: {on:.0f} against {off:.0f} tokens/s: {on / off:.2f} times")


def test_perplexity(benchmark, report, serve):
    """Of 8 passages of Python's language reference."""
    text = re.sub(r"\s+", " ", "".join(pydoc_data.topics.topics.values()))
    passages = [text[start : start + 4000] for start in range(0, 320_000, 40_000)]

    def perplexity(*flags):
        with serve(*flags) as server:
            choices = server.complete(passages, echo=True, logprobs=0, max_tokens=0)["choices"]
        return np.exp(-np.mean([s for c in choices for s in c["logprobs"]["token_logprobs"][1:]]))

    exact = benchmark.pedantic(perplexity, ("--dtype=float32",))
    for flag in ("--dtype=bfloat16", "--quantization=int8", "--kv-cache-dtype=fp8"):
        report(f"perplexity with {flag}: {perplexity(flag) / exact - 1:+.2%} from {exact:.2f}")


def test_batch_against_the_server(alternate, report, pytestconfig, ours, corpus, tmp_path):
    batches = Workload("batch", 192, 16, 32).rounds(corpus)

    def bodies(number):
        return [{"prompt": prompt, "max_tokens": 32, **SAMPLING} for prompt in batches[number]]

    def batch(number):
        rows = (
            {"custom_id": i, "url": "/v1/completions", "body": body}
            for i, body in enumerate(bodies(number))
        )
        (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
        flags = pytestconfig.getoption("serve_flags").split()
        files = "-i", tmp_path / "in", "-o", tmp_path / str(number)
        summary = run_cli("run-batch", "--model", ours.model, *files, *flags).stderr
        return float(re.search(r"\((\d+) generated tokens/s", summary)[1])

    async def served(number):
        async def tokens(body):
            async with session.post("/v1/completions", json=body) as response:
                return (await response.json())["usage"]["completion_tokens"]

        async with aiohttp.ClientSession(
            ours.url, connector=aiohttp.TCPConnector(limit=0)
        ) as session:
            work, start = bodies(number), time.perf_counter()
            return sum(await asyncio.gather(*map(tokens, work))) / (time.perf_counter() - start)

    own, server = alternate(batch, lambda number: asyncio.run(served(number)))
    report(
        f"run-batch: {own:.0f} against the server's {server:.0f} tokens/s: {own / server:.2f} times"
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_first_token_after_an_image(alternate, report, dtype):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    processor = transformers.AutoProcessor.from_pretrained(drawing.SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        drawing.SMOLVLM, dtype=getattr(torch, dtype)
    )
    turn = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
    ]

    def seconds(first_token, number):
        noise = np.random.RandomState(number).randint(0, 256, (300, 1200, 3), np.uint8)
        image, start = Image.fromarray(noise), time.perf_counter()  # so that no tile repeats
        first_token(image)
        return time.perf_counter() - start

    def theirs(image):
        text = processor.apply_chat_template(turn, add_generation_prompt=True)
        model.generate(
            **processor(text=text, images=[image], return_tensors="pt"), max_new_tokens=1
        )

    def own(image):
        server.client.chat.completions.create(
            model=server.model, messages=drawing.ask(image), max_tokens=1
        )

    with Server(drawing.SMOLVLM, "--dtype", dtype) as server:
        ours, reference = alternate(partial(seconds, own), partial(seconds, theirs))
    report(
        f"first token after 5 tiles, {dtype}: {ours:.2f} against transformers' {reference:.2f} s"
    )
