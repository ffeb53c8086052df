"""Showing the progress of long work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress as Bars


class Progress:
    """Writes messages to standard error, and progress bars too if that is a terminal."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, message: str) -> None:
        """Print a line, above any bar that is showing."""
        self._console.print(message)

    @contextmanager
    def bar(self, description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Show a bar while the block runs, and yield a function that advances it by a count."""
        with Bars(console=self._console, transient=True, disable=not self._console.is_terminal) as bars:
            task = bars.add_task(description, total=total)
            yield lambda count: bars.advance(task, count)
