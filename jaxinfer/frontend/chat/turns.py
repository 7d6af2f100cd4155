"""Which turns a template takes after which, and a conversation rewritten to suit it.

A conversation's shape has a letter for each turn: `s` for system, `u` for user, `a` for assistant,
`c` for an assistant turn with tool calls, and `t` for a tool's result. `^` is the start.

How a turn is rewritten depends on no later turn but the next, so a conversation that grows
keeps its prefix. Turns that the template takes are left as they are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.messages import REASONING, Turn, turn_of
from jaxinfer.frontend.chat.template import PROBE, ChatTemplate

SAMPLE_ARGUMENT = f"{PROBE}argument"
_FILLER = "..."
_RESULT_END = "</tool_response>"
_ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
# To try a pair of turns: the shortest chat that ends in the first, and what follows the second.
_BEFORE = {"^": "", "s": "s", "u": "u", "a": "ua", "c": "uc", "t": "uct"}
_AFTER = {"s": "u", "u": "", "a": "u", "c": "t", "t": "au"}


@dataclass(frozen=True)
class TurnRules:
    pairs: frozenset[str]  # such as "uu", if a user turn may follow a user turn
    needs_user: bool  # a conversation must have a user turn
    system_needs_last_user: bool  # the system prompt is shown only if a user turn is the last
    writes_calls: bool  # otherwise they are written as text
    takes_results: bool  # as turns of their own
    shows_text_with_calls: bool
    alternates_across_calls: bool  # `u` and `a` take turns, whatever calls and results lie between
    fillers: dict[str, str]  # for `u` and `a`: the content of a turn that has nothing to say

    @classmethod
    def probe(
        cls,
        template: ChatTemplate,
        tools: Sequence[Any] | None,
        writes_calls: bool,
        takes_only_results: bool = False,
    ) -> "TurnRules":
        def takes(turns: list[Turn]) -> bool:
            """The template shows each turn, in order."""
            prompt = template.try_render(turns, tools=tools)
            at = 0
            for turn in turns:
                word = turn["content"] or (SAMPLE_ARGUMENT if "tool_calls" in turn else "")
                if (at := prompt.find(word, at)) < 0:
                    return False
            return bool(prompt)

        def opening(shape: str) -> str:
            return template.try_render(sample(shape), tools=tools).partition(f"{PROBE}0")[0]

        def takes_pair(first: str, second: str) -> bool:
            shape = _BEFORE[first] + second
            if takes_only_results:
                shape = shape.replace("c", "a")
            if second != "s" or first in "^s":
                return takes(sample(shape + _AFTER[second]))
            # Some templates leave out their default system prompt once any turn is a system turn.
            keeps_prefix = opening(shape) == opening(shape[:-1])
            return keeps_prefix and all(takes(sample(shape + end)) for end in ("", "u", "au"))

        def takes_content(shape: str, index: int, content: str) -> bool:
            turns = sample(shape)
            turns[index]["content"] = content
            return takes(turns)

        # A template that shows only some turns of a plain chat does so by design.
        is_selective = not takes(sample("uau"))
        writes_calls = writes_calls and takes(sample("uct"))
        shows_text = takes_content("uct", 1, f"{PROBE}text")
        if writes_calls and shows_text and not takes_content("uctct", 3, f"{PROBE}text"):
            writes_calls, takes_only_results = False, True  # R1's opens only its first such turn
        return cls(
            frozenset(a + b for a in _BEFORE for b in _AFTER if is_selective or takes_pair(a, b)),
            needs_user=any(takes(sample(f"{k}u")) and not takes(sample(k)) for k in "sa"),
            system_needs_last_user=takes(sample("ua")) and not takes(sample("sua")),
            writes_calls=writes_calls,
            takes_results=writes_calls or (takes_only_results and takes(sample("uat"))),
            shows_text_with_calls=shows_text,
            alternates_across_calls=takes(sample("uactu")) and not takes(sample("uactau")),
            fillers={
                kind: "" if is_selective or takes_content("uau", index, "") else _FILLER
                for index, kind in enumerate("ua")
            },
        )

    def adapt(self, turns: list[Turn], calls: CallFormat) -> list[Turn]:
        kinds = set(map(_kind, turns))
        if self.needs_user and "u" not in kinds:
            first = next((i for i, turn in enumerate(turns) if _kind(turn) != "s"), len(turns))
            # Joined to a result, an empty turn would not count as the user's.
            content = _FILLER if "t" in kinds else self.fillers["u"]
            turns = [*turns[:first], turn_of(content), *turns[first:]]
        shown = list(self._with_calls_shown(turns, calls))
        groups = _groups(shown, self.pairs, self.alternates_across_calls)
        if self.system_needs_last_user and _kind(groups[-1][0]) in "act":
            groups = _groups(shown, self.pairs - {"^s"}, self.alternates_across_calls)
        adapted = list(map(_joined, groups))
        for index, turn in enumerate(adapted[:-1]):
            if not turn["content"]:
                adapted[index] = turn | {"content": self.fillers.get(_kind(turn), "")}
        return adapted

    def _with_calls_shown(self, turns: list[Turn], calls: CallFormat) -> Iterator[Turn]:
        """Calls and results become text where the template would refuse or drop them."""
        last, is_own_text = "^", self.takes_results and not self.writes_calls
        for turn, following in zip(turns, [*map(_kind, turns[1:]), "t"], strict=True):
            kind = _kind(turn)
            if kind == "c" and not (self.writes_calls and kind + following in self.pairs):
                turn = _calls_as_text(turn, calls, "" if is_own_text else "\n")
            elif kind == "c" and turn["content"] and not self.shows_text_with_calls:
                yield _without_calls(turn)
                turn = turn_of("", "assistant") | {"tool_calls": turn["tool_calls"]}
            elif kind == "t" and not (self.takes_results and last + kind in self.pairs):
                turn = _Moved(turn_of(f"<tool_response>\n{turn['content']}\n{_RESULT_END}"))
            last = _kind(turn)
            yield turn


def _groups(turns: list[Turn], pairs: frozenset[str], alternates: bool) -> list[list[Turn]]:
    """The turns of each group are to be joined."""
    groups: list[list[Turn]] = []
    last = last_plain = "^"  # `last_plain` is the last turn that is no call or result
    for turn in turns:
        kind = _kind(turn)
        if kind == "s" and last + kind not in pairs:
            # It stays beside a result that no user turn may follow.
            if last == "s" or (last == "t" and "tu" not in pairs):
                groups[-1].append(turn)
                continue
            turn, kind = _Moved(turn_of(turn["content"])), "u"
        is_refused = (last_plain if alternates and kind in "ua" else last) + kind not in pairs
        has_moved = last == kind == "u" and _Moved in (type(turn), type(groups[-1][-1]))
        if has_moved or (is_refused and last + kind in ("uu", "aa", "ac")):
            groups[-1].append(turn)
        elif is_refused:
            groups += [turn_of("", "assistant" if kind == "u" else "user")], [turn]
            last_plain = _kind(groups[-2][0])
        else:
            groups.append([turn])
        last, last_plain = kind, last_plain if kind in "ct" else kind
    return groups


class _Moved(Turn):
    """A user turn made of another role's text. It joins the user turns next to it."""


