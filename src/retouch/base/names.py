"""Tensor names as text: globs, short patterns for long lists, and near misses."""

import difflib
import fnmatch
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
_BRACES = re.compile(r"\{([^{}]*(?:,|\.\.)[^{}]*)\}")
_RANGE = re.compile(r"([0-9]{1,6})\.\.([0-9]{1,6})")
_HOLE = "\U000f0000"  # a private-use character, which survives fnmatch's escaping


@lru_cache(maxsize=512)
def glob(pattern: str) -> Callable[[str], object]:
    """A matcher for `*`, `?`, `[ab]`, `{a,b}` and `{0..3}`. A leading `*.` may match nothing."""
    choices = [_choices(text) for text in _BRACES.findall(pattern)]
    holed = _BRACES.sub(_HOLE, pattern)
    forms = [holed, holed[2:]] if holed.startswith("*.") else [holed]

    def translate(form: str) -> str:
        rest = iter(choices)
        return re.sub(_HOLE, lambda hole: next(rest, hole[0]), fnmatch.translate(form))

    return re.compile("|".join(map(translate, forms))).match


def _choices(text: str) -> str:
    options: list[str] = []
    for part in text.split(","):
        span = _RANGE.fullmatch(part.strip())
        options += map(str, range(int(span[1]), int(span[2]) + 1)) if span else [part.strip()]
    # Longest first: fnmatch's atomic groups do not backtrack from "1" to "10".
    return f"(?:{'|'.join(map(re.escape, sorted(options, key=len, reverse=True)))})"


def split_numbers(name: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """`h.3.weight` as the text around its layer numbers, and those numbers."""
    parts = _NUMBER.split(name)
    return tuple(parts[::2]), tuple(map(int, parts[1::2]))


def fill(texts: Sequence[str], holes: Iterable[object]) -> str:
    """The inverse of `split_numbers`."""
    return texts[0] + "".join(f"{hole}{text}" for hole, text in zip(holes, texts[1:], strict=False))


def natural(name: str) -> list[str]:
    """A sort key that puts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in name.split(".")]


def compress(names: Iterable[str]) -> list[str]:
    """Globs such as `layers.{0..23}.q.weight` that match exactly these names."""
    families: dict[tuple[str, ...], set[tuple[int, ...]]] = {}
    for name in names:
        texts, numbers = split_numbers(name)
        families.setdefault(texts, set()).add(numbers)
    return [
        fill(texts, map(_ranges, box)) for texts, found in families.items() for box in _boxes(found)
    ]


def _boxes(points: set[tuple[int, ...]]) -> list[list[list[int]]]:
    axes = [sorted(set(axis)) for axis in zip(*points, strict=True)]
    if math.prod(map(len, axes)) == len(points):
        return [axes]
    tails: dict[int, set[tuple[int, ...]]] = {}
    for point in sorted(points):
        tails.setdefault(point[0], set()).add(point[1:])
    heads: dict[frozenset[tuple[int, ...]], list[int]] = {}
    for head, tail in tails.items():
        heads.setdefault(frozenset(tail), []).append(head)
    return [[first, *box] for tail, first in heads.items() for box in _boxes(set(tail))]


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ",".join(str(a) if a == b else f"{a}..{b}" for a, b in runs)
    return text if len(numbers) == 1 else f"{{{text}}}"


def nearest(name: str, names: Iterable[str], most: int = 3) -> list[str]:
    """The names most like `name`, comparing one name per family so that huge models stay quick."""
    wanted = split_numbers(name)[1]
    families: dict[tuple[str, ...], str] = {}
    for other in names:
        texts, numbers = split_numbers(other)
        if texts not in families or numbers == wanted:
            families[texts] = other
    candidates = list(families.values())[:5000]
    return difflib.get_close_matches(name.replace("*", "")[:300], candidates, most, cutoff=0.0)


def printable(text: str) -> str:
    """Text with control characters spelled out, so that a name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quote(text: str) -> str:
    """A Python string literal, for arguments to paste."""
    return printable(json.dumps(text, ensure_ascii=False))


def as_selector(names: Iterable[str]) -> str:
    """Python source of a selector for these names."""
    patterns = compress(names)
    quoted = ", ".join(map(quote, patterns[:40])) + (", ..." if len(patterns) > 40 else "")
    return quoted if len(patterns) == 1 else f"[{quoted}]"


def brief(names: Iterable[str], most: int = 6) -> str:
    """A list of names for one line of a message."""
    patterns = compress(names)
    more = f" and {len(patterns) - most} more" if len(patterns) > most else ""
    return ", ".join(map(printable, patterns[:most])) + more or "none"


def count(number: int, noun: str) -> str:
    """`1 tensor`, `1,200 tensors`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
