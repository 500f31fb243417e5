"""Reports the phases of a long command on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, highlight=False, markup=False)

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def phase(self, name: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Yields a function that advances the phase's bar."""
        start = time.perf_counter()
        columns = progress.TextColumn(name), progress.BarColumn(), progress.TimeElapsedColumn()
        hidden = not self._console.is_terminal
        with progress.Progress(
            *columns, console=self._console, transient=True, disable=hidden
        ) as bar:
            task = bar.add_task(name, total=total)
            yield lambda amount: bar.advance(task, amount)
        self.note(f"{name}: {time.perf_counter() - start:.1f} s")
