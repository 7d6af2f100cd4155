"""From a prompt and its options to a Request that the engine can always finish."""

import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral

from jaxinfer.config.pooling import PoolerConfig
from jaxinfer.config.resolved import LogprobsConfig
from jaxinfer.config.sampling_params import DEFAULT_MAX_LOGPROBS, SamplingParams
from jaxinfer.errors import RequestError
from jaxinfer.frontend import pacing
from jaxinfer.frontend.adapters import AdapterRegistry
from jaxinfer.frontend.chat.parser import ReplyLayout, Thinking
from jaxinfer.frontend.chat.renderer import Chat, ChatRenderer, Rendered
from jaxinfer.frontend.chat.tools import ToolConfig
from jaxinfer.frontend.defaults import RequestDefaults
from jaxinfer.frontend.grammar.compiler import Grammar, GrammarCompiler
from jaxinfer.frontend.grammar.reply import reply_grammar
from jaxinfer.frontend.request import TOKEN_BYTES, Reasoning, Request
from jaxinfer.frontend.stop_strings import StopStrings
from jaxinfer.frontend.token_mask import TokenMask
from jaxinfer.frontend.tokenizers.base import Tokenizer
from jaxinfer.frontend.tokenizers.detokenizer import decode
from jaxinfer.platform import host
from jaxinfer.scheduling.sequence import Adapter

# Texts up to this many bytes are always tokenized whole, so their counts are exact.
WHOLE_TEXT = 1 << 19
# A tokenizer takes some 350 bytes for each token, so longer texts go one at a time.
LONG_TEXT = 1 << 18
# The tokens at a cut may differ from the whole text's, so this many are dropped.
SEAM_TOKENS = 64
MAX_BAD_WORD_CHARACTERS = 1 << 16
MAX_SALT_CHARACTERS = 1 << 14
TAIL_TOKENS = 32  # enough of a prompt's end to see whether it has opened the reasoning


