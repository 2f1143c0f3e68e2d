"""Which ranks take part in a call, and the check that they were all given the same values."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from retouch.base import ranks
from retouch.base.errors import Problems, RetouchError
from retouch.engines.devices import Noted, fetch, noted
from retouch.engines.expression import Constant
from retouch.engines.noise import Stream
from retouch.engines.statistics import pieces
from retouch.formula.nodes import Noise, Program
from retouch.stores.files.extent import Extent
from retouch.stores.memory import Memory, bits, memories_in
from retouch.stores.shards import local
from retouch.stores.slot import Slot
from retouch.stores.slots.plain import slot_for
from retouch.stores.store import Store
from retouch.stores.values import Shape, Value, boxes

SAMPLE = 16  # elements of each operand that the ranks compare
ROW = 251  # elements; prime, so that it lines up with no usual shape

_ALONE = nullcontext()
_DISAGREE = (
    "for which the ranks were given different values",
    "Every rank must make the same call with the same values. Seed or broadcast random tensors, "
    "and all-reduce numbers that come from a rank's own batch.",
)


def jointly(
    stores: Iterable[Store], replicated: Iterable[Store] = ()
) -> AbstractContextManager[None]:
    """A block for all ranks that hold shards of `stores`, or DDP's copies of `replicated`."""
    if not ranks.running():
        return _ALONE
    groups = []
    with suppress(RetouchError):  # it comes again inside the block, where the others hear it
        for store in replicated:
            groups += store.listing().replica_groups
        for store in stores:
            groups += store.listing().shard_groups
    return ranks.together(groups)


def writing(target: Store, program: Program | None = None) -> AbstractContextManager[None]:
    """A block in which to write to a store."""
    return jointly(
        [target, *(ref.view.store for ref in (program.refs if program else ()))], [target]
    )


def reading(program: Program) -> AbstractContextManager[None]:
    """A block in which to compute a formula. Replicas need each other only to agree on a seed."""
    stores = [ref.view.store for ref in program.refs]
    unseeded = any(isinstance(node, Noise) and not node.explicit for node in program.everything)
    return jointly(stores, stores if unseeded else ())


def is_common(slot: Slot) -> bool:
    """Whether all ranks must agree on a tensor. DDP lets buffers differ."""
    return bool(slot.share or (slot.site and slot.site.replicas and not slot.buffer))


class Common(NamedTuple):
    """A write that all ranks make."""

    slot: Slot
    shape: Shape
    whole: Value
    own: Value  # the part of the value that this rank writes


def check_agreement(writes: Sequence[Common], problems: Problems) -> None:
    """Compare what the ranks were given: in full between replicas, and else by a sample."""
    facts = [fact for write in writes for fact in _facts(write)]
    digests: dict[tuple[str, str], int] = {}
    for (key, _), numbers in zip(facts, fetch([fact for _, fact in facts]), strict=True):
        digests[key] = zlib.crc32(repr(numbers).encode(), digests.get(key, 0))
    heard = ranks.exchange("checking a write", digests).values()
    differing = {
        name: None
        for name, part in dict.fromkeys(key for theirs in heard for key in theirs)
        if len({theirs.get((name, part)) for theirs in heard if not part or (name, part) in theirs})
        > 1
    }
    for name in differing:
        problems.add(_DISAGREE[0], name, "", _DISAGREE[1])


def _facts(write: Common) -> Iterator[tuple[tuple[str, str], Noted]]:
    """Numbers that must be equal, by name and by the part of the tensor; "" is for all ranks."""
    slot, share = write.slot, write.slot.share
    yield (slot.name, ""), list(write.shape)
    for leaf in _leaves(write.whole, slot.value):
        yield (slot.name, ""), _sample(leaf) if _has_data(leaf) else [leaf.identity]
    if share is None or share.replicated:
        # Torch keeps replicas and their gradients equal, so a training step needs no second pass.
        gradient = getattr(slot.peek(), "grad", None)
        equal = (
            local(slot.value),
            gradient is not None and local(slot_for("", gradient, False).value),
        )
        known = {value.identity for value in equal if value}
        part = repr(share.where) if share else "whole"
        for memory in memories_in(write.own):
            if memory.identity not in known:
                yield from (((slot.name, part), _checksum(x)) for x in pieces(memory))


def _checksum(x: Tensor) -> Noted:
    """Sums of rows and of columns, so that the same elements in other places differ too."""
    flat = bits(x).flatten()
    rows = flat[: len(flat) // ROW * ROW].view(-1, ROW)
    sums = torch.cat(
        [rows.sum(0, dtype=flat.dtype), rows.sum(1, dtype=flat.dtype), flat[rows.numel() :]]
    )
    return noted((sums * torch.arange(1, 2 * len(sums), 2, device=x.device)).sum())


def _has_data(value: Value) -> bool:
    return isinstance(value, Memory | Extent)


def _leaves(value: Value, own: Value) -> Iterator[Value]:
    if value is not own and isinstance(value, Memory | Extent | Constant | Stream):
        yield value
    for part in value.inputs:
        yield from _leaves(part, own)


def _sample(value: Value) -> Noted:
    return noted(bits(value.piece(next(boxes(value.shape, SAMPLE)))))
