"""For what a load cannot explain: the arguments that would. They are suggested, never applied."""

import difflib
from collections.abc import Mapping, Sequence

from retouch.base.names import compress, fill, split_numbers
from retouch.features.adapters.base import Adapter, Transpose
from retouch.features.adapters.images import Channels, Interpolate
from retouch.features.adapters.overlap import Overlap
from retouch.features.loading.renaming import generalise
from retouch.features.loading.rules import Names, Rules
from retouch.stores.slot import Slot
from retouch.stores.values import Shape

MOST_FAMILIES = 300  # each is compared with every other

Family = tuple[tuple[str, ...], Shape]


def renames(
    leftovers: Mapping[str, Shape], missing: Mapping[str, Shape], source: Sequence[str]
) -> Rules:
    """Pair names of the same shape and layer numbers that resemble each other, best first."""
    olds, news = _families(leftovers), _families(missing)
    scored = [
        (_likeness(old[0], new[0]), old, new)
        for old in list(olds)[:MOST_FAMILIES]
        for new in list(news)[:MOST_FAMILIES]
        if sorted(old[1]) == sorted(new[1]) and len(olds[old]) == len(news[new])
    ]
    pairs: list[tuple[Names, Names]] = []
    for score, old, new in sorted(scored, key=lambda entry: -entry[0]):
        if score > 0.3 and old in olds and new in news:
            numbers = zip(sorted(olds.pop(old)), sorted(news.pop(new)), strict=True)
            pairs += [(fill(old[0], a), fill(new[0], b)) for a, b in numbers]
    return Rules(rename=generalise(pairs, source))


def _families(shapes: Mapping[str, Shape]) -> dict[Family, list[tuple[int, ...]]]:
    found: dict[Family, list[tuple[int, ...]]] = {}
    for name, shape in shapes.items():
        texts, numbers = split_numbers(name)
        found.setdefault((texts, tuple(shape)), []).append(numbers)
    return found


def _likeness(old: tuple[str, ...], new: tuple[str, ...]) -> float:
    a, b = "#".join(old)[-200:], "#".join(new)[-200:]
    same_last = a.rpartition(".")[2] == b.rpartition(".")[2]
    return difflib.SequenceMatcher(None, a, b).ratio() * (1 if same_last else 0.5)


def adapter_for(slot: Slot, old: Shape) -> Adapter | None:
    """The adapter that a difference in shape most likely calls for."""
    new = tuple(slot.value.shape)
    if len(old) != len(new):
        return None
    axes = [axis for axis in range(len(new)) if old[axis] != new[axis]]
    if len(new) == 2 and tuple(old) == new[::-1]:
        return Transpose()
    if len(new) > 3 and axes == [1] and min(old[1], new[1]) <= 4:
        return Channels()
    if (len(new) > 3 and axes[0] > 1) or (len(new) == 3 and axes == [1] and "pos" in slot.name):
        return Interpolate()
    return Overlap(crop=any(old[axis] > new[axis] for axis in axes))


def adapters(suggested: Mapping[str, Adapter]) -> Rules:
    """One rule for each pattern of names."""
    groups: dict[str, tuple[Adapter, list[str]]] = {}
    for name, adapter in suggested.items():
        groups.setdefault(repr(adapter), (adapter, []))[1].append(name)
    return Rules(
        adapt=[(p, [adapter]) for adapter, names in groups.values() for p in compress(names)]
    )
