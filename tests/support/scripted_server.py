"""`jaxinfer` whose model says what a request's `cache_salt` holds. A NUL in it is a fault."""

import sys

from jaxinfer.cli.main import main
from jaxinfer.engine.output_processor import OutputProcessor

real_add = OutputProcessor.add
scripts = {}


def add(reply, token, score):
    if reply not in scripts:
        scripts[reply] = iter(
            [*reply.tokenizer.encode(reply.request.cache_salt), *reply.request.stop_ids]
        )
    token = next(scripts[reply])
    return (
        reply.fail("The chip fell out.")
        if reply.tokenizer.token_bytes[token] == b"\0"
        else real_add(reply, token, score)
    )


def init(reply, request, index, tokenizer, stops):
    real_init(reply, request, index, tokenizer, stops)
    reply.tokenizer = tokenizer


real_init, OutputProcessor.__init__, OutputProcessor.add = OutputProcessor.__init__, init, add
sys.exit(main())
