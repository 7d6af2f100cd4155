"""The many fields by which clients turn reasoning on or off, or limit it."""

from typing import Any, Literal

import msgspec

from jaxinfer.errors import RequestError
from jaxinfer_server import wire

_SWITCHES = "enable_thinking", "thinking"  # templates know the switch by either name


class _Thinking(msgspec.Struct):  # Anthropic's, DeepSeek's and Z.ai's
    type: Literal["enabled", "disabled", "adaptive", "between_tools", "auto"] | None = None
    budget_tokens: int | None = None
    display: str | None = None


class _Reasoning(msgspec.Struct):  # that of Responses, and OpenRouter's
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool | None = None


class ThinkingOptions(msgspec.Struct):
    enable_thinking: bool | None = None
    think: bool | str | None = None  # Ollama's: a switch or an effort
    thinking: bool | _Thinking = msgspec.field(default_factory=_Thinking)
    reasoning: bool | _Reasoning = msgspec.field(default_factory=_Reasoning)
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    thinking_budget: int | None = None
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def variables(self) -> dict[str, Any]:
        """For the template."""
        variables = {"reasoning_effort": self._effort} if self._effort else {}
        if self._is_on is not None:
            variables |= dict.fromkeys(_SWITCHES, self._is_on)
        return variables | self.chat_template_kwargs

    @property
    def budget(self) -> Any:
        """Off is also a budget of 0, because some templates have no switch."""
        budgets = {
            "thinking_token_budget": self.thinking_token_budget,
            "thinking_budget": self.thinking_budget,
            "thinking": self._thinking.budget_tokens,
            "reasoning": self._reasoning.max_tokens,
        }
        return 0 if self._is_on is False else _agreed(budgets)

    @property
    def is_shown(self) -> bool:
        is_hidden = self._reasoning.exclude or self._thinking.display == "omitted"
        return self.include_reasoning and not is_hidden

    @property
    def _effort(self) -> str | None:
        effort = self.reasoning_effort or self._reasoning.effort
        return effort or (self.think if isinstance(self.think, str) else None)

    @property
    def _is_on(self) -> Any:
        """None if no field says. A switch overrides an effort, and chat_template_kwargs both."""
        switches = {
            "enable_thinking": self.enable_thinking,
            "think": self.think if isinstance(self.think, bool) else None,
            "thinking": self._thinking.type and self._thinking.type != "disabled",
            "reasoning": self._reasoning.enabled,
        }
        is_on, kwargs = _agreed(switches), self.chat_template_kwargs
        if is_on is None and self._effort:
            is_on = self._effort != "none"
        if is_on is None:
            return None
        return next((kwargs[name] for name in _SWITCHES if name in kwargs), is_on)

    @property
    def _thinking(self) -> _Thinking:
        if isinstance(self.thinking, bool):
            return _Thinking("enabled" if self.thinking else "disabled")
        return self.thinking

    @property
    def _reasoning(self) -> _Reasoning:
        if isinstance(self.reasoning, bool):
            return _Reasoning(enabled=self.reasoning)
        return self.reasoning


def _agreed(settings: dict[str, Any]) -> Any:
    given = wire.without_nulls(settings)
    if len(set(given.values())) > 1:
        raise RequestError(f"{' and '.join(given)} disagree. Send one.", next(iter(given)))
    return next(iter(given.values()), None)
