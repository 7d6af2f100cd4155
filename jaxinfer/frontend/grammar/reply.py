"""The grammar of a whole reply: its reasoning, its tool calls and its answer."""

from jaxinfer.config.sampling_params import StructuredOutputsParams
from jaxinfer.frontend.chat.parser import ReplyLayout
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.grammar.builder import GrammarBuilder
from jaxinfer.frontend.tokenizers.base import Tokenizer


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
    body = answer = builder.answer(response_format) if response_format else None
    if tool_config and layout.calls:
        body = tool_config.grammar(builder, layout.calls, answer)
    thought = ""
    if thinking := layout.thinking:
        thought = rf"({builder.text_through(thinking.closing, thinking.opening)} /\n{{1,2}}/?)"
        thought += "?" if thinking.opening else ""
    builder.start(f"{thought} ({body})")
    return builder
