"""Progress bars. A job whose output is redirected to a log reports its progress through `forwarding_callback`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
ProgressCallback = Callable[[str, float, float], None]
"""Called with `(label, completed, total)`."""

forwarding_callback: ProgressCallback | None = None
"""If set, it receives all progress updates, and no progress bar is drawn."""


@contextmanager
def open_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar with an ETA. The bar is drawn on stderr if that is a terminal."""
    if forwarding_callback is not None or not sys.stderr.isatty():
        yield forwarding_callback or (lambda *_: None)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress_bar:
        task_id = progress_bar.add_task("", visible=False)

        def update_progress(label: str, completed: float, total: float) -> None:
            progress_bar.update(task_id, description=label, completed=completed, total=total, visible=completed < total)

        yield update_progress


def track_progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` and update a progress bar every 1,000 items. Without `total`, the bar only indicates activity."""
    with open_progress_bar() as update_progress:
        for index, item in enumerate(items):
            if index % 1000 == 999:
                update_progress(f"{label}: {index + 1:,}", index, total or index + 100_000)
            yield item
        update_progress(label, 1, 1)
