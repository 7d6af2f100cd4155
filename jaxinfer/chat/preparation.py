"""From a conversation to a prompt, its pictures, and the layout of the reply."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxinfer.chat.conventions import Conventions
from jaxinfer.chat.parser import Layout
from jaxinfer.chat.tools import Offer
from jaxinfer.errors import RequestError
from jaxinfer.options import EngineOptions
from jaxinfer.sampling_params import StructuredOutputsParams
from jaxinfer.text.assets import load_chat_template
from jaxinfer.text.chat_template import BUILT_IN, ChatTemplate
from jaxinfer.text.messages import escaped, normalize_messages
from jaxinfer.text.rules import Rules
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer_convert.spec import VisionSpec

if TYPE_CHECKING:
    from jaxinfer.pictures.gallery import Gallery
    from jaxinfer.pictures.picture import Picture

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chat:
    """In OpenAI's form, to which every dialect is translated."""

    messages: Sequence[Mapping[str, Any]]
    offer: Offer | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template


class Rendered(NamedTuple):
    text: str  # with typed control tokens escaped, and every picture's tokens written out
    add_special_tokens: bool
    pictures: list["Picture"]
    layout: Layout


@dataclass(frozen=True)
class Chats:
    tokenizer: Tokenizer
    template: ChatTemplate | None = None
    conventions: Conventions | None = None
    gallery: "Gallery | None" = None  # for a vision model

    def render(self, chat: Chat) -> Rendered:
        """Only the headers of pictures are read."""
        if not (self.template and self.conventions):
            raise RequestError(
                "This model has no chat template. Start with --chat-template and a Jinja file or "
                f"a built-in ({', '.join(BUILT_IN)}), or send a plain completion.",
                "messages",
            )
        conventions, gallery, escape = self.conventions, self.gallery, self.tokenizer.escape
        pictures: list[Picture] = []
        turns = normalize_messages(
            chat.messages, escape, gallery.collector(pictures) if gallery else None
        )
        tools = escaped(chat.offer.tools, escape) if chat.offer else []
        text = self.template.render(
            conventions.adapt(turns, tools),
            chat.add_generation_prompt,
            chat.continue_final_message,
            chat.variables,
            tools if tools and conventions.is_native else None,
        )
        layout = Layout(conventions.thinking_after(text))
        if chat.offer:
            layout = Layout(layout.thinking, conventions.calls, frozenset(chat.offer.callable))
        # A vision model's processor adds the BOS that its template leaves out.
        framed = bool(gallery) if chat.add_special_tokens is None else chat.add_special_tokens
        text = gallery.written_out(text, pictures) if gallery and pictures else text
        return Rendered(text, framed, pictures, layout)

    def rules(
        self, layout: Layout, offer: Offer | None, form: StructuredOutputsParams | None, param: str
    ) -> Rules | None:
        """The grammar of a reply, if it needs one. Reasoning is free."""
        if not (form or (offer and offer.needs_grammar)):
            return None
        rules = Rules(self.tokenizer, param if form else "tools")
        body = answer = rules.answer(form) if form else None
        if offer and layout.calls:
            body = offer.grammar(rules, layout.calls, answer)
        thought = ""
        if thinking := layout.thinking:
            thought = rf"({rules.text_through(thinking.closing, thinking.opening)} /\n{{1,2}}/?)"
            thought += "?" if thinking.opening else ""
        rules.start(f"{thought} ({body})")
        return rules


def load_chats(
    assets: Path, vision: VisionSpec | None, tokenizer: Tokenizer, options: EngineOptions
) -> Chats:
    gallery = None
    if vision:
        from jaxinfer.pictures.gallery import Gallery

        gallery = Gallery(assets, vision, tokenizer, options.allowed_media_domains or ())
    picture = gallery.token if gallery else None
    template = load_chat_template(assets, options.chat_template, tokenizer, picture)
    if template is None:
        logger.warning("The model has no chat template: chat needs one from --chat-template")
        return Chats(tokenizer)
    conventions = Conventions.of(template, options.tool_call_parser, options.reasoning_parser)
    logger.info(
        "Tools: the %s format, through %s. Reasoning: %s",
        conventions.calls.name,
        "the template" if conventions.is_native else "the generic prompt",
        " ... ".join(conventions.thinking or ["none"]),
    )
    return Chats(tokenizer, template, conventions, gallery)
