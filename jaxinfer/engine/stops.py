"""Matching stop strings over streamed text."""

from bisect import bisect_left

from jaxinfer.frontend.stop_strings import StopStrings


class StopMatcher:
    """Passes text on, but holds back an ending that could be the start of a stop string."""

    def __init__(self, stops: StopStrings, include_stop: bool) -> None:
        self.forms = stops.forms  # the ones that apply, sorted
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def add(self, text: str, armed: bool = True) -> tuple[str, str | None]:
        """The text to show, and the stop string that ends the reply, if one ends in `text`."""
        if not self._held and self._stops.initials.isdisjoint(text):
            return self._shown(text) if self._stops.erase else text, None
        seen, text = len(self._held), self._held + text
        ends = range(seen + 1, len(text) + 1)
        if armed and any(text.endswith(self.forms, 0, end) for end in ends):
            start, length, form = min(
                (start, len(form), form)
                for form in self.forms
                if (start := text.find(form, max(seen - len(form) + 1, 0))) >= 0
            )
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
        forms = self.forms
        place = bisect_left(forms, text)
        return place < len(forms) and forms[place].startswith(text)

    def _shown(self, text: str) -> str:
        return text.translate(self._stops.erase) if self._stops.erase else text
