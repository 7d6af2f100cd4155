"""An LLM inference engine on JAX. docs/python.md lists the public names."""

from typing import TYPE_CHECKING, Any

from jaxinfer.config.sampling_params import (
    RepetitionDetectionParams,
    SamplingParams,
    StructuredOutputsParams,
)
from jaxinfer.errors import EngineError, RequestError, StartupError
from jaxinfer_convert.errors import CheckpointError

if TYPE_CHECKING:
    from jaxinfer.api.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CheckpointError",
    "EngineError",
    "RepetitionDetectionParams",
    "RequestError",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> Any:
    if name == "LLM":  # on use, because it imports JAX
        from jaxinfer.api.llm import LLM

        return LLM
    raise AttributeError(f"module 'jaxinfer' has no attribute {name!r}")
