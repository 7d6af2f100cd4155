"""Stop strings over streamed text."""

from bisect import bisect_left
from collections.abc import Iterable

from jaxinfer.frontend.tokenizers.base import Tokenizer

_FIRST_SURROGATE = 0xD800


class StopStrings:
    """A request's stop strings, prepared once for all of its choices.

    A special token that is left out of the text can still be part of a stop string. It passes
    through the matcher as a lone surrogate, which decoded text never holds.
    """

    def __init__(self, stops: Iterable[str], tokenizer: Tokenizer) -> None:
        self.original = {stop: stop for stop in stops}  # by the form that is matched
        self.stand_ins: dict[int, str] = {}
        everything = "\0".join(self.original)
        named = [text for text in tokenizer.control_ids if text in everything] if everything else []
        named = sorted(named, key=len, reverse=True)[:2048]
        for offset, text in enumerate(named):
            self.stand_ins[tokenizer.control_ids[text]] = chr(_FIRST_SURROGATE + offset)
        for stop in list(self.original):
            form = stop
            for text, stand_in in zip(named, self.stand_ins.values(), strict=True):
                form = form.replace(text, stand_in)
            self.original[form] = stop
        self.forms = sorted(self.original)
        self.initials = {form[0] for form in self.forms}
        self.erase = dict.fromkeys(map(ord, self.stand_ins.values()))


class StopMatcher:
    """Passes text on, but holds back an ending that could be the start of a stop string."""

    def __init__(self, stops: StopStrings, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def add(self, text: str, armed: bool = True) -> tuple[str, str | None]:
        """The text to show, and the stop string that ends the reply, if one ends in `text`."""
        if not self._held and self._stops.initials.isdisjoint(text):
            return self._shown(text) if self._stops.erase else text, None
        seen, text = len(self._held), self._held + text
        matches = [
            (start, len(form), form)
            for form in (self._stops.forms if armed else ())
            if (start := text.find(form, max(seen - len(form) + 1, 0))) >= 0
        ]
        if matches:
            start, length, form = min(matches)
            self._held = ""
            end = start + length if self._include_stop else start
            return self._shown(text[:end]), self._stops.original[form]
        safe = next((i for i in range(len(text)) if self._begins_stop(text[i:])), len(text))
        self._held = text[safe:]
        return self._shown(text[:safe]), None

    def finish(self) -> str:
        held, self._held = self._held, ""
        return self._shown(held)

    def _begins_stop(self, text: str) -> bool:
        forms = self._stops.forms
        place = bisect_left(forms, text)
        return place < len(forms) and forms[place].startswith(text)

    def _shown(self, text: str) -> str:
        return text.translate(self._stops.erase) if self._stops.erase else text
