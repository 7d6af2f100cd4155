"""The options of one generation, and their checks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any, Literal

from jaxinfer.config.arrays import plain, plain_seed
from jaxinfer.errors import RequestError

MAX_CHOICES = 1024
DEFAULT_MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_WORDS = 1024  # in `stop`, and in `bad_words`
MAX_WORD_LENGTH = 1024
MAX_PATTERN_SIZE = 4096
MAX_TOKEN_IDS = 1 << 19  # in a list of them; more than any vocabulary has

EarlyStopping = bool | Literal["never"]


class RequestOutputKind(Enum):
    """What each result of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # the whole reply so far
    DELTA = 1  # what it has gained
    FINAL_ONLY = 2  # the whole reply, once


@dataclass(frozen=True)
class RepetitionDetectionParams:
    """End a reply whose last `min_span` or more tokens repeat one pattern `min_count` times."""

    max_pattern_size: int = MAX_PATTERN_SIZE  # 0 turns detection off
    min_pattern_size: int = 1
    min_count: int = 4
    min_span: int = 0

    def __post_init__(self) -> None:
        name = "repetition_detection"
        _check(f"{name}.max_pattern_size", self.max_pattern_size, Integral, 0, MAX_PATTERN_SIZE)
        if self.max_pattern_size:
            largest = self.max_pattern_size
            _check(f"{name}.min_pattern_size", self.min_pattern_size, Integral, 0, largest)
            _check(f"{name}.min_count", self.min_count, Integral, 2, 1 << 16)
            _check(f"{name}.min_span", self.min_span, Integral, 0, 1 << 24)


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The format that an answer must have. Exactly one field is set."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool = False

    def __post_init__(self) -> None:
        given = [value for value in vars(self).values() if value is not None and value is not False]
        choices = self.choice
        if len(given) != 1:
            problem = f"takes exactly one of {', '.join(vars(self))}"
        elif choices is not None and (
            isinstance(choices, str) or {type(choice) for choice in choices} != {str}
        ):
            problem = "takes a list of one or more strings as its choice"
        else:
            return
        raise RequestError(f"structured_outputs {problem}.", "structured_outputs")


@dataclass
class BeamSearchParams:
    """For `LLM.beam_search`. The fields mean what they do in SamplingParams."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    early_stopping: EarlyStopping = False
    skip_special_tokens: bool = True
    allowed_token_ids: Sequence[int] | None = None

    def __post_init__(self) -> None:
        _check("beam_width", self.beam_width, Integral, 1, MAX_CHOICES)


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. docs/sampling.md describes each option."""

    n: int = 1
    best_of: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    thinking_token_budget: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    repetition_detection: RepetitionDetectionParams | bool | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = False
    truncate_prompt_tokens: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: EarlyStopping = False

    def __post_init__(self) -> None:
        self.allowed_token_ids = plain(self.allowed_token_ids)
        self.stop_token_ids = plain(self.stop_token_ids)
        for name, kind, low, high in _RANGES:
            value = (plain_seed if name == "seed" else plain)(getattr(self, name))
            setattr(self, name, value)
            if value is not None or name not in _OPTIONAL:
                _check(name, value, kind, low, high)
        if self.best_of is not None:
            _check("best_of", self.best_of, Integral, self.n, MAX_CHOICES)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens}).",
                "min_tokens",
            )
        if self.truncate_prompt_tokens == 0:
            raise RequestError(
                "truncate_prompt_tokens must be -1, or 1 or more.", "truncate_prompt_tokens"
            )
        if self.allowed_token_ids is not None and not len(self.allowed_token_ids):
            raise RequestError("allowed_token_ids must not be empty.", "allowed_token_ids")
        for name in ("allowed_token_ids", "stop_token_ids"):
            if (ids := getattr(self, name)) is not None and len(ids) > MAX_TOKEN_IDS:
                raise RequestError(f"{name} takes at most {MAX_TOKEN_IDS:,} ids.", name)
        if isinstance(self.repetition_detection, bool):
            is_on = self.repetition_detection
            self.repetition_detection = DEFAULT_DETECTION if is_on else NO_DETECTION
        if not isinstance(self.repetition_detection, RepetitionDetectionParams | None):
            raise RequestError(
                "repetition_detection must be True, False or a RepetitionDetectionParams.",
                "repetition_detection",
            )
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise RequestError(
                "structured_outputs must be a StructuredOutputsParams.", "structured_outputs"
            )
        self.stop = _words("stop", self.stop)
        if self.stop and not self.detokenize:
            raise RequestError("stop needs text. Use stop_token_ids, or detokenize=True.", "stop")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise RequestError("output_kind must be a RequestOutputKind.", "output_kind")
        self.bad_words = _words("bad_words", self.bad_words)
        if len(self.logit_bias or ()) > MAX_LOGIT_BIASES:
            raise RequestError(f"logit_bias takes at most {MAX_LOGIT_BIASES} ids.", "logit_bias")
        for bias in (self.logit_bias or {}).values():
            _check("logit_bias", bias, Real, -100, 100)
        self._check_beams()

    def _check_beams(self) -> None:
        if not (isinstance(self.early_stopping, bool) or self.early_stopping == "never"):
            raise RequestError('early_stopping must be true, false or "never".', "early_stopping")
        if self.use_beam_search and self.max_tokens == 0:
            raise RequestError("Beam search needs max_tokens of 1 or more.", "max_tokens")
        neutral = WITHOUT_EFFECT_ON_BEAMS if self.use_beam_search else _FOR_BEAMS
        for name, values in neutral.items():
            if getattr(self, name) not in values:
                problem = "cannot be used with" if self.use_beam_search else "needs"
                raise RequestError(
                    f"{name} {problem} use_beam_search. Leave it out.",
                    name,
                    "unsupported_parameter",
                )

    @property
    def beam_width(self) -> int:
        """0 without beam search."""
        return (self.best_of or self.n) if self.use_beam_search else 0

    @property
    def candidates(self) -> int:
        """How many replies the engine gives, of which `n` are returned."""
        return self.n if self.use_beam_search else self.best_of or self.n

    @property
    def scores_reply(self) -> bool:
        """Logprobs are needed to choose among candidates, even where they are not shown."""
        return self.logprobs is not None or self.candidates > self.n


