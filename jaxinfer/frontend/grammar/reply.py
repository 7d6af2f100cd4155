"""The grammar of a whole reply: its reasoning, its tool calls and its answer."""

from jaxinfer.config.sampling_params import StructuredOutputsParams
from jaxinfer.frontend.chat.parser import ReplyLayout
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.grammar.builder import ANY_TEXT, LINE_BREAKS, GrammarBuilder
from jaxinfer.frontend.tokenizers.base import Tokenizer

_UNWRITTEN = (
    "the model's response_template says how to read {}, but not how to write one, so the engine "
    "needs a {}"
)


def reply_grammar(
    tokenizer: Tokenizer,
    layout: ReplyLayout,
    tool_config: ToolConfig | None,
    response_format: StructuredOutputsParams | None,
    param: str,
) -> GrammarBuilder | None:
    """None if the reply needs no grammar. The reasoning is never constrained."""
    if not (response_format or (tool_config and tool_config.needs_grammar)):
        return None
    builder = GrammarBuilder(tokenizer, param if response_format else "tools")
    envelope, thinking = layout.envelope, layout.thinking
    opening = envelope.answer_opening if envelope else ""
    answer = builder.answer(response_format) if response_format else None
    if opening is None and not (tool_config and tool_config.is_required):
        raise builder.refusal(_UNWRITTEN.format("an answer", "--reasoning-parser"))
    if opening:
        answer = f"{builder.literal(opening)} {answer or ANY_TEXT}"
    body = answer
    if tool_config and layout.calls:
        if envelope and not envelope.has_known_calls:
            raise builder.refusal(_UNWRITTEN.format("a call", "--tool-call-parser"))
        body = f"({tool_config.grammar(builder, layout.calls, answer)})"
        if envelope and envelope.preamble and not tool_config.is_required:
            body = f"({builder.text_through(envelope.preamble[1], envelope.preamble[0])})? {body}"
    thought = ""
    if thinking:
        thought = builder.text_through(thinking.closing, thinking.opening)
        if not thinking.header_end:
            thought = f"{LINE_BREAKS if layout.breaks_line_first else ''} {thought} {LINE_BREAKS}"
        thought = f"({thought})?" if thinking.opening else thought
    builder.start(f"{thought} ({body})")
    return builder
