"""`jaxinfer` whose model says what a request's `cache_salt` holds. A NUL in it is a fault."""

import sys

from jaxinfer.cli.main import main
from jaxinfer.engine import tasks
from jaxinfer.frontend.request import Output


class ScriptedOutput(tasks.OutputProcessor):
    def __init__(self, request, index, tokenizer):
        super().__init__(request, index, tokenizer)
        self.script = iter([*tokenizer.encode(request.cache_salt), *request.stop_ids])
        self.token_bytes = tokenizer.token_bytes

    def add(self, token, logprobs):
        token = next(self.script)
        if self.token_bytes[token] == b"\0":
            return Output.error(self.request, self.index, "The chip fell out.")
        return super().add(token, logprobs)


tasks.OutputProcessor = ScriptedOutput
sys.exit(main())
