"""The unit of work that engines hand back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Task(NamedTuple):
    """Carries out some jobs, given by their positions."""

    jobs: Sequence[int]
    run: Callable[[], object]
    reusable: bool = False  # holds addresses only, and reads its constants afresh on each run
