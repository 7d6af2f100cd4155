"""What the engine knows of the device: a few commands, and their results. No JAX.

Commands are plain data, so they are also all that a leading host sends to its followers.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from jaxinfer.executor.sampling_inputs import PenaltyState
from jaxinfer.scheduling.cache_layout import CacheLayout
from jaxinfer.scheduling.image_cache import ImageLayout
from jaxinfer.scheduling.plan import StepPlan
from jaxinfer_convert.update import WeightUpdate


class Forward(NamedTuple):
    """Run the model over a step's tokens. Their hidden states stay on the device."""

    plan: StepPlan


class Sample(NamedTuple):
    """Sample, score or pool some rows of the last Forward. It yields a RowResult for each."""

    rows: np.ndarray  # of sampling_inputs.ROW
    masks: dict[int, np.ndarray]  # for some rows: packed bits, set for the forbidden tokens


class SetPenalties(NamedTuple):
    slot: int
    state: PenaltyState


class CountTokens(NamedTuple):
    """Add the tokens of a step with drafts to a slot's penalties. The device counts all others."""

    slot: int
    tokens: list[int]  # the accepted draft tokens, and one more


class NewWeights(Protocol):
    def open(self) -> WeightUpdate:
        """Checks them, the first time. A refusal is a RequestError."""


class UpdateWeights(NamedTuple):
    """If any host refuses them, all raise a RequestError, and nothing has changed."""

    weights: NewWeights


class Sleep(NamedTuple):
    """Free the devices' memory. The caches are lost, and the weights go to the host."""

    discards_weights: bool  # those of the text model; a trainer may not hold a vision tower


class WakeUp(NamedTuple):
    weights: bool
    caches: bool


Command = Forward | Sample | SetPenalties | CountTokens | UpdateWeights | Sleep | WakeUp


class RowLogprobs(NamedTuple):
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # up to the row's `alternatives`, best first


class RowResult(NamedTuple):
    token: int
    is_finite: bool  # whether the logits were; if not, the rest is meaningless
    logprobs: RowLogprobs | None  # if the row asked for them
    pooled: np.ndarray | None = None  # from a model that pools, for the sequence that ends there


class Pending(Protocol):
    def done(self) -> bool: ...

    def result(self) -> list[RowResult]:
        """Waits for the device."""


@dataclass(frozen=True)
class ExecutorInfo:
    num_slots: int
    max_model_len: int
    padded_vocab: int
    cache_layout: CacheLayout
    num_blocks: int
    num_states: int = 1
    image_layout: ImageLayout | None = None


class Executor(Protocol):
    info: ExecutorInfo

    def submit(self, command: Command) -> Pending:
        """A step's commands do not wait for the device. Commands run in the order of submission."""
