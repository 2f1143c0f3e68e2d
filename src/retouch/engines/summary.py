"""The range, zeros and histogram of a value."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from threading import get_ident

import numpy as np
import torch
from torch import Tensor

from retouch.engines.statistics import pieces, wide
from retouch.engines.threads import each
from retouch.stores.memory import bits
from retouch.stores.values import Box, Value, boxes

Counted = tuple[Tensor, Tensor | None]  # numbers, and how often each occurs if not once


@dataclass(frozen=True)
class Summary:
    """The range and histogram cover the finite elements; complex ones count by magnitude."""

    min: float
    max: float
    sparsity: float
    nans: int
    infinities: int
    histogram: list[int]


def summarise(value: Value, bins: int = 12) -> Summary:
    """Describe the elements, in two passes over them or over their tally."""
    tally = _tally(value.ready()) if value.dtype.itemsize == 2 and value.numel > 1 << 16 else None

    def reals() -> Iterator[Counted]:
        for x, times in [tally] if tally else ((x, None) for x in pieces(value)):
            narrow = x.dtype in (torch.float32, torch.bfloat16, torch.float16)
            yield x.float() if narrow else wide(x).abs() if x.is_complex() else wide(x), times

    low, high, nonzero, nans, infinities = math.inf, -math.inf, 0, 0, 0
    for x, times in reals():
        nonzero += _count(x, times)
        ends = [end.item() for end in x.aminmax()]
        if not all(map(math.isfinite, ends)):
            nans, infinities = (
                nans + _count(x.isnan(), times),
                infinities + _count(x.isinf(), times),
            )
            ends = [end.item() for end in x[x.isfinite()].aminmax()] if x.isfinite().any() else []
        low, high = min([low, *ends]), max([high, *ends])
    counts = torch.zeros(bins, dtype=torch.float64, device="cpu")
    if low == high:
        counts[bins // 2] = value.numel - nans - infinities
    scale = max(abs(low), abs(high))  # the range of a mask's values would overflow float32
    for x, times in reals() if low < high else ():
        finite = x.isfinite() if nans or infinities else ...
        scaled, start, stop = x[finite].double() / scale, low / scale, high / scale
        if times is None:
            counts += torch.histc(scaled, bins, start, stop).cpu()
        else:
            places = ((scaled - start) * bins / (stop - start)).long().clamp(max=bins - 1)
            counts.index_add_(0, places, times[finite].double())
    low, high = (low, high) if low <= high else (math.nan, math.nan)
    sparsity = (value.numel - nonzero) / max(value.numel, 1)
    return Summary(low, high, sparsity, nans, infinities, counts.long().tolist())


def _count(x: Tensor, times: Tensor | None) -> int:
    """The elements that are not zero."""
    return int(x.count_nonzero() if times is None else times[x != 0].sum())


def _tally(value: Value) -> Counted:
    """A 16-bit dtype has few values, and counting each takes one quick pass."""
    totals: dict[int, np.ndarray] = {}  # one for each thread

    def count(box: Box) -> None:
        patterns = bits(value.piece(box)).cpu().numpy().view(np.uint16).ravel()
        found = np.bincount(patterns, minlength=1 << 16)
        totals[get_ident()] = found + totals.get(get_ident(), 0)

    each(count, list(boxes(value.shape)))
    times = np.sum(list(totals.values()), 0)
    present = times.nonzero()[0]
    return torch.from_numpy(present.astype(np.uint16)).view(value.dtype), torch.from_numpy(
        times[present]
    )
