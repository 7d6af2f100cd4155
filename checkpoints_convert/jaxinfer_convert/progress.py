"""The phases of a start. Each is logged, and on a terminal it has a bar."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

logger = logging.getLogger(__name__)

# Phases overlap, on several threads, so they share one display.
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(),
    TaskProgressColumn(),
    TimeElapsedColumn(),
    console=Console(stderr=True, soft_wrap=True),
    transient=True,
    redirect_stdout=False,
    refresh_per_second=4,
)
_lock = threading.Lock()


@contextmanager
def phase(
    name: str, total: float | None = None, *, has_bar: bool = True
) -> Iterator[Callable[[float], None]]:
    """Yields a function that counts some of `total` as done."""
    logger.info("%s", name)
    with _lock:
        task = _bars.add_task(name, total=total, visible=has_bar)
        if has_bar and _bars.console.is_terminal:
            _bars.start()
    try:
        yield lambda amount: _bars.advance(task, amount)
    finally:
        with _lock:
            _bars.remove_task(task)
            if _bars.live.is_started and not any(each.visible for each in _bars.tasks):
                _bars.stop()


def current() -> str:
    """The phases that are under way, such as "Reading the weights (40%)"."""
    return ", ".join(
        f"{task.description} ({task.percentage:.0f}%)" if task.total else task.description
        for task in _bars.tasks
    )


def hide_bars() -> None:
    """For a quiet or JSON log, and before an abrupt exit, which would leave the cursor hidden."""
    with _lock:
        _bars.live.stop()
        _bars.disable = True
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
