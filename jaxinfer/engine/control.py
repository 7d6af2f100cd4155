"""Pause, sleep and new weights, for `LLM`, `AsyncLLM` and HTTP.

Each call waits until it is done. The state here changes only on the engine's thread.
"""

import logging
import time
from collections.abc import Callable, Collection
from numbers import Integral
from typing import Any, get_args

from jaxinfer.engine.client import EngineClient, PauseMode
from jaxinfer.engine.core import FIRST_WEIGHT_VERSION
from jaxinfer.engine.router import DataParallelRouter
from jaxinfer.errors import EngineError, RequestError
from jaxinfer.executor.interface import Command, NewWeights, Sleep, UpdateWeights, WakeUp
from jaxinfer_convert.update import Slot

logger = logging.getLogger(__name__)

TAGS = "weights", "kv_cache", "scheduling"  # what `wake_up` can restore
MAX_VERSION_CHARACTERS = 256


class EngineControl:
    def __init__(
        self,
        client: EngineClient,
        new_weights: Callable[[Any], NewWeights],
        text_slots: Callable[[], set[Slot]],
        may_sleep: bool,
        is_mirrored: bool = False,
    ) -> None:
        """With `is_mirrored`, each host has an engine, and all of them get the same calls."""
        self.client = client
        self.weight_version = FIRST_WEIGHT_VERSION
        self.is_paused = False
        self._new_weights = new_weights
        self._text_slots = text_slots
        self._may_sleep = may_sleep
        self._is_mirrored = is_mirrored
        self._updates = 0
        self._asleep: frozenset[str] = frozenset()  # of TAGS
        self._missing: frozenset[Slot] = frozenset()  # no request may run on the other weights

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    @property
    def why_halted(self) -> str | None:
        """With the cure."""
        if asleep := self._asleep:
            return f"The engine is asleep ({', '.join(sorted(asleep))}). Call wake_up first."
        if missing := self._missing:
            paths = {path for path, _ in missing}
            return (
                f"The engine lacks {len(paths)} of its parameters, such as {min(paths)}: a sleep "
                "of level 2 or a failed update has dropped them. Give them to update_weights."
            )
        return "The engine is paused. Resume it first." if self.is_paused else None

    def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        def pause(router: DataParallelRouter) -> None:
            self.is_paused = True
            if clear_cache:
                router.reset_cache()

        self._operate(pause, mode)

    def resume(self) -> None:
        self._operate(lambda _: setattr(self, "is_paused", False), "keep")

    def reset_prefix_cache(self, reset_running_requests: bool) -> None:
        self._operate(DataParallelRouter.reset_cache, "keep" if reset_running_requests else "wait")

    def sleep(self, level: int, mode: PauseMode) -> None:
        """Level 0 only stops the steps, 1 also frees the devices, and 2 also drops the weights."""
        if isinstance(level, bool) or level not in (0, 1, 2):
            raise RequestError(f"level must be 0, 1 or 2, not {level!r:.40}.", "level")
        if level and not self._may_sleep:
            raise RequestError(
                "This engine cannot sleep. Start it with --enable-sleep-mode, "
                "or in Python with enable_sleep_mode=True.",
                "level",
            )

        def sleep(router: DataParallelRouter) -> None:
            self._asleep |= set(TAGS) if level else {"scheduling"}
            if level == 2:
                self._missing |= self._text_slots()
            if level:
                router.reset_cache()
                _submit(router, Sleep(discards_weights=level == 2), Sleep(discards_weights=False))

        self._operate(sleep, mode)

    def wake_up(self, tags: Collection[str] | None) -> None:
        """Once its memory is back, the engine runs again."""
        wanted = set(TAGS if tags is None else [tags] if isinstance(tags, str) else tags)
        if unknown := wanted - set(TAGS):
            message = f"There is no tag {unknown.pop()!r:.40}. Use {' or '.join(TAGS)}."
            raise RequestError(message, "tags")
        self._operate(lambda router: self._wake_up(router, wanted), "keep")

    def _wake_up(self, router: DataParallelRouter, wanted: set[str]) -> None:
        for tag in ("weights", "kv_cache"):
            if tag in wanted & self._asleep:
                command = WakeUp(weights=tag == "weights", caches=tag == "kv_cache")
                _submit(router, command, command)
                self._asleep -= {tag}
                wanted = wanted | {"scheduling"}
        if "scheduling" in wanted and self._asleep == {"scheduling"}:
            self._asleep = frozenset()

    def update_weights(self, weights: Any, version: str | int | None, mode: PauseMode) -> str:
        """Returns the version's name: by default, the number of updates so far."""
        if version is not None and not (
            isinstance(version, str | Integral) and 0 < len(str(version)) <= MAX_VERSION_CHARACTERS
        ):
            raise RequestError(
                f"weight_version must be a number, or 1 to {MAX_VERSION_CHARACTERS} characters.",
                "weight_version",
            )
        _check_mode(mode)
        new = self._new_weights(weights)
        if not self._is_mirrored:  # there the hosts must refuse together, in the executor
            new.open()

        def update(router: DataParallelRouter) -> str:
            started = time.monotonic()
            self._wake_up(router, {"weights"})
            try:
                _submit(router, UpdateWeights(new))
            except EngineError:
                self._missing |= new.open().slots
                router.reset_cache()
                raise
            self._missing -= new.open().slots
            self._updates += 1
            self.weight_version = str(self._updates if version is None else version)
            router.reset_cache()
            for engine in router.engines:
                engine.set_weight_version(self.weight_version)
            seconds = time.monotonic() - started
            logger.info(
                "Weights of version %r are in place after %.2f s", self.weight_version, seconds
            )
            return self.weight_version

        return self._operate(update, mode)

    def _operate(self, action: Callable[[DataParallelRouter], Any], mode: PauseMode) -> Any:
        def run(router: DataParallelRouter) -> Any:
            try:
                return action(router)
            finally:
                self.client.is_halted = self.why_halted is not None

        _check_mode(mode)
        return self.client.operate(run, mode)


def _check_mode(mode: Any) -> None:
    if mode not in (modes := get_args(PauseMode)):
        raise RequestError(f"mode must be {' or '.join(modes)}, not {mode!r:.40}.", "mode")


def _submit(
    router: DataParallelRouter, command: Command, for_drafts: Command | None = None
) -> None:
    """To every replica. Unlike a step's, a failure here leaves an engine that can try again."""
    try:
        for engine in router.engines:
            engine.executor.submit(command)
            if for_drafts and engine.draft_executor:
                engine.draft_executor.submit(for_drafts)
    except RequestError:
        raise
    except Exception as error:
        logger.exception("%s failed", type(command).__name__)
        raise EngineError(
            f"{type(command).__name__} failed ({error!s:.300}). Requests wait until it has "
            "succeeded: free some memory, or mend the files, and try again."
        ) from error