@dataclass
class InputProcessor:
    """Thread-safe."""

    tokenizer: Tokenizer
    renderer: ChatRenderer
    vocab_size: int  # the ids that both the tokenizer and the model know
    max_model_len: int
    eos_ids: frozenset[int]
    defaults: RequestDefaults
    takes_priorities: bool = False
    logprobs: LogprobsConfig = LogprobsConfig()
    adapters: AdapterRegistry = field(default_factory=AdapterRegistry)
    pooler: PoolerConfig | None = None  # of a model that embeds or scores, and does not generate

    def __post_init__(self) -> None:
        self._compiler = GrammarCompiler(self.tokenizer, self.vocab_size, self.eos_ids)
        self._long_texts = pacing.Lane(1)

    def request(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        add_special_tokens: bool = True,
        salt: str = "",
        format_param: str = "structured_outputs",
        priority: int = 0,
        adapter: Adapter | None = None,
    ) -> Request:
        """`format_param` is the client's name for the response format, for error messages."""
        options = add_special_tokens, salt, format_param, priority, adapter
        return self.requests([prompt], params, *options)[0]

    def requests(
        self,
        prompts: Iterable[str | Sequence[int]],
        params: SamplingParams,
        add_special_tokens: bool = True,
        salt: str = "",
        format_param: str = "structured_outputs",
        priority: int = 0,
        adapter: Adapter | None = None,
    ) -> list[Request]:
        """What the options need is prepared once, and shared."""
        self._require_generation()
        shared: dict[Thinking | None, Request] = {}
        requests = []
        for prompt in prompts:
            pacing.checkpoint()
            ids = self._prompt_ids(prompt, params, add_special_tokens)
            pacing.memory_holder()(TOKEN_BYTES * len(ids))
            # A completion is plain text, unless a budget says that it has reasoning.
            thinking = None if _budget(params) is None else self._thinking_after(ids)
            if thinking not in shared:
                layout = ReplyLayout(thinking)
                grammar = self._grammar(layout, None, params, format_param)
                shared[thinking] = self._prepared(params, layout, grammar, salt, priority, adapter)
            requests.append(self._with_prompt(shared[thinking], ids))
        return requests

    def chat_request(
        self,
        chat: Chat,
        params: SamplingParams,
        salt: str = "",
        format_param: str = "structured_outputs",
        priority: int = 0,
        adapter: Adapter | None = None,
    ) -> tuple[Request, Rendered]:
        """The cheap checks come first: no image is decoded for a request that is refused."""
        self._require_generation()
        prompt: str | Sequence[int]
        prompt, add_special_tokens, images, layout = rendered = self.renderer.render(chat)
        pacing.checkpoint()
        multimodal = self.renderer.multimodal
        if multimodal and images:
            text, runs = multimodal.collapsed(rendered.text)
            prompt, whole = self.encode(text, add_special_tokens)
            if whole:  # otherwise the text alone is far too long, which is refused below
                total = len(prompt) + sum(runs) - len(runs)
                multimodal.check_fit(images, total, self.max_model_len)
                prompt = multimodal.with_runs(prompt, runs)
            if params.truncate_prompt_tokens:
                raise RequestError(
                    "truncate_prompt_tokens could cut an image. Leave it out.",
                    "truncate_prompt_tokens",
                )
        ids = self._prompt_ids(prompt, params, add_special_tokens)
        grammar = self._grammar(layout, chat.tool_config, params, format_param)
        request = self._with_prompt(
            self._prepared(params, layout, grammar, salt, priority, adapter), ids
        )
        if multimodal and images:
            request = replace(request, tiles=multimodal.tiles(images, ids))
        return request, rendered

    def without_prompt(
        self, params: SamplingParams, salt: str, priority: int, adapter: Adapter | None
    ) -> Request:
        return self._prepared(params, ReplyLayout(None), None, salt, priority, adapter)

    def _require_generation(self) -> None:
        if self.pooler:
            use = "/v1/score or /v1/rerank" if self.pooler.scores else "/v1/embeddings"
            raise RequestError(
                f"This model {'scores' if self.pooler.scores else 'embeds'} texts, and does not "
                f"generate. Use {use}.",
                "model",
                "unsupported_route",
            )

    def _thinking_after(self, ids: list[int]) -> Thinking | None:
        chat_format, tail = self.renderer.chat_format, decode(self.tokenizer, ids[-TAIL_TOKENS:])
        return chat_format.thinking_after(tail) if chat_format else None

    def _grammar(
        self, layout: ReplyLayout, tools: ToolConfig | None, params: SamplingParams, param: str
    ) -> Grammar | None:
        builder = reply_grammar(self.tokenizer, layout, tools, params.structured_outputs, param)
        return self._compiler.compile(builder, layout) if builder else None

    def _prepared(
        self,
        params: SamplingParams,
        layout: ReplyLayout,
        grammar: Grammar | None,
        salt: str,
        priority: int,
        adapter: Adapter | None,
    ) -> Request:
        """All of a request but its prompt."""
        params = replace(params)  # a checked copy, which the caller cannot change later
        params.logprobs = self._alternatives(params.logprobs, "logprobs")
        params.prompt_logprobs = self._alternatives(params.prompt_logprobs, "prompt_logprobs")
        if params.candidates > params.n and not self.logprobs.is_normalized:
            raise RequestError(
                "best_of ranks replies by logprobs, and --logprobs-mode gives logits. Use n.",
                "best_of",
            )
        if len(salt) > MAX_SALT_CHARACTERS:
            message = f"cache_salt takes at most {MAX_SALT_CHARACTERS:,} characters."
            raise RequestError(message, "cache_salt")
        if priority and not self.takes_priorities:
            raise RequestError(
                "priority needs an engine started with --scheduling-policy priority. "
                "Start it so, or leave priority out.",
                "priority",
                "unsupported_parameter",
            )
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.check_ids(getattr(params, name) or (), name)
        stop_ids = frozenset(params.stop_token_ids or ())
        stop_ids = stop_ids if params.ignore_eos else stop_ids | self.eos_ids
        if params.use_beam_search:
            self._check_beams(params.beam_width, len(stop_ids), grammar)
        reasoning, controls = self._reasoning(params, layout.thinking), self.tokenizer.control_ids
        return Request(
            prompt_ids=[],
            params=params,
            max_tokens=0,
            stop_ids=stop_ids,
            stops=StopStrings(
                params.stop or (), self.tokenizer, reasoning.closing if reasoning else ""
            ),
            mask=self._mask(params, stop_ids),
            reasoning=reasoning,
            priority=priority,
            cache_salt=salt,
            grammar=grammar,
            shown_ids=frozenset(controls[text] for text in layout.markers if text in controls),
            adapter=adapter,
        )

    def _check_beams(self, width: int, num_stop_ids: int, grammar: Grammar | None) -> None:
        """Each beam needs `width` continuations that do not end it."""
        most = max(self.logprobs.most, DEFAULT_MAX_LOGPROBS)
        if most < min(width + num_stop_ids, self.vocab_size):
            problem = (
                f"A width of {width} with {num_stop_ids} stop tokens needs --max-logprobs "
                f"{width + num_stop_ids}. Raise that, or use fewer beams"
            )
        elif not self.logprobs.is_normalized:
            problem = "Beams are ranked by logprobs, and --logprobs-mode gives logits. Use n"
        elif grammar:
            problem = "Beams cannot follow the grammar that these tools need. Use n, or no tools"
        else:
            return
        raise RequestError(f"{problem}.", "use_beam_search")

    def _alternatives(self, asked: int | None, param: str) -> int | None:
        """-1 is the whole vocabulary."""
        count = self.vocab_size if asked == -1 else asked
        if count and count > self.logprobs.most:
            raise RequestError(
                f"{param} asks for {count} tokens, and the limit is {self.logprobs.most}. "
                "Ask for fewer, or raise --max-logprobs.",
                param,
            )
        return count

    def _with_prompt(self, prepared: Request, ids: list[int]) -> Request:
        params, room = prepared.params, self.max_model_len - len(ids)
        if params.min_tokens > room:
            raise RequestError(
                f"The prompt is too long for min_tokens: its {len(ids)} tokens and "
                f"{params.min_tokens} more exceed the limit of {self.max_model_len}.",
                "min_tokens",
                "context_length_exceeded",
            )
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        return replace(prepared, prompt_ids=ids, max_tokens=max_tokens)

    def _reasoning(self, params: SamplingParams, thinking: Thinking | None) -> Reasoning | None:
        if thinking is None or (_budget(params) is None and not params.stop):
            return None
        closing_ids = self.tokenizer.encode_continuation(thinking.closing)
        return Reasoning(
            thinking.opening, thinking.closing, closing_ids, _budget(params), thinking.header_end
        )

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
            self.encode(prompt, add_special_tokens) if isinstance(prompt, str) else (prompt, True)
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

    def encode(
        self, text: str, add_special_tokens: bool, keeps_end: bool = True
    ) -> tuple[Sequence[int], bool]:
        """The ids, and whether they are the whole text's.

        A huge text is tokenized from one end, and only until it is known to be too long.
        """
        pacing.memory_holder()(sys.getsizeof(text))
        size = WHOLE_TEXT * len(text) // max(_bytes_of(text), 1)  # in characters
        while size < len(text):
            ids = self.tokenize(text[-size:] if keeps_end else text[:size], add_special_tokens)
            ids = ids[SEAM_TOKENS:] if keeps_end else ids[:-SEAM_TOKENS]
            if len(ids) > self.max_model_len:
                return ids, False
            size *= 2
        return self.tokenize(text, add_special_tokens), True

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        if _bytes_of(text) <= LONG_TEXT:
            return self.tokenizer.encode(text, add_special_tokens)
        with pacing.in_lane(self._long_texts):
            ids = self.tokenizer.encode(text, add_special_tokens)
            host.trim_heap()
        return ids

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

    def _mask(self, params: SamplingParams, stop_ids: frozenset[int]) -> TokenMask | None:
        allowed, bad = params.allowed_token_ids, self._bad_sequences(params.bad_words or ())
        if not (allowed or bad or params.min_tokens):
            return None
        banned = {sequence[-1] for sequence in bad} | (stop_ids if params.min_tokens else set())
        if banned.issuperset(allowed) if allowed else len(banned) >= self.vocab_size:
            raise RequestError(
                "Together, allowed_token_ids, bad_words and min_tokens leave no token to choose.",
                "allowed_token_ids",
            )
        return TokenMask(self.vocab_size, allowed, bad, params.min_tokens, stop_ids)


def _bytes_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _budget(params: SamplingParams) -> int | None:
    return None if params.thinking_token_budget == -1 else params.thinking_token_budget
