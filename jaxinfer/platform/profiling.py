"""`--profile`: a JAX trace of each busy period, up to a total number of steps."""

import logging
from pathlib import Path

import jax

from jaxinfer.errors import StartupError

logger = logging.getLogger(__name__)

STEPS = 200  # in all: a trace is held in memory until it is written


class Profiler:
    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder).expanduser()
        self._steps_left = STEPS
        self._is_tracing = False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"--profile {folder}: {error.strerror}. Choose another.") from None

    def before_step(self) -> None:
        if self._steps_left and not self._is_tracing:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # the Python tracer would slow the host severalfold
            jax.profiler.start_trace(self._folder, profiler_options=options)
            self._is_tracing = True

    def after_step(self, is_busy: bool) -> None:
        if self._is_tracing:
            self._steps_left -= 1
            if not (is_busy and self._steps_left):
                jax.profiler.stop_trace()
                self._is_tracing = False
                logger.info("Wrote a trace into %s", self._folder)
