"""The real frontend and engine over the fake executor, with the tiny tokenizer's vocabulary."""

import random
from functools import cache

import tiny
from fake_executor import ONE_LAYER, POISON, FakeExecutor, tokenizer
from jaxinfer import SamplingParams, StructuredOutputsParams
from jaxinfer.config.resolved import SchedulerConfig
from jaxinfer.engine.factory import create_engine
from jaxinfer.engine.router import DataParallelRouter
from jaxinfer.engine.task_factory import TaskFactory
from jaxinfer.frontend.chat.chat_format import ChatFormat
from jaxinfer.frontend.chat.renderer import ChatRenderer
from jaxinfer.frontend.chat.template import ChatTemplate
from jaxinfer.frontend.defaults import RequestDefaults
from jaxinfer.frontend.input_processor import InputProcessor
from jaxinfer.frontend.request import Deltas

PADDED_VOCAB = 304
USABLE = frozenset(range(tiny.VOCABULARY)) - {POISON}


@cache
def processor():
    template = ChatTemplate(tiny.TEMPLATE, tokenizer())
    renderer = ChatRenderer(tokenizer(), template, ChatFormat.of(template, "auto", "qwen3"))
    eos_ids = frozenset([tiny.EOS])
    return InputProcessor(tokenizer(), renderer, tiny.VOCABULARY, 256, eos_ids, RequestDefaults({}))


def params(form=None, **options):
    form = StructuredOutputsParams(**form) if form else None
    return SamplingParams(**{"max_tokens": 100} | options, structured_outputs=form)


def babbler(context, penalized, forbidden):
    """Random, but keen to close whatever is open."""
    draw, allowed = random.Random(hash(context)), sorted(USABLE.difference(forbidden))
    closers = [token for token in (tiny.EOS, *tokenizer().encode('"]},')) if token in allowed]
    return draw.choice(closers if closers and draw.random() < 0.4 else allowed or [0])


def reciter(request, script):
    """Says `script` and then EOS. If a token is forbidden, it takes the first that is not."""
    ids = tokenizer().encode(script)

    def model(context, penalized, forbidden):
        wanted = [*ids[len(context) - len(request.prompt_ids) :], tiny.EOS][0]
        return min(USABLE.difference(forbidden)) if wanted in forbidden else wanted

    return model


def start(model=babbler, speculative=None, **settings):
    config = SchedulerConfig(8, (64,), (1,))
    executor = FakeExecutor(config, ONE_LAYER, 4, 512, model, PADDED_VOCAB)
    tasks = TaskFactory(tokenizer(), tiny.VOCABULARY, PADDED_VOCAB, random.Random(0), **settings)
    return DataParallelRouter([create_engine(config, speculative, tasks, executor)])


def finish(router, deltas=None):
    deltas = Deltas() if deltas is None else deltas
    while router.busy:
        for output in router.step():
            deltas.add(output)
    return deltas


def answer(requests, model=babbler, **settings):
    router = start(model, **settings)
    for request in requests:
        router.add(request)
    deltas = finish(router)
    return [choice for request in requests for choice in deltas.choices(request)]


def recite(request, script, **settings):
    return answer([request], reciter(request, script), **settings)[0]
