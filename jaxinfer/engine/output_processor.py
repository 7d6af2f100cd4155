"""One choice of a request: turns its tokens into Outputs, and decides when it ends."""

from dataclasses import replace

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
        self._prompt_scores: list[TokenLogprobs] = []
        self._count = 0
        self._detokenizer = Detokenizer.for_reply(tokenizer, request)
        self._stand_ins = {
            t: s
            for t, s in stops.stand_ins.items()
            if params.skip_special_tokens and t not in request.shown_ids
        }
        self._matcher = StopMatcher(stops, params.include_stop_str_in_output)
        self._loops: LoopDetector | None = None

    def add_prompt_score(self, score: TokenLogprobs) -> None:
        self._prompt_scores.append(score)

    def add(self, token: int, score: TokenLogprobs | None) -> Output:
        request, params = self.request, self.request.params
        output = Output(request, self.index, "", [token], [score] if score else [])
        if not self._count and params.prompt_logprobs is not None:
            output.prompt_logprobs, self._prompt_scores = self._prompt_scores, []
        if request.max_tokens == 0:  # only the prompt was wanted
            return replace(output, token_ids=[], logprobs=[], finish_reason="length")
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

    def fail(self, message: str) -> Output:
        return Output(self.request, self.index, finish_reason="error", stop_reason=message)

    def _is_looping(self, token: int) -> bool:
        detection = self.request.params.repetition_detection
        if detection is None or not detection.max_pattern_size:
            return False
        if self._loops is None:  # made on use, so that a waiting reply stays small
            self._loops = LoopDetector(detection)
        return self._loops.add(token)
