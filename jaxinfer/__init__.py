"""An LLM inference engine on JAX. docs/python.md lists the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxinfer.config.pooling import PoolingParams
from jaxinfer.config.sampling_params import (
    BeamSearchParams,
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from jaxinfer.errors import EngineError, RequestError, StartupError
from jaxinfer_convert.errors import CheckpointError

if TYPE_CHECKING:
    from jaxinfer.api.async_llm import AsyncLLM
    from jaxinfer.api.llm import LLM
    from jaxinfer.api.lora import LoRARequest
    from jaxinfer.api.outputs import CompletionOutput, RequestOutput
    from jaxinfer.api.prompts import TextPrompt, TokensPrompt
    from jaxinfer.api.tunix.rollout import TunixRollout as TunixRollout

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchParams",
    "CheckpointError",
    "CompletionOutput",
    "EngineError",
    "LoRARequest",
    "PoolingParams",
    "RepetitionDetectionParams",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
# By their modules in `api`, which are imported on use, because some import JAX.
_LAZY = {
    "LLM": "llm",
    "AsyncLLM": "async_llm",
    "LoRARequest": "lora",
    "CompletionOutput": "outputs",
    "RequestOutput": "outputs",
    "TextPrompt": "prompts",
    "TokensPrompt": "prompts",
    "TunixRollout": "tunix.rollout",  # not in __all__, because it needs Tunix
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"jaxinfer.api.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'jaxinfer' has no attribute {name!r}")
