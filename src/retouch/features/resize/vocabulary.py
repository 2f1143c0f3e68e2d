"""What in a transformers model has the size of a vocabulary: tensors, attributes and settings.

Equal sizes prove nothing, and no model declares its per-token tensors. So its class is built again
on the meta device, with other vocabulary sizes, to see what follows them.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import nn

from retouch.base.seeding import seeded
from retouch.features.adapters.base import vocabulary_of
from retouch.stores.slot import Site, Slot
from retouch.stores.store import Listing
from retouch.stores.structure import vocabulary_sizes
from retouch.stores.values import Shape

# The nth size grows by this many times 101 + n: no sum of two is a third, and padding keeps them.
STEP = 1024


@dataclass
class Vocabulary:
    """The axes that have one entry for each token, and the attributes that count them."""

    axes: list[tuple[Slot, int]] = field(default_factory=list)
    counts: list[tuple[Any, str]] = field(default_factory=list)


class Vocabularies:
    """Those of one model, worked out when an axis of a likely size first changes."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._found: dict[Site, list[Vocabulary]] = {}

    def along(self, slot: Slot, axis: int) -> list[Vocabulary]:
        """The vocabularies that one axis of a tensor runs over."""
        size, found = slot.value.shape[axis], []
        for site in _models_around(slot.site):
            if size in vocabulary_sizes(site.module).values():
                if site not in self._found:
                    self._found[site] = _probe(site, self._listing)
                found = [v for v in self._found[site] if (slot, axis) in v.axes]
                if found:
                    break
        return found + list(self._declared(slot) if axis == 0 else ())

    def settings(self, name: str, shape: Shape) -> Iterator[tuple[Any, str, int]]:
        """The counts that change when a tensor takes this shape, with their new values."""
        slot = self._listing.all[name]
        for axis, (old, new) in enumerate(zip(slot.value.shape, shape, strict=False)):
            for vocabulary in self.along(slot, axis) if old != new else ():
                yield from ((owner, key, new) for owner, key in vocabulary.counts)

    def _declared(self, slot: Slot) -> Iterator[Vocabulary]:
        """A model of the user's own, which is not built again, still names its table and head."""
        if slot.attribute == "weight" and (found := vocabulary_of(slot)):
            size = slot.value.shape[0]
            ends = (s for s in self._listing.listed if s.site and s.site.module in found[1:])
            axes = [(s, 0) for s in ends if s.attribute == "weight" and s.value.shape[0] == size]
            config = found[0].config
            counted = getattr(config, "vocab_size", None) == size == found[1].num_embeddings
            yield Vocabulary(axes, [(config, "vocab_size")] * counted)


def _models_around(site: Site | None) -> list[Site]:
    """From the outermost inwards."""
    above = _models_around(site.parent) if site else []
    return [*above, site] if site and _stock_class(site.module) else above


def _stock_class(module: nn.Module) -> Any:
    """The model class from transformers itself; a subclass's constructor might do anything."""
    kinds = type(module).__mro__ if hasattr(module, "get_output_embeddings") else ()
    return next((k for k in kinds if k.__module__.startswith("transformers.models.")), None)


def _probe(site: Site, listing: Listing) -> list[Vocabulary]:
    model: Any = site.module
    try:
        config = copy.deepcopy(model.config)
        sizes = vocabulary_sizes(config)
        for n, ((path, key), size) in enumerate(sizes.items()):
            setattr(reduce(getattr, path, config), key, size + STEP * (101 + n))
        with torch.device("meta"), seeded(0, torch.device("cpu")):
            larger = _stock_class(model)(config)
    except Exception:  # a constructor that we do not own
        return []
    # By old size and growth. A table with rows beyond its count is none: they would have to move.
    found = {(size, STEP * (101 + n)): Vocabulary() for n, size in enumerate(sizes.values())}
    for name, tensor in larger.state_dict().items():
        slot = listing.all.get(site.name + name)
        if slot and len(slot.value.shape) == tensor.ndim:
            for axis, (old, new) in enumerate(zip(slot.value.shape, tensor.shape, strict=True)):
                if vocabulary := found.get((old, new - old)):
                    vocabulary.axes.append((slot, axis))
    modules = larger.named_modules(remove_duplicate=False)
    twins = {site.name + f"{name}.".lstrip("."): module for name, module in modules}
    for part in (part for part in listing.sites if part.name in twins):
        grown = _counts(twins[part.name])
        for (path, key), old in _counts(part.module).items():
            if vocabulary := found.get((old, grown.get((path, key), old) - old)):
                vocabulary.counts.append((reduce(getattr, path, part.module), key))
    # A count that shapes no tensor stands in for an equal one, as where a decoder shares a table.
    for (size, _), vocabulary in found.items():
        idle = (v for (n, _), v in found.items() if n == size and vocabulary.axes and not v.axes)
        vocabulary.counts += [count for other in idle for count in other.counts]
    return list(found.values())


def _counts(module: nn.Module) -> dict[tuple[tuple[str, ...], str], int]:
    """The numbers that may count tokens. torch's own layers follow their tensors instead."""
    own = {} if type(module).__module__.startswith("torch.nn.") else vars(module)
    return {((), key): n for key, n in own.items() if type(n) is int} | vocabulary_sizes(module)
