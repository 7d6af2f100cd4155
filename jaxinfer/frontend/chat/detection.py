"""The formats of calls and of reasoning: by their names, or found by probing a template."""

from collections.abc import Iterable

from jaxinfer.frontend.chat.formats.base import VARIANT_SAMPLE, CallFormat
from jaxinfer.frontend.chat.formats.gemma4 import GEMMA4
from jaxinfer.frontend.chat.formats.harmony import ANALYSIS, HARMONY
from jaxinfer.frontend.chat.formats.hermes import HERMES
from jaxinfer.frontend.chat.formats.lfm2 import LFM2, LFM2_UNESCAPED
from jaxinfer.frontend.chat.formats.lists import GRANITE, NEMOTRON_JSON
from jaxinfer.frontend.chat.formats.llama3 import LLAMA3
from jaxinfer.frontend.chat.formats.mistral import ARGUMENTS, MISTRAL, MISTRAL_NAMED
from jaxinfer.frontend.chat.formats.sections import DEEPSEEK_V3, DEEPSEEK_V31, KIMI_K2
from jaxinfer.frontend.chat.formats.tagged import (
    GLM45,
    GLM47,
    MINIMAX_M2,
    QWEN3_CODER,
    QWEN3_CODER_REPR,
)
from jaxinfer.frontend.chat.history import native_turns
from jaxinfer.frontend.chat.parser import Thinking
from jaxinfer.frontend.chat.template import PROBE, ChatTemplate
from jaxinfer.frontend.chat.turns import SAMPLE_ARGUMENT, sample
from jaxinfer.frontend.tokenizers.base import Tokenizer

# Of the variants that share a name, the usual one is first.
FORMATS = (
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_NAMED,
    GRANITE,
    NEMOTRON_JSON,
    QWEN3_CODER,
    QWEN3_CODER_REPR,
    GLM45,
    GLM47,
    MINIMAX_M2,
    GEMMA4,
    LFM2,
    LFM2_UNESCAPED,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    KIMI_K2,
    HARMONY,
)
THINK, MISTRAL_THINK = Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]")
_THINKS = "deepseek_r1", "deepseek_v3", "qwen3", "glm45", "glm47", "kimi_k2", "minimax_m2"
THINKING = {
    "openai_gptoss": ANALYSIS,
    "gemma4": Thinking("<|channel>thought", "<channel|>"),
    **dict.fromkeys((*_THINKS, "nemotron_v3"), THINK),
    "mistral": MISTRAL_THINK,
    "granite": Thinking("Here is my thought process:", "Here is my response:"),
}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
TOOLS = [
    {"type": "function", "function": {"name": PROBE, "description": "a", "parameters": _SCHEMA}}
]


def written_call(template: ChatTemplate, with_tools: bool = True) -> str:
    """The prompt for a sample call. It comes twice, since Kimi's templates need their own ids."""
    samples = (native_turns(sample("uct"), fmt) for fmt in (HERMES, KIMI_K2))
    return "".join(template.try_render(s, tools=TOOLS if with_tools else None) for s in samples)


def writes(fmt: CallFormat, prompt: str) -> bool:
    """Whether the prompt has the sample call in this format."""
    starts = (fmt.marker + fmt.opener + (h % PROBE).removesuffix(ARGUMENTS) for h in fmt.heads)
    return any(_squeezed(start) in _squeezed(prompt) for start in starts)


def own_format(template: ChatTemplate) -> CallFormat | None:
    prompt, source = written_call(template), (template.tool_use or template).source
    if variants := [fmt for fmt in FORMATS if writes(fmt, prompt)]:
        prompt = template.try_render(sample("uct", VARIANT_SAMPLE), tools=TOOLS)
        return next((fmt for fmt in variants if fmt.tell and fmt.tell in prompt), variants[0])
    if SAMPLE_ARGUMENT in prompt:
        return None
    signed = next((fmt for fmt in FORMATS if any(sign in source for sign in fmt.signs)), None)
    # R1's distillations have its template, but never learned its calls, and lack their tokens.
    if signed is DEEPSEEK_V3 and THINK.closing in source:
        return signed if token_ids(template.tokenizer, [signed.marker]) else None
    return signed


def named_format(name: str, own: CallFormat | None, template: ChatTemplate) -> CallFormat | None:
    """The template decides among the variants of a format."""
    if own and name in (own.name, *own.aliases):
        return own
    if name == MISTRAL.name and ARGUMENTS in (template.tool_use or template).source:
        return MISTRAL_NAMED
    named = [fmt for fmt in FORMATS if name == fmt.name]
    return next(iter(named + [fmt for fmt in FORMATS if name in fmt.aliases]), None)


def own_thinking(source: str) -> Thinking | None:
    for thinking in THINKING.values():
        if thinking.opening in source or (thinking.closing in source and thinking != ANALYSIS):
            return thinking
    return None


def token_ids(tokenizer: Tokenizer, markers: Iterable[str]) -> frozenset[int]:
    """Of those markers that are single tokens."""
    encoded = map(tokenizer.encode_continuation, markers)
    return frozenset(ids[0] for ids in encoded if len(ids) == 1)


def _squeezed(text: str) -> str:
    return "".join(text.split())
