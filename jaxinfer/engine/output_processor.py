"""Turns one sequence's tokens into Outputs, and decides when it ends."""

from copy import copy, deepcopy

from jaxinfer.config.sampling_params import RepetitionDetectionParams
from jaxinfer.engine.reasoning import ReasoningTracker
from jaxinfer.engine.repetition import LoopDetector
from jaxinfer.engine.stops import StopMatcher
from jaxinfer.frontend.request import Output, Request, TokenLogprobs
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.frontend.tokenizers.detokenizer import Detokenizer


class OutputProcessor:
    def __init__(self, request: Request, index: int, tokenizer: Tokenizer) -> None:
        params, stops = request.params, request.stops
        self.request = request
        self.index = index
        self.reasoning = ReasoningTracker(request.reasoning) if request.reasoning else None
        self._count = 0
        self._detokenizer = Detokenizer.for_reply(tokenizer, request)
        self._stand_ins = stops.stand_ins if params.skip_special_tokens else {}
        self._matcher = StopMatcher(stops, params.include_stop_str_in_output)
        self._loops: LoopDetector | None = None

    def fork(self) -> "OutputProcessor":
        """A copy that can go on with other tokens."""
        twin = copy(self)  # which keeps the parts that change, while this takes copies of them
        self.reasoning, self._loops = copy(self.reasoning), deepcopy(self._loops)
        self._detokenizer, self._matcher = copy(self._detokenizer), copy(self._matcher)
        return twin

    def add(self, token: int, logprobs: TokenLogprobs | None) -> Output:
        request, params = self.request, self.request.params
        output = Output(request, self.index, "", [token], [logprobs] if logprobs else [])
        self._count += 1

        text = ""
        if self.reasoning and token == self.reasoning.forced_token:
            self._detokenizer.finish()  # the budget may have ended inside a character
        if token not in request.stop_ids or params.include_stop_str_in_output:
            is_hidden = token in self._stand_ins and token not in request.shown_ids
            text = self._stand_ins[token] if is_hidden else self._detokenizer.add(token)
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
        if self.reasoning:
            parts = self.reasoning.add(token, text, is_last=bool(output.finish_reason))
            output.text, stop = self._match_parts(*parts, may_end)
        else:
            output.text, stop = self._matcher.add(text, may_end)
        if stop is not None:
            output.finish_reason, output.stop_reason = "stop", stop
        elif output.finish_reason:
            output.text += self._matcher.finish()
        return output

    def _match_parts(self, thought: str, answer: str, may_end: bool) -> tuple[str, str | None]:
        """In the reasoning, only the stop strings that name its closing marker apply."""
        matcher, stops, shown = self._matcher, self.request.stops, ""
        if thought:
            matcher.forms = stops.forms_in_reasoning
            shown, stop = matcher.add(thought, may_end)
            if stop is not None or not answer:
                return shown, stop
        if matcher.forms is not stops.forms and answer:
            shown += matcher.finish()
            matcher.forms = stops.forms
        text, stop = matcher.add(answer, may_end)
        return shown + text, stop

    def _is_looping(self, token: int) -> bool:
        detection = self.request.params.repetition_detection
        if not isinstance(detection, RepetitionDetectionParams) or not detection.max_pattern_size:
            return False
        if self._loops is None:  # made on first use, so a waiting sequence stays small
            self._loops = LoopDetector(detection)
        return self._loops.add(token)
