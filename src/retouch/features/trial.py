"""Edits that are undone on the way out."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any
from weakref import WeakSet

from retouch.base.errors import RetouchValueError
from retouch.plan.undo import Saved
from retouch.plan.view import View
from retouch.views.weights import Weights, view_of

# What is saved right now, so that `rt.resize` can tell that it is inside a trial.
running: "WeakSet[Saved]" = WeakSet()


@contextmanager
def saved(view: View) -> Iterator[Saved]:
    """A copy to restore any number of times; an exception restores it once more."""
    copy = Saved(view)
    running.add(copy)
    try:
        yield copy
    except BaseException:
        copy.restore()
        raise
    finally:
        running.discard(copy)
        copy.release()


class TrialWeights(Weights):
    """The weights inside a trial."""

    __slots__ = ("kept",)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        object.__setattr__(self, "kept", False)

    def keep(self) -> None:
        """Commit: leave the edits in place, provided that the block ends without an exception."""
        if self.kept is None:
            raise RetouchValueError(
                "the trial is over and was undone; call keep() inside its block."
            )
        object.__setattr__(self, "kept", True)


class Trial:
    """Copies on entry and restores on exit."""

    def __init__(self, *views: View, skip_absent: bool = False) -> None:
        self._views, self._skip_absent = views, skip_absent
        self._open: list[tuple[Saved, TrialWeights]] = []

    def __enter__(self) -> TrialWeights:
        saved = Saved(*self._views, skip_absent=self._skip_absent)
        self._open.append((saved, TrialWeights(self._views[0])))
        running.add(saved)
        return self._open[-1][1]

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        saved, weights = self._open.pop()
        try:
            if kind is not None or not weights.kept:
                object.__setattr__(weights, "kept", None)
                saved.restore()
        finally:
            running.discard(saved)
            saved.release()


def trial(target: Any) -> Trial:
    """A context in which any change to a model, or to a selection, is undone bit for bit.

    It copies on entry, so it also undoes writes that bypass retouch. `w.keep()` commits.
    Gradients, optimizer state and train/eval mode are left alone.

    >>> import torch, retouch as rt
    >>> layer = torch.nn.Linear(2, 2)
    >>> before = layer.weight.clone()
    >>> with rt.trial(layer) as w:
    ...     w += rt.normal(std=0.1, seed=0)
    ...     torch.equal(layer.weight, before)
    False
    >>> torch.equal(layer.weight, before)
    True
    """
    return Trial(view_of(target))
