"""Carries out a planned load: all of it, or none."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from retouch.base import private
from retouch.base.errors import RetouchValueError
from retouch.features.loading.planner import Planner
from retouch.features.loading.sources import Item
from retouch.features.resize.layers import Reshaping
from retouch.features.trial import Trial
from retouch.plan.overlap import Job, staged
from retouch.plan.write import Entry, Prepared, Write
from retouch.stores.files.standins import holds_stand_in
from retouch.stores.memory import empty
from retouch.stores.slot import Slot
from retouch.stores.slots.plain import Plain
from retouch.stores.slots.refused import Absent
from retouch.stores.wrappers import UNUSED


class Execution:
    """The checked write of a load, and what must happen around it."""

    def __init__(self, planner: Planner) -> None:
        self.planner, self.problems = planner, planner.problems
        planner.find_problems()
        self.fresh: dict[str, Plain] = {}  # new memory for lazy and resized tensors
        slots = planner.model.all
        entries = [
            e for name, item in planner.values.items() for e in self._entries(slots[name], item)
        ]
        self.reshaping = Reshaping(
            planner.view.store, {n: s.held for n, s in self.fresh.items()}, self.problems
        )
        self.write = Write(
            planner.view.store, planner.model, entries, self.problems, whole_floats=True
        )
        for _, name in planner.extra_states:
            if name and holds_stand_in(planner.source.extras[name]):
                fix = "Reading it would run code from the file; load it with torch.load if you trust it."
                self.problems.add(
                    "whose extra state holds objects of unknown classes", name, "", fix
                )
        self._hand_over()

    def _entries(self, slot: Slot, item: Item) -> Iterator[Entry] | tuple[Entry]:
        if type(slot) is Plain and item.value.shape == slot.value.shape and not slot.hidden:
            return (Entry(slot, item.value),)
        return self._unusual_entries(slot, item)

    def _unusual_entries(self, slot: Slot, item: Item) -> Iterator[Entry]:
        value, other = item.value, item.slot
        lazy = isinstance(slot, Absent) and not slot.held.is_meta
        if lazy or value.shape != slot.value.shape:
            name = self.planner.model.first_name(slot)
            if name not in self.fresh:
                layout = value.shape, slot.value.dtype, slot.peek().device, None
                self.fresh[name] = Plain(name, empty(layout), slot.buffer)
            yield Entry(self.fresh[name], value)
        elif (
            other and slot.raws and (other.form, other.raws.keys()) == (slot.form, slot.raws.keys())
        ):
            pairs = zip(slot.leaves(), other.leaves(), strict=True)
            yield from (Entry(raw, source.source()) for raw, source in pairs)
        elif slot.form == "Pruned" and not slot.memory:
            self.planner.values[slot.name] = item.fixed("under the model's mask")
            yield Entry(slot.raws["_orig"], value)
        elif isinstance(slot, Plain) and slot.site and slot.site.refusal is UNUSED:
            yield Entry(Plain(slot.name, slot.memory.load(), slot.buffer), value)
        elif slot.memory or slot.raws or not self.planner.delegation_of(slot.site):
            yield Entry(slot, value)

    def _hand_over(self) -> None:
        """Checked values for modules with their own hooks leave the write, and go to them."""
        planner = self.planner
        if not planner.delegations or self.problems:
            return
        jobs = {planner.model.first_name(job.slot): job for job in self.write.jobs}
        for delegation in planner.delegations:
            for key, slot in delegation.slots.items():
                if job := jobs.get(planner.model.first_name(slot)):
                    delegation.state[key] = (
                        job.value.load()
                        if job.value.shape == job.target.shape
                        else staged(job).tensor
                    )
        self.write.jobs = [
            job for job in self.write.jobs if not planner.delegation_of(job.slot.site)
        ]

    def run_hooks(self, rehearsal: bool) -> None:
        """Let such modules load themselves, or copies of themselves, and record what they say."""
        planner = self.planner
        missing, leftovers = dict[str, Any](), dict[str, Any]()
        for delegation in planner.delegations:
            try:
                absent, unexpected = delegation.run(planner.source.versions, rehearsal)
            except (RuntimeError, KeyError) as error:
                name = delegation.site.name + "*"
                self.problems.add(
                    "refused by its module's own loading code",
                    name,
                    " ".join(str(error).split())[:400],
                )
                continue
            for key in absent:
                slot = delegation.slots.get(key)
                if slot is None or not (planner.may_lack(slot) or not planner.view.has(slot)):
                    missing[slot.name if slot else delegation.site.name + key] = (
                        slot.value.shape if slot else ()
                    )
            for name in (
                name for key in unexpected for name in delegation.origins.get(key, (key,))
            ):
                if name in planner.spare:
                    planner.matching.ignored[name] = "allowed by unused="
                else:
                    leftovers[name] = ()
        planner.unexplained(missing, leftovers)

    def commit(self) -> None:
        """Write. Where other people's code takes part, a trial makes that all or nothing too."""
        planner = self.planner
        self.problems.check("loaded")
        foreign = planner.delegations or planner.extra_states
        with ExitStack() as stack:
            trial = stack.enter_context(Trial(planner.view, skip_absent=True)) if foreign else None
            self.write.commit("loaded", "loading")
            if trial is not None:
                self.run_hooks(rehearsal=False)
                self.problems.check("loaded")
                for site, name in planner.extra_states:
                    site.module.set_extra_state(planner.source.extras[str(name)])
                handed = [
                    slot for delegation in planner.delegations for slot in delegation.slots.values()
                ]
                Prepared(planner.view.store.listing(), handed, []).run()
                trial.keep()
        self.reshaping.commit()

    def state_dict(self) -> dict[str, Any]:
        """The model's state dict as the load would leave it."""
        planner, model = self.planner, self.planner.model
        self.problems.check("loaded")
        if planner.delegations:
            raise RetouchValueError(
                "the model has load hooks of its own, which only apply() can run."
            )
        jobs = {model.first_name(job.slot): job for job in self.write.jobs}
        tensors: dict[str, Tensor] = {}
        state: dict[str, Any] = {}
        for slot in (
            leaf for top in model.all.values() if not top.parent_name for leaf in top.saved_as()
        ):
            if slot.persistent:
                name = model.first_name(slot)
                if name not in tensors:
                    tensors[name] = staged(
                        jobs.get(name) or Job(slot, slot.value, slot.source())
                    ).tensor
                state[slot.key] = tensors[name]
        extras = {
            s.key + private.EXTRA_STATE: planner.source.extras[str(n)]
            for s, n in planner.extra_states
        }
        return state | extras
