"""A response template, set beside the chat template and the formats that are built in.

It only says how to read a reply. Grammars and thinking budgets need to write one, so the markers
are inferred from the chat template, and are kept if the response template reads them back.
"""

import collections
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.frontend.chat.detection import FORMATS, TOOLS
from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.formats.harmony import ANALYSIS, CALL, CHANNEL, HARMONY, MESSAGE
from jaxinfer.frontend.chat.formats.hermes import HERMES
from jaxinfer.frontend.chat.messages import turn_of
from jaxinfer.frontend.chat.parser import Envelope, ReplyLayout, ReplyParser, Thinking
from jaxinfer.frontend.chat.response_template.regions import Regions
from jaxinfer.frontend.chat.response_template.spec import Field, ResponseTemplate
from jaxinfer.frontend.chat.template import PROBE, ChatTemplate
from jaxinfer.frontend.chat.turns import sample
from jaxinfer.frontend.grammar.notation import Notation

_KEY, _VALUE, _LAST_KEY, _LAST_VALUE = "quokka1", "quokka2", "quokka3", "quokka4"
_ARGUMENTS = {_KEY: _VALUE, _LAST_KEY: _LAST_VALUE}
_CALL = PROBE, _ARGUMENTS
_JSON = r"\s*".join(map(re.escape, re.findall(r'"\w+"|\S', json.dumps(_ARGUMENTS))))
_TAGGED = f"{_KEY}(.+?){_VALUE}(.+?){_LAST_KEY}\\1{_LAST_VALUE}"


@dataclass(frozen=True)
class Declared:
    template: ResponseTemplate
    tokens: tuple[str, ...]  # the special tokens that it names
    ending: str
    calls: CallFormat | None = None
    thinking: Thinking | None = None

    @property
    def reads_calls(self) -> bool:
        return self.template.field("call") is not None

    def envelope(self, prompt: str, has_tools: bool) -> Envelope:
        anchors = collections.deque(self.template.anchor.pattern.finditer(prompt), maxlen=1)
        prefix = prompt[anchors[0].end() :] if anchors else prompt
        template, answer = self.template, self.template.field("text")
        if not has_tools:
            template = replace(
                template, fields=tuple(f for f in template.fields if f.kind != "call")
            )
        opening: str | None = ""
        if answer and answer.opening and not answer.opening.pattern.search(prefix):
            opening = answer.opening.example
        return Envelope(
            lambda scanner: Regions(scanner, template, prefix, self.ending).parse(),
            self.tokens,
            self.reads_calls,
            answer_opening=opening,
            has_known_calls=bool(self.calls) or not self.reads_calls,
        )

    def read(self, text: str) -> list[tuple[str, Any]]:
        """For probing: a whole reply."""
        layout = ReplyLayout(None, None, frozenset([PROBE]), envelope=self.envelope("", True))
        pieces = ReplyParser(layout).feed(text, is_last=True)
        return [(kind, json.loads(t) if kind == "arguments" else t.strip()) for kind, t in pieces]

    def reads_back(self, calls: CallFormat, count: int = 1) -> bool:
        text = calls.write([_CALL] * count) + (CALL if calls is HARMONY else "")
        return self.read(text) == [("call", PROBE), ("arguments", _ARGUMENTS)] * count


def fitted(
    template: ResponseTemplate,
    chat_template: ChatTemplate,
    own: CallFormat | None,
    thinking: Thinking | None,
) -> Declared | None:
    """None if it describes `own` and `thinking`, whose parsers also stream arguments."""
    tokenizer = chat_template.tokenizer
    named = " ".join(delimiter.spelling for delimiter in template.delimiters)
    named += json.dumps([field.options for field in template.fields], ensure_ascii=False)
    named += re.sub(r"\\+(\W)", r"\1", named)
    eos = tokenizer.named_tokens.get("eos_token", "")
    tokens = tuple(dict.fromkeys(tokenizer.controls.findall(named)))
    declared = Declared(template, tokens, eos if eos in named else "")
    answer = declared.envelope("", True).answer_opening or ""
    is_same_thinking = not template.field("reasoning")
    if thinking:
        reply = f"{thinking.opening}\nThought.\n{thinking.closing}{answer}Answer."
        is_same_thinking = declared.read(reply) == [("reasoning", "Thought."), ("text", "Answer.")]
    is_same_calls = (
        declared.reads_back(own) if own and declared.reads_calls else not declared.reads_calls
    )
    if is_same_thinking and is_same_calls and _adds_nothing(declared, own, thinking, chat_template):
        return None
    if not is_same_thinking:
        thinking = _thinking(template.field("reasoning"))
    calls = None
    if field := template.field("call"):
        candidates = itertools.chain([own] if own else [], _inferred(field, chat_template), FORMATS)
        calls = next(filter(declared.reads_back, candidates), None)
    if calls and not calls.is_single and not declared.reads_back(calls, 2):
        calls = replace(calls, is_single=True)
    return replace(declared, calls=calls, thinking=thinking)


