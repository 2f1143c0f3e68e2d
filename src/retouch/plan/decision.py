"""The check that all ranks keep a trial, or none does."""

from contextlib import suppress

from torch import nn

from retouch.base import private, ranks
from retouch.base.errors import RetouchError, RetouchValueError
from retouch.base.names import brief
from retouch.stores.store import Listing, Store


class Decision:
    """Made before a trial starts, to tell at its end whether other ranks are in it too.

    They are if it is sharded. Under DDP one rank may be alone, unless the replicas have written
    or trained together since.
    """

    def __init__(self, store: Store) -> None:
        listing = Listing([])
        with suppress(RetouchError):  # it comes again as the trial starts
            listing = store.listing()
        self._groups = [*listing.replica_groups, *listing.shard_groups]
        modules = (site.module for site in listing.sites if listing.replica_groups)
        self._wrappers = [m for m in modules if isinstance(m, nn.parallel.DistributedDataParallel)]
        self._at_start = self._joint_work()

    def _joint_work(self) -> object:
        return ranks.blocks_run(self._groups), list(map(private.last_synced_pass, self._wrappers))

    def _is_joint(self) -> bool:
        return ranks.running() and self._joint_work() != self._at_start

    def abstain(self) -> None:
        """Tell the others, without waiting, that an exception undoes the trial on this rank."""
        with suppress(RuntimeError):  # the store may be gone with a rank that died
            if self._is_joint():
                ranks.poll(self._groups, "", None)

    def agree(self, keep: bool) -> None:
        """Raise if the trial would be kept on some ranks only."""
        if not self._is_joint():
            return
        heard = ranks.poll(self._groups, "ending a trial", keep)
        if heard is None and keep:
            raise RetouchValueError(
                "the trial was undone in spite of keep(): an exception ended it on another rank. "
                "Catch that exception inside the block, or raise it on every rank."
            )
        if heard and len({*heard.values()}) > 1:
            keepers = brief(f"rank {rank}" for rank, kept in heard.items() if kept)
            raise RetouchValueError(
                f"the trial was undone on every rank: only {keepers} called keep(). Decide alike "
                "on all ranks, for instance by all-reducing the score first."
            )
