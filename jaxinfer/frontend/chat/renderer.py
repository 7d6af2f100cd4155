"""From a conversation to a prompt, its images, and the layout of the reply."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxinfer.config.resolved import FrontendConfig
from jaxinfer.errors import RequestError, StartupError
from jaxinfer.frontend.assets import load_chat_template, own_templates
from jaxinfer.frontend.chat.chat_format import ChatFormat
from jaxinfer.frontend.chat.messages import Escaper, escaped, normalize_messages, turn_of
from jaxinfer.frontend.chat.parser import ReplyLayout
from jaxinfer.frontend.chat.response_template.spec import ResponseTemplate
from jaxinfer.frontend.chat.template import BUILT_IN, ChatTemplate
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.frontend.towers import refuse_image, report_unused_towers
from jaxinfer_convert.files import read_optional_json
from jaxinfer_convert.spec import VisionSpec

if TYPE_CHECKING:
    from jaxinfer.frontend.multimodal.image import InputImage
    from jaxinfer.frontend.multimodal.processor import MultimodalProcessor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chat:
    """A conversation in OpenAI's format. Every dialect is translated to it."""

    messages: Sequence[Mapping[str, Any]]
    tool_config: ToolConfig | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template


class Rendered(NamedTuple):
    text: str  # users' control tokens are escaped, and image placeholders are expanded
    add_special_tokens: bool
    images: list["InputImage"]
    layout: ReplyLayout


@dataclass(frozen=True)
class ChatRenderer:
    tokenizer: Tokenizer
    template: ChatTemplate | None = None
    chat_format: ChatFormat | None = None
    multimodal: "MultimodalProcessor | None" = None  # for a vision model
    allowed_controls: frozenset[str] = frozenset()  # these stay tokens in users' text
    lacks_vision_tower: bool = False  # the model was published with one
    adds_bos: bool = False  # where the template leaves it out
    variables: Mapping[str, Any] = field(default_factory=dict)  # unless a chat sets them

    def render(self, chat: Chat) -> Rendered:
        """Only the headers of images are read."""
        if not (self.template and self.chat_format):
            raise RequestError(
                "This model has no chat template. Start with --chat-template and a Jinja file or "
                f"a built-in ({', '.join(BUILT_IN)}), or send a plain completion.",
                "messages",
            )
        chat_format, multimodal = self.chat_format, self.multimodal
        escape = Escaper(self.tokenizer, self.allowed_controls)
        images: list[InputImage] = []
        refuse = refuse_image if self.lacks_vision_tower else None
        turns = normalize_messages(
            chat.messages, escape, multimodal.collector(images) if multimodal else refuse
        )
        tools = escaped(chat.tool_config.tools, escape) if chat.tool_config else []
        # As in vLLM, a null leaves the default in force.
        kept = {name: v for name, v in self.variables.items() if chat.variables.get(name) is None}
        text = self.template.render(
            chat_format.adapt(turns, tools),
            chat.add_generation_prompt,
            chat.continue_final_message,
            {**chat.variables, **kept},
            chat_format.shown_tools(tools),
        )
        layout = chat_format.layout(text, chat.tool_config)
        # A vision model's processor adds the BOS that its template leaves out.
        usual = self.adds_bos or bool(multimodal)
        add_bos = usual if chat.add_special_tokens is None else chat.add_special_tokens
        text = multimodal.expand_placeholders(text, images) if multimodal and images else text
        return Rendered(text, add_bos, images, layout)


def load_renderer(
    assets: Path,
    vision: VisionSpec | None,
    tokenizer: Tokenizer,
    config: FrontendConfig,
    tokenizer_folder: Path | None = None,
) -> ChatRenderer:
    """The templates in a `tokenizer_folder` displace the model's."""
    allowed = frozenset(config.allowed_special_tokens)
    if unknown := sorted(allowed - tokenizer.control_ids.keys()):
        raise StartupError(
            f"--allowed-special-tokens names {unknown[0]!r}, which is not one of this model's "
            "special tokens. Spell it as the tokenizer's files do, or leave it out."
        )
    multimodal, towers = None, report_unused_towers(assets, vision is not None)
    if vision:
        from jaxinfer.frontend.multimodal.processor import MultimodalProcessor

        hosts = config.allowed_media_domains
        multimodal = MultimodalProcessor(assets, vision, tokenizer, hosts, config.images)
    image = multimodal.token if multimodal else None
    if tokenizer_folder and own_templates(tokenizer_folder, bool(image)):
        assets = tokenizer_folder
    elif tokenizer_folder and not config.chat_template:
        logger.info("--tokenizer has no chat template, so the model's own stays")
    template = load_chat_template(assets, config.chat_template, tokenizer, image)
    if template is None:
        logger.warning("The model has no chat template: chat needs one from --chat-template")
        return ChatRenderer(tokenizer)
    _check_variables(template, config.template_variables)
    parsers = config.tool_call_parser, config.reasoning_parser
    settings = read_optional_json(assets / "tokenizer_config.json")
    declared = settings.get("response_template")
    if declared is not None and parsers != ("auto", "auto"):
        logger.info("The model's response_template is set aside, since a parser is named")
        declared = None
    response_template = None if declared is None else ResponseTemplate.of(declared)
    chat_format = ChatFormat.of(template, *parsers, response_template)
    logger.info(
        "Tools: the %s format, through %s. Reasoning: %s%s",
        chat_format.calls.name,
        "the template" if chat_format.is_native else "the generic prompt",
        " ... ".join((chat_format.thinking or ["none"])[:2]),
        ". Replies are read by the model's response_template" if chat_format.declared else "",
    )
    lacks_tower, adds_bos = "vision" in towers, bool(settings.get("add_bos_to_chats"))
    return ChatRenderer(
        tokenizer,
        template,
        chat_format,
        multimodal,
        allowed,
        lacks_tower,
        adds_bos,
        config.template_variables,
    )


def _check_variables(template: ChatTemplate, variables: Mapping[str, Any]) -> None:
    flag, turns = "--default-chat-template-kwargs", [turn_of("a")]
    if idle := [name for name in variables if not any(name in s for s in template.sources)]:
        logger.warning("In %s, these have no effect, as the template lacks them: %s", flag, idle)
    try:
        if variables and template.try_render(turns):
            template.render(turns, variables=variables)
    except RequestError as error:
        raise StartupError(f"{flag} does not suit the template, so mend it. {error}") from None
