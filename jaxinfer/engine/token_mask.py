"""The tokens that a request's own options forbid: allowed_token_ids, bad_words and min_tokens."""

from collections import defaultdict

import numpy as np

from jaxinfer.frontend.request import Request


class TokenMask:
    def __init__(self, request: Request, padded_vocab: int) -> None:
        self._request = request
        self._always = np.full(padded_vocab, request.params.allowed_token_ids is not None)
        self._always[list(request.params.allowed_token_ids or ())] = False
        # The last token of each bad word, by the tokens before it.
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in request.bad_sequences:
            self._after[tuple(start)].append(last)
        self._always[self._after.pop((), [])] = True
        self._lengths = sorted(set(map(len, self._after)))
        self._any_always = self._always.any()

    @staticmethod
    def is_needed(request: Request) -> bool:
        params = request.params
        return bool(params.allowed_token_ids or params.min_tokens or request.bad_sequences)

    def forbidden(self, tokens: list[int]) -> np.ndarray | None:
        """Packed bits, lowest first, for what cannot follow the prompt and reply in `tokens`."""
        generated = len(tokens) - len(self._request.prompt_ids)
        now = list(self._request.stop_ids) if generated < self._request.params.min_tokens else []
        for length in self._lengths:
            if length <= generated:
                now += self._after.get(tuple(tokens[-length:]), ())
        if not now and not self._any_always:
            return None
        forbidden = self._always.copy()
        forbidden[now] = True
        return np.packbits(forbidden, bitorder="little")
