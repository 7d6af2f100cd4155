"""From a prompt and its options to a Request that the engine can always finish."""

import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING

from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.errors import RequestError
from jaxinfer.frontend.chat.parser import ReplyLayout
from jaxinfer.frontend.chat.renderer import Chat, ChatRenderer, Rendered
from jaxinfer.frontend.defaults import RequestDefaults
from jaxinfer.frontend.grammar.builder import GrammarBuilder
from jaxinfer.frontend.grammar.reply import reply_grammar
from jaxinfer.frontend.request import Request
from jaxinfer.frontend.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from jaxinfer.frontend.grammar.matcher import Grammar, GrammarCompiler

# Texts up to this many characters are always tokenized whole, so their counts are exact.
WHOLE_TEXT = 1 << 19
# A tail's first tokens may differ from the whole text's, so this many are dropped.
SEAM_TOKENS = 64
MAX_BAD_WORD_CHARACTERS = 1 << 16


@dataclass
class InputProcessor:
    """Thread-safe."""

    tokenizer: Tokenizer
    renderer: ChatRenderer
    vocab_size: int  # the ids that both the tokenizer and the model know
    max_model_len: int
    eos_ids: frozenset[int]
    defaults: RequestDefaults

    def __post_init__(self) -> None:
        self._compiler: GrammarCompiler | None = None
        self._making_compiler = threading.Lock()

    def request(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        add_special_tokens: bool = True,
        salt: str = "",
        format_param: str = "structured_outputs",
    ) -> Request:
        """`format_param` is the client's name for the response format, for error messages."""
        request = self._checked(self._prompt_ids(prompt, params, add_special_tokens), params, salt)
        builder = reply_grammar(
            self.tokenizer, ReplyLayout(), None, params.structured_outputs, format_param
        )
        return replace(request, grammar=self._compile(builder)) if builder else request

    def chat_request(
        self,
        chat: Chat,
        params: SamplingParams,
        salt: str = "",
        format_param: str = "structured_outputs",
    ) -> tuple[Request, Rendered]:
        """The cheap checks come first: no image is decoded for a request that is refused."""
        prompt: str | Sequence[int]
        prompt, add_special_tokens, images, layout = rendered = self.renderer.render(chat)
        multimodal = self.renderer.multimodal
        if multimodal and images:
            prompt, whole = self._encode(rendered.text, add_special_tokens)
            if whole:  # otherwise the text alone is far too long, which is refused below
                multimodal.check_fit(images, len(prompt), self.max_model_len)
            if params.truncate_prompt_tokens:
                raise RequestError(
                    "truncate_prompt_tokens could cut an image. Leave it out.",
                    "truncate_prompt_tokens",
                )
        request = self._checked(self._prompt_ids(prompt, params, add_special_tokens), params, salt)
        builder = reply_grammar(
            self.tokenizer, layout, chat.tool_config, params.structured_outputs, format_param
        )
        controls = self.tokenizer.control_ids
        request = replace(
            request,
            grammar=self._compile(builder) if builder else None,
            tiles=multimodal.tiles(images, request.prompt_ids) if multimodal and images else (),
            shown_ids=frozenset(controls[text] for text in layout.markers if text in controls),
        )
        return request, rendered

    def _compile(self, builder: GrammarBuilder) -> "Grammar":
        from jaxinfer.frontend.grammar.matcher import GrammarCompiler

        if not self.eos_ids:
            raise builder.refusal("the model declares no EOS token with which to end the text")
        with self._making_compiler:
            self._compiler = self._compiler or GrammarCompiler(
                self.tokenizer, self.vocab_size, self.eos_ids
            )
        return self._compiler.compile(builder)

    def _checked(self, ids: list[int], params: SamplingParams, salt: str) -> Request:
        params = replace(params)  # a checked copy, which the caller cannot change later
        room = self.max_model_len - len(ids)
        if params.min_tokens > room:
            raise RequestError(
                f"The prompt is too long for min_tokens: its {len(ids)} tokens and "
                f"{params.min_tokens} more exceed the limit of {self.max_model_len}.",
                "min_tokens",
                "context_length_exceeded",
            )
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.check_ids(getattr(params, name) or (), name)
        stop_ids = frozenset(params.stop_token_ids or ())
        request = Request(
            ids,
            params,
            room if params.max_tokens is None else min(params.max_tokens, room),
            stop_ids if params.ignore_eos else stop_ids | self.eos_ids,
            self._bad_sequences(params.bad_words or ()),
            salt,
        )
        self._check_some_token_is_left(request)
        return request

    def check_ids(self, ids: Collection[int], param: str) -> None:
        if not all(issubclass(kind, Integral) for kind in set(map(type, ids))):
            raise RequestError(f"{param} must hold token ids, which are whole numbers.", param)
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{param} holds the token id {token}. "
                    f"This model's ids run from 0 to {self.vocab_size - 1}.",
                    param,
                )

    def _prompt_ids(
        self, prompt: str | Sequence[int], params: SamplingParams, add_special_tokens: bool
    ) -> list[int]:
        limit = self.max_model_len
        ids, whole = (
            self._encode(prompt, add_special_tokens) if isinstance(prompt, str) else (prompt, True)
        )
        if keep := params.truncate_prompt_tokens:
            wanted = params.max_tokens or 1
            keep = keep if keep > 0 else limit - (wanted if wanted < limit else 1)
            ids, whole = ids[-keep:], whole or keep <= len(ids)
        if len(ids) >= limit:
            raise RequestError(
                f"The prompt is too long: it has {'' if whole else 'more than '}{len(ids)} tokens, "
                f"and this model's maximum context length is {limit} tokens, reply included. "
                "Shorten it, or set truncate_prompt_tokens.",
                "prompt",
                "context_length_exceeded",
            )
        if not len(ids):
            raise RequestError("The prompt is empty. Send at least one token.", "prompt")
        self.check_ids(ids, "prompt")
        return list(map(int, ids))

    def _encode(self, text: str, add_special_tokens: bool) -> tuple[Sequence[int], bool]:
        """The ids, and whether they are the whole text's.

        A huge text is tokenized from its end, and only until it is known to be too long.
        """
        size = WHOLE_TEXT
        while size < len(text):
            tail = self.tokenizer.encode(text[-size:], add_special_tokens)[SEAM_TOKENS:]
            if len(tail) >= self.max_model_len:
                return tail, False
            size *= 2
        return self.tokenizer.encode(text, add_special_tokens), True

    def _bad_sequences(self, words: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        """Each word as it is tokenized at the start of a line and after a space."""
        if sum(map(len, words)) > MAX_BAD_WORD_CHARACTERS:
            raise RequestError(
                f"bad_words takes at most {MAX_BAD_WORD_CHARACTERS} characters in all.", "bad_words"
            )
        sequences = set()
        for word in words:
            sequences.add(tuple(self.tokenizer.encode(word)))
            for line in (word, " " + word.lstrip()):
                sequences.add(tuple(self.tokenizer.encode_continuation(line)))
        return tuple(ids for ids in sorted(sequences) if ids and max(ids) < self.vocab_size)

    def _check_some_token_is_left(self, request: Request) -> None:
        allowed = request.params.allowed_token_ids
        banned = {sequence[-1] for sequence in request.bad_sequences}
        if request.params.min_tokens:
            banned |= request.stop_ids
        if banned.issuperset(allowed) if allowed else len(banned) >= self.vocab_size:
            raise RequestError(
                "Together, allowed_token_ids, bad_words and min_tokens leave no token to choose.",
                "allowed_token_ids",
            )
