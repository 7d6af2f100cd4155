"""A request's stop strings, prepared once for all of its prompts and choices."""

import re
from collections.abc import Iterable

from jaxinfer.frontend.tokenizers.base import Tokenizer

_SURROGATES = range(0xD800, 0xE000)


class StopStrings:
    """A special token that is left out of the text can still be part of a stop string. It passes
    through the matcher as a lone surrogate, which decoded text never holds."""

    def __init__(
        self, stops: Iterable[str], tokenizer: Tokenizer, end_of_reasoning: str = ""
    ) -> None:
        self.original = {stop: stop for stop in stops}  # by the form that is matched
        self.stand_ins: dict[int, str] = {}

        def stand_in(match: re.Match[str]) -> str:
            if len(self.stand_ins) < len(_SURROGATES):
                unused = chr(_SURROGATES[len(self.stand_ins)])
                self.stand_ins.setdefault(tokenizer.control_ids[match[0]], unused)
            return self.stand_ins.get(tokenizer.control_ids[match[0]], match[0])

        self.original |= {tokenizer.controls.sub(stand_in, stop): stop for stop in self.original}
        self.forms = tuple(sorted(self.original))
        # The others apply only to the answer.
        self.forms_in_reasoning = tuple(
            form for form in self.forms if end_of_reasoning in self.original[form]
        )
        self.initials = {form[0] for form in self.forms}
        self.erase = dict.fromkeys(map(ord, self.stand_ins.values()))
