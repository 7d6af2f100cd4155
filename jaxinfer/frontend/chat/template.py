"""Messages to a prompt, by the model's own Jinja template."""

import json
import secrets
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from jaxinfer.config.overrides import RESERVED_VARIABLES
from jaxinfer.errors import RequestError, StartupError
from jaxinfer.frontend import pacing
from jaxinfer.frontend.chat.messages import Turn, turn_of, with_argument_text
from jaxinfer.frontend.tokenizers.base import Tokenizer

BUILT_IN = {
    "chatml": (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
}
PROBE = "zyzzyva"  # a word that no template contains
RENDER_SECONDS = 10  # of CPU time: some templates are quadratic in the number of messages


class ChatTemplate:
    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        image: str | None = None,
        tool_use: "ChatTemplate | None" = None,
    ) -> None:
        """`image` is the placeholder text for an image in a turn's content. `tool_use` renders
        the chats that have tools."""
        self.source = source
        self.tool_use = tool_use
        self.tokenizer = tokenizer
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}) "
                "Mend it, or give another with --chat-template."
            ) from None
        # Vision models' templates take a list of parts, and some ignore a plain string.
        self._image, self._in_parts, self._reads_strings = image, False, False
        self._tools_name, self._wants_argument_text = "tools", False
        reads_strings = self.shows(PROBE, [turn_of(PROBE)])
        self._in_parts = True
        listed = self.try_render([turn_of(f"{image or ''}{PROBE}")])
        reads_parts = PROBE in listed and f"'{PROBE}'" not in listed  # not the list's repr
        self._in_parts = reads_parts and (image in listed if image else not reads_strings)
        self._reads_strings = reads_strings
        # SmolLM3's first template knows the tools by another name.
        tool = {"type": "function", "function": {"name": PROBE, "description": "a"}}
        if "xml_tools" in source and not self.shows(PROBE, [turn_of("a")], tools=[tool]):
            self._tools_name = "xml_tools"
        # DeepSeek's add a call's arguments to a string.
        function = {"name": "a", "arguments": {"a": PROBE}}
        calls = [{"id": "a" * 9, "type": "function", "function": function}]
        call = turn_of("", "assistant") | {"tool_calls": calls}
        if "arguments" in source and not self.shows(PROBE, [turn_of("a"), call]):
            self._wants_argument_text = True
            self._wants_argument_text = self.shows(PROBE, [turn_of("a"), call])

    @property
    def sources(self) -> list[str]:
        return [self.source, *(self.tool_use.sources if self.tool_use else ())]

    def shows(self, text: str, turns: Sequence[Turn], **options: Any) -> bool:
        return text in self.try_render(turns, **options)

    def try_render(self, turns: Sequence[Turn], **options: Any) -> str:
        """For probing the template. Returns "" if the template refuses the turns."""
        try:
            return self.render(turns, **options)
        except RequestError:
            return ""

    def render(
        self,
        turns: Sequence[Turn],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> str:
        """The prompt for normalized turns."""
        if tools is not None and self.tool_use:
            return self.tool_use.render(
                turns, add_generation_prompt, continue_final_message, variables, tools
            )
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        if clash := [name for name in RESERVED_VARIABLES if name in (variables or {})]:
            raise RequestError(
                f"chat_template_kwargs cannot set {clash[0]}. Send it as a field of the request.",
                "chat_template_kwargs",
            )
        context = {
            "tools": tools,
            self._tools_name: tools,
            "documents": None,
            **self.tokenizer.named_tokens,
            **(variables or {}),
            "add_generation_prompt": add_generation_prompt,
        }
        if not continue_final_message:
            return self._run(turns, context)
        # The space after the mark shows whether the template trims the turn.
        mark = secrets.token_hex(16)
        turns = [*turns[:-1], turns[-1] | {"content": turns[-1]["content"] + mark + " "}]
        prompt, found, rest = self._run(turns, context).rpartition(mark)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _run(self, turns: Sequence[Turn], context: dict[str, Any]) -> str:
        if self._in_parts:
            turns = [turn | {"content": self._parts(turn["content"])} for turn in turns]
        if self._wants_argument_text:
            turns = list(map(with_argument_text, turns))
        pieces, deadline = [], time.thread_time() + RENDER_SECONDS
        try:
            for piece in self._template.generate(context, messages=turns):
                pieces.append(piece)
                if len(pieces) % 256 == 0:
                    pacing.checkpoint()
                if time.thread_time() > deadline:
                    _refuse(f"it takes over {RENDER_SECONDS} s on them. Send fewer.")
        except Exception as error:  # a template is a program, and can raise anything
            reason = self.tokenizer.unescape(str(error))
            raise RequestError(
                f"The chat template refused these messages: {reason}", "messages"
            ) from None
        return "".join(pieces)

    def _parts(self, content: str) -> str | list[dict[str, str]]:
        """An empty text stays a string if it may: templates test `message.content` for truth."""
        if self._reads_strings and not content:
            return content
        parts = []
        for index, text in enumerate(content.split(self._image) if self._image else [content]):
            if index:
                parts.append({"type": "image"})
            if text:
                parts.append({"type": "text", "text": text})
        return parts or [{"type": "text", "text": ""}]


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks text for training. Here it only passes its body on."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)  # as in transformers, a `set` stays inside


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
