"""A progress bar on stderr that appears only on a terminal, and only once work proves long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

PATIENCE = 0.5  # seconds


@contextmanager
def progress(label: str | None, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds finished work. A label of None shows nothing."""
    if label is None or sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return
    start, done = time.monotonic(), 0.0
    show: Callable[[float], None] | None = None

    def advance(amount: float) -> None:
        nonlocal done, show
        done += amount
        if show is None and done < total and time.monotonic() - start > PATIENCE:
            show = _open_bar(stack, label, total)
        if show is not None:
            show(done)

    with ExitStack() as stack:
        yield advance


def _open_bar(stack: ExitStack, label: str, total: float) -> Callable[[float], None]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = stack.enter_context(bar).add_task(escape(label), total=total)
    return lambda done: bar.update(task, completed=done)
