"""Messages to a prompt, by the model's own Jinja template."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from jaxinfer.errors import RequestError, StartupError
from jaxinfer.text.messages import normalize_messages
from jaxinfer.text.tokenizer import Tokenizer

BUILT_IN = {
    "chatml": (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
}
_RESERVED = ("messages", "add_generation_prompt", "continue_final_message", "tools")


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._tokenizer = tokenizer
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}) "
                "Mend it, or give another with --chat-template."
            ) from None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt, with the control tokens of user and tool turns escaped."""
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        if clash := [name for name in _RESERVED if name in (variables or {})]:
            raise RequestError(
                f"chat_template_kwargs cannot set {clash[0]}. Send it as a field of the request.",
                "chat_template_kwargs",
            )
        turns = normalize_messages(messages, self._tokenizer.escape)
        context = {
            "tools": None,
            "documents": None,
            **self._tokenizer.named_tokens,
            **(variables or {}),
            "add_generation_prompt": add_generation_prompt,
        }
        if not continue_final_message:
            return self._run(turns, context)
        # The space after the mark shows whether the template trims the turn.
        mark = secrets.token_hex(16)
        turns[-1]["content"] += mark + " "
        prompt, found, rest = self._run(turns, context).rpartition(mark)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _run(self, turns: list[dict[str, Any]], context: dict[str, Any]) -> str:
        try:
            return self._template.render(context, messages=turns)
        except Exception as error:  # a template is a program, and can raise anything
            reason = self._tokenizer.unescape(str(error))
            raise RequestError(
                f"The chat template refused these messages: {reason}", "messages"
            ) from None


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks text for training. Here it only passes its body on."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
