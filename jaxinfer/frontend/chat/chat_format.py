"""How a model takes tools and marks its reasoning, found by probing its template."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.frontend.chat import detection, history
from jaxinfer.frontend.chat.formats import harmony
from jaxinfer.frontend.chat.formats.base import CallFormat
from jaxinfer.frontend.chat.formats.hermes import HERMES
from jaxinfer.frontend.chat.messages import Turn, turn_of
from jaxinfer.frontend.chat.parser import ReplyLayout, Thinking
from jaxinfer.frontend.chat.response_template.fitting import Declared, fitted
from jaxinfer.frontend.chat.response_template.spec import ResponseTemplate
from jaxinfer.frontend.chat.template import PROBE, ChatTemplate
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.chat.turns import SAMPLE_ARGUMENT, TurnRules
from jaxinfer.frontend.tokenizers.base import Tokenizer

GENERIC_PROMPT = """You can call these functions:
{tools}

To call one, write:
{example}"""
GENERIC_RESULTS = "\n\nEach result comes back inside <tool_response></tool_response>."
_ANSWER_TAGS = "<response>", "</response>"  # Granite 3.3's prompt asks for them when it reasons


@dataclass(frozen=True)
class ChatFormat:
    tokenizer: Tokenizer
    calls: CallFormat
    is_native: bool  # the template shows the tools; otherwise the generic prompt does
    thinking: Thinking | None
    rules: TurnRules  # where the template is given no tools
    tool_rules: TurnRules
    is_harmony: bool
    end_ids: frozenset[int]  # the tokens that end a turn in the model's own format
    declared: Declared | None  # a response_template that differs from the formats here
    source: str  # of the templates

    @classmethod
    def of(
        cls,
        template: ChatTemplate,
        call_parser: str,
        reasoning_parser: str,
        response_template: ResponseTemplate | None = None,
    ) -> "ChatFormat":
        source = "".join(template.sources)
        own = detection.own_format(template)
        named = detection.named_format(call_parser, own, template)
        thinking = detection.THINKING.get(reasoning_parser)
        if reasoning_parser == "auto":
            thinking = detection.own_thinking(source)
        ends = [*(own.ends if own else ()), *(named.ends if named else ())]
        declared = fitted(response_template, template, own, thinking) if response_template else None
        if declared:
            own, thinking = declared.calls or own, declared.thinking
        calls = named or own or HERMES
        is_known = bool(named or own or (declared and declared.reads_calls))
        offer = template.try_render([turn_of("a")], tools=detection.TOOLS)
        is_written = SAMPLE_ARGUMENT in detection.written_call(template)
        if template.tool_use:  # it is used unless it writes calls in a format that has no parser
            is_native = bool(offer and (is_known or not is_written))
        else:
            is_native = is_known and PROBE in offer
        # A template of a known format may take results, and leave the calls to the turn's text.
        takes_results = calls is own and not is_written
        without = detection.written_call(template, with_tools=False)
        writes_calls = (is_native and bool(named or declared)) or detection.writes(calls, without)
        rules = TurnRules.probe(template, None, writes_calls, takes_results)
        is_harmony = harmony.HARMONY in (own, named) or thinking == harmony.ANALYSIS
        ends += harmony.HARMONY.ends if is_harmony else ()
        return cls(
            template.tokenizer,
            calls,
            is_native,
            thinking,
            rules,
            TurnRules.probe(template, detection.TOOLS, True, takes_results) if is_native else rules,
            is_harmony,
            detection.token_ids(template.tokenizer, ends),
            declared,
            source,
        )

    def adapt(self, turns: list[Turn], tools: Sequence[Any]) -> list[Turn]:
        """Rewrite the turns so that the template takes them, and shows all that they hold."""
        if tools and not self.is_native:
            if self.declared and self.declared.reads_calls and not self.declared.calls:
                raise RequestError(
                    "This model's chat template shows no tools, and its response_template does not "
                    "say how to write a call. Start with a --tool-call-parser, or send no tools.",
                    "tools",
                )
            turns = self._with_tools(turns, tools)
        # Ministral's template takes reasoning only as part of the content.
        if self.thinking == detection.MISTRAL_THINK and "reasoning_content" not in self.source:
            turns = [history.with_reasoning_as_text(turn, self.thinking) for turn in turns]
        rules = self.tool_rules if tools and self.is_native else self.rules
        return history.native_turns(rules.adapt(turns, self.calls), self.calls)

    def shown_tools(self, tools: Sequence[Any]) -> list[Mapping[str, Any]] | None:
        """What the template gets as `tools`."""
        if not (tools and self.is_native):
            return None
        return [history.native_tool(tool, self.calls) for tool in tools]

    def thinking_after(self, prompt: str) -> Thinking | None:
        """The markers for a reply. The prompt may have opened the reasoning, or closed it."""
        thinking, end = self.thinking, prompt.rstrip()
        if thinking is None:
            return None
        if end.endswith(thinking.opening.rstrip()):
            return thinking._replace(opening="")
        if thinking == harmony.ANALYSIS:
            return thinking if end.endswith(harmony.ASSISTANT) else None
        return None if end.endswith(thinking.closing.rstrip()) else thinking

    def layout(self, prompt: str, tool_config: ToolConfig | None) -> ReplyLayout:
        layout = ReplyLayout(self.thinking_after(prompt))
        if tool_config:
            schemas = {name: f.get("parameters") for name, f in tool_config.callable.items()}
            layout = ReplyLayout(layout.thinking, self.calls, frozenset(schemas), schemas)
        if self.declared:
            layout = replace(layout, envelope=self.declared.envelope(prompt, bool(tool_config)))
        elif self.is_harmony:
            envelope = harmony.envelope(prompt, bool(self.thinking), self.calls is harmony.HARMONY)
            layout = replace(layout, envelope=envelope)
        hidden = [marker for marker in layout.markers if marker in self.tokenizer.control_ids]
        if layout.thinking and all("".join(_ANSWER_TAGS) in text for text in (self.source, prompt)):
            hidden += _ANSWER_TAGS
        if layout.thinking and layout.thinking.opening and not prompt.endswith("\n"):  # as GLM-4.5
            layout = replace(
                layout, breaks_line_first=rf"\n{layout.thinking.opening}" in self.source
            )
        return replace(layout, hidden=tuple(dict.fromkeys(hidden)))

    def _with_tools(self, turns: list[Turn], tools: Sequence[Any]) -> list[Turn]:
        prompt = GENERIC_PROMPT.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self.calls.write([("function_name", {"argument": "value"})]),
        )
        prompt += "" if self.rules.takes_results else GENERIC_RESULTS
        first, *rest = turns
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{prompt}"}, *rest]
        return [turn_of(prompt, "system"), *turns]
