"""Which ranks take part in a call, and the check that they were all given the same values."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from retouch.base import ranks
from retouch.base.errors import Problems, RetouchError
from retouch.engines.devices import Noted, fetch, noted
from retouch.engines.expression import Constant
from retouch.engines.noise import Stream
from retouch.formula.nodes import Noise, Program
from retouch.stores.files.extent import Extent
from retouch.stores.memory import Memory, bits
from retouch.stores.slot import Slot
from retouch.stores.store import Store
from retouch.stores.values import Value, boxes

SAMPLE = 16  # elements of each operand that the ranks compare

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


def check_agreement(writes: Sequence[tuple[Slot, Value, Value]], problems: Problems) -> None:
    """Compare numbers, seeds and the first elements of tensors, for each target and its value."""
    leaves = [list(_leaves(value, slot.value)) for slot, _, value in writes]
    samples = iter(fetch([_sample(leaf) for found in leaves for leaf in found if _has_data(leaf)]))
    digests: dict[str, int] = {}
    for (slot, target, _), found in zip(writes, leaves, strict=True):
        facts = [next(samples) if _has_data(leaf) else leaf.identity for leaf in found]
        text = repr((tuple(target.shape), facts)).encode()
        digests[slot.name] = zlib.crc32(text, digests.get(slot.name, 0))
    heard = ranks.exchange("checking a write", digests).values()
    for name in dict.fromkeys(name for theirs in heard for name in theirs):
        if any(theirs.get(name) != digests.get(name) for theirs in heard):
            problems.add(_DISAGREE[0], name, "", _DISAGREE[1])


def _has_data(value: Value) -> bool:
    return isinstance(value, Memory | Extent)


def _leaves(value: Value, own: Value) -> Iterator[Value]:
    if value is not own and isinstance(value, Memory | Extent | Constant | Stream):
        yield value
    for part in value.inputs:
        yield from _leaves(part, own)


def _sample(value: Value) -> Noted:
    return noted(bits(value.piece(next(boxes(value.shape, SAMPLE)))))