# Beam search draws nothing. Clients say so with these values.
WITHOUT_EFFECT_ON_BEAMS: dict[str, tuple[Any, ...]] = {
    "temperature": (0, 1),
    "top_p": (0, 1),
    "top_k": (-1, 0, 1),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": (None, {}),
    "structured_outputs": (None,),
    "thinking_token_budget": (None, -1),
    "prompt_logprobs": (None,),
}
_FOR_BEAMS: dict[str, tuple[Any, ...]] = {"length_penalty": (1,)}
_RANGES = [
    ("n", Integral, 1, MAX_CHOICES),
    ("temperature", Real, 0, 1e6),
    ("top_p", Real, 0, 1),
    ("top_k", Integral, -1, math.inf),
    ("min_p", Real, 0, 1),
    ("seed", Integral, -(2**63), 2**64 - 1),
    ("presence_penalty", Real, -2, 2),
    ("frequency_penalty", Real, -2, 2),
    ("repetition_penalty", Real, 1e-6, 1e6),
    ("length_penalty", Real, -32, 32),
    ("max_tokens", Integral, 0, math.inf),
    ("min_tokens", Integral, 0, math.inf),
    ("thinking_token_budget", Integral, -1, math.inf),
    ("truncate_prompt_tokens", Integral, -1, math.inf),
    ("logprobs", Integral, -1, MAX_TOKEN_IDS),
    ("prompt_logprobs", Integral, -1, MAX_TOKEN_IDS),
]
_OPTIONAL = {
    "seed",
    "max_tokens",
    "thinking_token_budget",
    "truncate_prompt_tokens",
    "logprobs",
    "prompt_logprobs",
}


def _check(name: str, value: Any, kind: type[Any], low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
        what = "a whole number" if kind is Integral else "a number"
        bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} must be {what} {bounds}, not {value!r:.40}.", name)


def _words(name: str, value: str | Iterable[str] | None) -> list[str]:
    """Clients send an empty string for "none"."""
    words = [word for word in ([value] if isinstance(value, str) else value or ()) if word != ""]
    if len(words) > MAX_WORDS or not all(
        isinstance(word, str) and len(word) <= MAX_WORD_LENGTH for word in words
    ):
        raise RequestError(
            f"{name} takes at most {MAX_WORDS} strings of at most {MAX_WORD_LENGTH} characters.",
            name,
        )
    return words


DEFAULT_DETECTION = RepetitionDetectionParams(min_count=4, min_span=256)
NO_DETECTION = RepetitionDetectionParams(max_pattern_size=0)
