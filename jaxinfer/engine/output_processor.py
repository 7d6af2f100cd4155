"""Turns one sequence's tokens into Outputs, and decides when it ends."""

from jaxinfer.engine.repetition import LoopDetector
from jaxinfer.engine.stops import StopMatcher, StopStrings
from jaxinfer.frontend.request import Output, Request, TokenLogprobs
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.frontend.tokenizers.detokenizer import Detokenizer


class OutputProcessor:
    def __init__(
        self, request: Request, index: int, tokenizer: Tokenizer, stops: StopStrings
    ) -> None:
        params = request.params
        self.request = request
        self.index = index
        self._count = 0
        self._detokenizer = Detokenizer.for_reply(tokenizer, request)
        self._stand_ins = {
            t: s
            for t, s in stops.stand_ins.items()
            if params.skip_special_tokens and t not in request.shown_ids
        }
        self._matcher = StopMatcher(stops, params.include_stop_str_in_output)
        self._loops: LoopDetector | None = None

    def add(self, token: int, logprobs: TokenLogprobs | None) -> Output:
        request, params = self.request, self.request.params
        output = Output(request, self.index, "", [token], [logprobs] if logprobs else [])
        self._count += 1

        text = ""
        if token not in request.stop_ids or params.include_stop_str_in_output:
            text = self._stand_ins.get(token) or self._detokenizer.add(token)
        may_end = self._count > params.min_tokens
        looping = params.repetition_detection and self._is_looping(token)
        if token in request.stop_ids:
            output.finish_reason = "stop"
            output.stop_reason = token if token in (params.stop_token_ids or ()) else None
        elif self._count >= request.max_tokens:
            output.finish_reason = "length"
        elif looping and may_end:
            output.finish_reason, output.stop_reason = "length", "repetition"
        if output.finish_reason:
            text += self._detokenizer.finish()
        output.text, stop = self._matcher.add(text, may_end)
        if stop is not None:
            output.finish_reason, output.stop_reason = "stop", stop
        elif output.finish_reason:
            output.text += self._matcher.finish()
        return output

    def _is_looping(self, token: int) -> bool:
        detection = self.request.params.repetition_detection
        if detection is None or not detection.max_pattern_size:
            return False
        if self._loops is None:  # made on first use, so a waiting sequence stays small
            self._loops = LoopDetector(detection)
        return self._loops.add(token)
