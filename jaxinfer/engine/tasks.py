"""One reply in the engine: what it may choose next, and what becomes of each chosen token."""

from typing import Any

import numpy as np

from jaxinfer.engine.output_processor import OutputProcessor
from jaxinfer.executor.sampling_inputs import TokenMask
from jaxinfer.frontend.request import Output, TokenLogprobs
from jaxinfer.scheduling.plan import LogitsIndex

NOT_FINITE = (
    "The model produced logits that are not finite for this request. "
    "Check its weights, or serve it with --dtype float32."
)
DEAD_END = (
    "The required format leaves no token that allowed_token_ids and bad_words permit. "
    "Loosen one of them."
)


class Choice:
    def __init__(
        self, reply: OutputProcessor, settings: np.ndarray, bans: TokenMask | None, vocab: int
    ) -> None:
        self.reply = reply
        self.request = request = reply.request
        self.settings = settings  # a ROW
        self.admitted_at = 0.0
        self.is_scored = request.params.scores_reply
        self.is_restricted = bool(bans or request.grammar)
        self._bans = bans
        self._matcher = request.grammar.matcher() if request.grammar else None
        self._vocab = vocab
        self._mask_of: dict[int, np.ndarray] = {}  # by position, until its token is read

    def possible(self, guesses: list[int]) -> list[int]:
        """The leading guesses that the reply could go on from."""
        stops = [place for place, token in enumerate(guesses) if token in self.request.stop_ids]
        guesses = guesses[: min(stops, default=None)]
        return self._matcher.possible(guesses) if self._matcher else guesses

    def banned(self, readout: LogitsIndex, size: int) -> np.ndarray | None:
        """`size` bytes, with a bit for each token that may not be chosen, the lowest first."""
        tokens, assumed = readout.sequence.tokens, readout.assumed
        own = self._bans.bitmask([*tokens, *assumed] if assumed else tokens) if self._bans else None
        if self._matcher is None:
            return own
        by_grammar = self._matcher.banned(assumed, size)
        mask = by_grammar if own is None else own | by_grammar
        if own is not None and mask.min() == 0xFF:  # a finished text ends, even before min_tokens
            mask = by_grammar | ~self._matcher.endings(size)
        self._mask_of[readout.position] = mask
        return mask

    def take(self, token: int, position: int, result: Any) -> Output:
        """`result` is the sampler's RESULT, if logprobs are wanted."""
        if self._matcher:
            was_banned = self._mask_of.pop(position)[token // 8] >> token % 8 & 1
            if was_banned or not self._matcher.advance(token):
                return self.reply.fail(self._matcher.error or DEAD_END)
        score = None if result is None else self._scored(result, self.request.params.logprobs)
        return self.reply.add(token, score)

    def take_prompt_score(self, result: Any) -> None:
        self.reply.add_prompt_score(self._scored(result, self.request.params.prompt_logprobs))

    def _scored(self, result: Any, top: int | None) -> TokenLogprobs:
        token, _, logprob, rank, top_ids, top_logprobs = result.item()
        count = min(top or 0, self._vocab)
        best = zip(top_ids[:count].tolist(), top_logprobs[:count].tolist(), strict=True)
        return TokenLogprobs(token, logprob, rank, list(best))
