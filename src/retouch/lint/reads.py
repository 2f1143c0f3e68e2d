"""The reads of a name between two places, which rules search without going through them all."""

from __future__ import annotations

import ast
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from retouch.lint.syntax import Place, start

if TYPE_CHECKING:
    from retouch.lint.scopes import Step


@dataclass(slots=True)
class Use:
    """One read of a name."""

    node: ast.Name
    parent: ast.AST
    step: Step  # without its blocks; for asking what another name holds there
    printed: bool

    @property
    def statement(self) -> ast.stmt:
        """The statement that reads it."""
        return self.step.node


Trait = Callable[[Use], Hashable | set[str]]  # a set stands for each of its members


@dataclass
class Uses:
    """Reads in order, which are sorted by each trait only once."""

    all: list[Use] = field(default_factory=list)
    _by_trait: dict[Trait, dict[Hashable, Uses]] = field(default_factory=dict)

    def having(self, trait: Trait, value: Hashable) -> Uses:
        """Those for which `trait` gives `value`."""
        if trait not in self._by_trait:
            groups = self._by_trait[trait] = {}
            for use in self.all:
                for key in found if isinstance(found := trait(use), set) else [found]:
                    groups.setdefault(key, Uses()).all.append(use)
        return self._by_trait[trait].get(value) or Uses()


@dataclass(frozen=True)
class Reads:
    """The uses that start from `since` up to and including `until`."""

    uses: Uses
    since: Place
    until: Place

    def where(self, trait: Trait, value: Hashable = True) -> Reads:
        """Those for which `trait` gives `value`. A new function would sort them all again."""
        return replace(self, uses=self.uses.having(trait, value))

    def before(self, test: Callable[[Use], bool]) -> Reads:
        """Those before the first that passes a test, which all later ones must pass too."""
        span = self._span()
        first = bisect_left(self.uses.all, True, span.start, span.stop, key=test)
        last = start(self.uses.all[first - 1].node) if first > span.start else (0, 0)
        return replace(self, until=last)

    @property
    def first(self) -> Use | None:
        """The first, if there is any."""
        return self.uses.all[span[0]] if (span := self._span()) else None

    @property
    def last(self) -> Use | None:
        """The last, if there is any."""
        return self.uses.all[span[-1]] if (span := self._span()) else None

    def __bool__(self) -> bool:
        return bool(self._span())

    def _span(self) -> range:
        low = bisect_left(self.uses.all, self.since, key=_start)
        return range(low, bisect_right(self.uses.all, self.until, low, key=_start))


def _start(use: Use) -> Place:
    return start(use.node)