def _adds_nothing(
    declared: Declared, own: CallFormat | None, thinking: Thinking | None, chat: ChatTemplate
) -> bool:
    """Whether it has no marker but theirs, and those that end a turn."""
    known = "\n".join([*(thinking or ()), own.write([_CALL] * 2) if own else ""])
    answer, final = declared.template.field("text"), f"{CHANNEL}final{MESSAGE}"
    if answer is None or (answer.opening and answer.opening.example) != (
        final if thinking == ANALYSIS else None
    ):
        return False
    ends = [*(own.ends if own else ()), *chat.tokenizer.control_ids]
    turn_end = chat.try_render(sample("uau")).partition(f"{PROBE}1")[2]
    if answer.closing and not any(map(answer.closing.pattern.search, [turn_end, *ends])):
        return False
    return all(
        text.strip() in known
        or (delimiter is answer.closing and (text in ends or text in turn_end))
        for delimiter in declared.template.delimiters
        for text in delimiter.literals
        if text != final
    )


def _thinking(field: Field | None) -> Thinking | None:
    if not (field and field.opening and field.closing):
        return None
    opening, closing = ((d.example or "").strip() for d in (field.opening, field.closing))
    return Thinking(field.opening.example or "", closing) if opening and closing else None


def _inferred(field: Field, chat_template: ChatTemplate) -> Iterator[CallFormat]:
    """Formats that may fit: as the chat template writes a call, then JSON between the literals."""
    turns = sample("uct", _ARGUMENTS)
    turns[0] = turn_of("quokka0")
    assert field.opening
    texts = []
    for count in (1, 2):
        turns[1]["tool_calls"] = turns[1]["tool_calls"][:1] * count
        reply = chat_template.try_render(turns, tools=TOOLS).partition("quokka0")[2]
        start, last = field.opening.pattern.search(reply), reply.rfind(_LAST_VALUE)
        end = field.closing and field.closing.pattern.search(reply, max(last, 0))
        text = reply[start.start() : end.end()].strip() if start and end and last >= 0 else ""
        texts.append(text.removesuffix(chat_template.tokenizer.named_tokens.get("eos_token", "")))
    if written := _from_samples(*texts):
        yield written
    opening, closing = field.opening.example, field.closing and field.closing.example
    if opening and closing:
        for before, after in (("", ""), ("[", "]")):
            text = (
                f"{opening}{before}{HERMES.head % PROBE}{json.dumps(_ARGUMENTS)}}}{after}{closing}"
            )
            yield from filter(None, [_from_samples(text, text + text)])


def _from_samples(one: str, two: str) -> CallFormat | None:
    notation = None
    if found := re.search(_JSON, one):
        start, closer = one[: found.start()], one[found.end() :]
    elif found := re.search(_TAGGED, one, re.DOTALL):
        start, between = one[: found.start()], found[2]
        endings = (between[index:] for index in range(len(between) + 1))
        shared = next(filter(start.endswith, endings))
        before_key = shared[max(shared.rfind("<"), shared.rfind("["), 0) :]
        notation = Notation(before_key, found[1], between.removesuffix(before_key), "", "text")
        start = start.removesuffix(before_key)
        closer = one[found.end() :].removeprefix(notation.after_value)
        if not notation.after_value.strip():
            return None
    if not found or start.count(PROBE) != 1:
        return None
    lead, _, after_name = start.partition(PROBE)
    marker = tag[0] if (tag := re.match(r"<[^<>]+>|\[[^][]+]", lead)) else lead
    # Two calls are the first without its closer, a separator, and the second from its name on.
    separator = two[len(one) - len(closer) : len(two) - len(one) + len(lead)]
    return replace(
        HERMES,
        name="response_template",
        marker=marker,
        opener=lead[len(marker) :],
        head="%s" + after_name.replace("%", "%%"),
        tail="",
        separator=separator or closer + lead,
        closer=closer,
        tokens=(marker,),
        notation=notation,
    )
