"""The adapter that copies the region two shapes share."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from retouch.base.errors import RetouchValueError
from retouch.features.adapters.base import Adapter, AdaptError, Spot, vocabulary_of
from retouch.features.adapters.blocks import Blocks, blocks_of
from retouch.stores.memory import empty
from retouch.stores.values import Lazy, Shape, Value

Fill = Literal["auto", "keep", "zero", "mean"]


class Overlap(Adapter):
    """Copy the region that source and target share.

    `fill` sets the rest: "keep" the model's values, "zero", or the "mean" along each axis that
    grows. "auto" is the mean row for embedding tables and heads tied to them, and else "keep".
    `blocks={axis: n}` or `{axis: (3, heads)}` grows each block of a fused axis separately; write
    `(old, new)` for a count that changes. Dropping values needs `crop=True`.
    """

    def __init__(
        self, fill: Fill = "auto", blocks: Mapping[int, Any] | None = None, crop: bool = False
    ) -> None:
        if fill not in ("auto", "keep", "zero", "mean"):
            raise RetouchValueError(f'fill is "auto", "keep", "zero" or "mean", not {fill!r}.')
        if blocks is not None and not (
            isinstance(blocks, Mapping)
            and all(isinstance(a, int) and _is_counts(c) for a, c in blocks.items())
        ):
            raise RetouchValueError(
                f"blocks maps axes to counts, as in {{0: (3, 12)}}, not {blocks!r}."
            )
        self.fill, self.blocks, self.crop = fill, blocks, crop

    def adapt(self, source: Value, spot: Spot) -> Value:
        """Check that the shapes can overlap, and plan the copy."""
        target = spot.target
        if source.shape == target.shape and not self.blocks:
            return source
        placement = self.placement(source.shape, spot)
        if placement.old == placement.new:
            return source
        fill = self.fill_for(source.shape, spot)
        dtype = source.dtype if fill == "zero" else _wider(source.dtype, target.dtype)

        def compute() -> Tensor:
            values = source.load().to(target.device, dtype)
            kept = (
                target.load()
                if fill in ("keep", "rows")
                else values.new_zeros(()).expand(target.shape)
            )
            return placement.place(values, kept.to(dtype), fill)

        return Lazy(target.shape, dtype, compute, [source])

    def placement(self, old: Shape, spot: Spot) -> "Placement":
        """Where the old elements go."""
        if len(old) != len(spot.target.shape):
            raise AdaptError("overlap needs the same number of axes on both sides")
        placement = Placement(old, spot.target.shape, blocks_of(spot, old, self.blocks))
        if not self.crop and any(a > b for a, b in zip(placement.old, placement.new, strict=True)):
            raise AdaptError("values would be dropped; to allow that, say overlap(crop=True)")
        return placement

    def fill_for(self, old: Shape, spot: Spot) -> str:
        """The fill for one tensor; "rows" is the mean for new rows and "keep" for new columns."""
        if self.fill != "auto" or not old or old[0] >= spot.target.shape[0]:
            return self.fill.replace("auto", "keep")
        if spot.slot.owner_type is None and len(old) == 2:
            raise AdaptError(
                'with no module to tell by, new rows need a fill: overlap(fill="mean") for an '
                'embedding or its head, else "keep" or "zero"'
            )
        return "rows" if is_table(spot) else "keep"


def _is_counts(spec: Any, depth: int = 0) -> bool:
    if isinstance(spec, list | tuple) and (depth == 0 or (depth == 1 and len(spec) == 2)):
        return all(_is_counts(part, depth + 1) for part in spec)
    return isinstance(spec, int)


def _wider(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return (
        a
        if a == b
        else torch.promote_types(
            *(torch.float32 if d.itemsize == 1 and d.is_floating_point else d for d in (a, b))
        )
    )


def is_table(spot: Spot) -> bool:
    """Whether a tensor is an embedding table, a head tied to one or on one, or such a bias."""
    if vocabulary_of(spot.slot):
        return True
    listing = spot.listing
    names = [slot.name for slot in listing.tied(spot.slot)]
    names += [name.removesuffix("bias") + "weight" for name in names if name.endswith("bias")]
    slots = [tied for n in names if (s := listing.all.get(n)) for tied in listing.tied(s)]
    return any(
        issubclass(slot.owner_type or object, nn.Embedding | nn.EmbeddingBag) for slot in slots
    )


class Placement:
    """Two shapes with their fused axes unfolded, so that the shared region is one corner."""

    def __init__(self, old: Shape, new: Shape, blocks: Blocks) -> None:
        self.shape = tuple(new)
        self.old: list[int] = []
        self.new: list[int] = []
        self.axes: list[int] = []  # the tensor's axis that each unfolded one belongs to
        for axis, sizes in enumerate(zip(old, new, strict=True)):
            counts = blocks.get(axis, ())
            for side, (unfolded, size) in enumerate(zip((self.old, self.new), sizes, strict=True)):
                outer = [pair[side] for pair in counts]
                unfolded += [*outer, size // math.prod(outer)]
            self.axes += [axis] * (len(counts) + 1)

    def carry(self, values: Tensor, fill: float) -> Tensor:
        """`values` in the new shape, with one number everywhere else."""
        return self.place(values, values.new_full((), fill).expand(self.shape))

    def place(self, values: Tensor, kept: Tensor, fill: str = "keep") -> Tensor:
        """A copy of `kept` with `values` in the shared region."""
        out = empty((self.shape, kept.dtype, kept.device, None)).copy_(kept).view(self.new)
        shared = [slice(min(pair)) for pair in zip(self.old, self.new, strict=True)]
        out[tuple(shared)] = values.reshape(self.old)[tuple(shared)]
        for n, (old, new) in enumerate(zip(self.old, self.new, strict=True)):
            if 0 < old < new and (fill == "mean" or (fill == "rows" and self.axes[n] == 0)):
                exact = torch.promote_types(out.dtype, torch.float32)
                mean = out[tuple(shared)].mean(n, keepdim=True, dtype=exact)
                out[(*shared[:n], slice(old, None), *shared[n + 1 :])] = mean.to(out.dtype)
                shared[n] = slice(None)
        return out.view(self.shape)
