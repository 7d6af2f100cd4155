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
        """For the template. A switch overrides an effort, and chat_template_kwargs both."""
        think, kwargs = self.think, self.chat_template_kwargs
        effort = self.reasoning_effort or self._reasoning.effort
        effort = effort or (think if isinstance(think, str) else None)
        switches = {
            "enable_thinking": self.enable_thinking,
            "think": think if isinstance(think, bool) else None,
            "thinking": self._thinking.type and self._thinking.type != "disabled",
            "reasoning": self._reasoning.enabled,
        }
        is_on = _agreed(switches)
        if is_on is None and effort:
            is_on = effort != "none"
        variables = {"reasoning_effort": effort} if effort else {}
        if is_on is not None:
            is_on = next((kwargs[name] for name in _SWITCHES if name in kwargs), is_on)
            variables |= dict.fromkeys(_SWITCHES, is_on)
        return variables | kwargs

    @property
    def budget(self) -> Any:
        return _agreed(
            {
                "thinking_token_budget": self.thinking_token_budget,
                "thinking_budget": self.thinking_budget,
                "thinking": self._thinking.budget_tokens,
                "reasoning": self._reasoning.max_tokens,
            }
        )

    @property
    def is_shown(self) -> bool:
        is_hidden = self._reasoning.exclude or self._thinking.display == "omitted"
        return self.include_reasoning and not is_hidden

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