def sample(shape: str, arguments: dict[str, Any] | None = None) -> list[Turn]:
    """A conversation for probing, in which each turn has a word of its own."""
    turns = [turn_of(f"{PROBE}{index}", _ROLES[kind]) for index, kind in enumerate(shape)]
    function = {"name": PROBE, "arguments": arguments or {"a": SAMPLE_ARGUMENT}}
    call = {"id": "a" * 9, "type": "function", "function": function}
    for turn, kind in zip(turns, shape, strict=True):
        if kind == "c":
            turn |= {"content": "", "tool_calls": [call]}
        elif kind == "t":
            turn |= {"tool_call_id": call["id"], "name": PROBE}
    return turns


def _kind(turn: Turn) -> str:
    return "c" if turn["role"] == "assistant" and "tool_calls" in turn else turn["role"][0]


def _without_calls(turn: Turn) -> Turn:
    return {key: value for key, value in turn.items() if key != "tool_calls"}


def _calls_as_text(turn: Turn, calls: CallFormat, space: str) -> Turn:
    functions = (call["function"] for call in turn["tool_calls"])
    written = calls.write((str(f.get("name")), f["arguments"]) for f in functions)
    return _without_calls(turn) | {"content": f"{turn['content']}{space}{written}".lstrip()}


def _joined(group: list[Turn]) -> Turn:
    """One turn in the first's role. Only the last of a group can have calls."""
    if len(group) == 1:
        return dict(group[0])
    joined = group[-1] | group[0]
    for key in ("content", *REASONING):
        if texts := [turn[key] for turn in group if turn.get(key) and isinstance(turn[key], str)]:
            ended = (text + ("\n" if text.endswith(_RESULT_END) else "\n\n") for text in texts[:-1])
            joined[key] = "".join([*ended, texts[-1]])
    return joined
