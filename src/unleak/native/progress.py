"""A progress bar, for a recording that takes long to read."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

_DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.1


@contextlib.contextmanager
def reading_bar(total: int, clock: Callable[[], float] = time.monotonic) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with the amount done. The bar shows only on a terminal, and leaves no trace."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task("unleak: reading the recording", total=total)
    due = clock() + _DELAY_SECONDS

    def show(done: int) -> None:
        nonlocal due
        if console.is_terminal and clock() >= due:
            due = clock() + _REFRESH_SECONDS
            with contextlib.suppress(OSError):  # the terminal may have gone
                bar.start()
                bar.update(task, completed=done, refresh=True)

    try:
        yield show
    finally:
        if bar.live.is_started:
            with contextlib.suppress(OSError):
                bar.stop()
