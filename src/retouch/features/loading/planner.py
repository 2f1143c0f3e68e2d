"""Runs a load's steps in order: names, shapes, checks. It writes nothing."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from retouch.base import private
from retouch.base.errors import Problems, RetouchKeyError
from retouch.base.names import compress
from retouch.features.adapters.base import Adapter, Transpose
from retouch.features.loading import advice, declared, forms
from retouch.features.loading.hooks import Delegation, hooked_sites, path_within
from retouch.features.loading.matching import Matching
from retouch.features.loading.renaming import Renamer
from retouch.features.loading.report import Report, Row, Status
from retouch.features.loading.rules import Rules
from retouch.features.loading.shapes import Shaper
from retouch.features.loading.sources import Item, read_source
from retouch.plan.view import View
from retouch.stores.slot import Site, Slot
from retouch.stores.slots.refused import Absent
from retouch.stores.structure import has_extra_state
from retouch.views.selectors import Chooser
from retouch.views.weights import select

Spell = Callable[[Rules], str]  # writes advice as Python arguments, or as a rules file


class Planner:
    """After `__init__`, `values` holds what each tensor gets, and `problems` what is unexplained."""

    def __init__(self, view: View, source: Any, rules: Rules, spell: Spell) -> None:
        self.view, self.rules, self.spell = view, rules, spell
        self.model = view.store.listing()
        self.sites = self.model.sites
        whole = view.names is None
        self.delegations = [Delegation(site) for site in hooked_sites(self.sites) if whole]
        self._by_site = {id(d.site): d for d in self.delegations}
        self.source = read_source(source, rules.key, self.model, bool(self.delegations))
        self.names = list(self.source.items)
        self.problems = Problems()
        self.kept = self._kept()
        self.spare = self._spare()
        self.adapters = self._adapters()
        self.matching = self._match()
        self.shaper = Shaper(self.model, self.adapters)
        self.values: dict[str, Item] = {}
        self.misshapen: dict[str, Item] = {}
        self._shape()
        self.extra_states = self._extra_states()
        self._delegate()
        self.missing = self._missing()
        self._ignore_spare()

    def _selected(self, selector: Any) -> list[Slot]:
        """What a selector picks, with tied names, since a rule for one is a rule for all."""
        slots = select(self.view, selector).slots(self.model)
        return [tied for slot in slots for tied in self.model.ties.get(slot.name, (slot,))]

    def _kept(self) -> set[str]:
        chosen = [
            slot
            for selector in self.rules.keep
            for slot in select(self.view, selector).slots(self.model)
        ]
        self.kept_by_name = {part.name for slot in chosen for part in (slot, *slot.leaves())}
        outside = (
            []
            if self.view.names is None
            else [s for s in self.model.all.values() if not self.view.has(s)]
        )
        return self.kept_by_name | {slot.name for slot in outside}

    def _spare(self) -> set[str]:
        if not self.rules.unused:
            return set()
        slots = [Slot(name, item.value, False) for name, item in self.source.items.items()]
        for slot, item in zip(slots, self.source.items.values(), strict=True):
            slot.site = item.slot.site if item.slot else None
        extras = [Slot(name, slots[0].value, True) for name in self.source.extras if slots]
        return Chooser(slots, extras).names(self.rules.unused)

    def _adapters(self) -> dict[str, list[Adapter]]:
        return {
            slot.name: chain
            for selector, chain in self.rules.adapt
            for slot in self._selected(selector)
        }

    def _match(self) -> Matching:
        items = dict(self.source.items)
        matching = Matching(self.model, {}, self.kept)
        matching.pending = Renamer(self.rules.rename).apply(
            items, matching.unwrap, self.model, self.adapters
        )
        matching.take_exact()
        misdirected, matching.pending = matching.pending, items
        matching.take_exact()
        matching.pending = {
            **matching.pending,
            **{n: i for n, i in misdirected.items() if n not in matching.pending},
        }
        self.lost = [i for n, i in misdirected.items() if matching.pending[n] is not i]
        models = declared.outermost_models(self.sites) if matching.pending else []

        def own_conversions() -> None:
            for site in models:
                declared.convert(matching, site)

        steps: list[Callable[[], None]] = [
            matching.fix_wrappers,
            matching.fix_norm_names,
            own_conversions if len(models) == 1 else lambda: None,
            lambda: matching.fix_prefix(self.spare),
            matching.fix_wrappers,
            matching.fix_norm_names,
            own_conversions if len(models) > 1 else lambda: None,
        ]
        for step in steps:
            if matching.pending:
                step()
        forms.fix_forms(matching)
        matching.fill_peft_originals()
        for site in models:
            declared.ignore_obsolete(matching, site)
        return matching

    def _shape(self) -> None:
        slots, adapters, kept = self.model.all, self.adapters, self.kept
        for name, item in self.matching.matched.items():
            slot = slots[name]
            if name in kept or not slot.persistent:
                why = (
                    "the model's tensor is kept"
                    if slot.persistent
                    else "the model rebuilds this buffer"
                )
                self.matching.ignored.update(dict.fromkeys(item.origins, why))
                continue
            if item.value.shape != slot.value.shape or name in adapters:
                item = self.shaper.shape(slot, item)
                if item.value.shape != slot.value.shape and not self._takes_any_shape(slot):
                    self.misshapen[name] = item
                    continue
            self.values[name] = item

    def _takes_any_shape(self, slot: Slot) -> bool:
        lazy = isinstance(slot, Absent) and not slot.held.is_meta
        return lazy or (self.rules.resize and slot.name not in self.shaper.refused)

    def _extra_states(self) -> list[tuple[Site, str | None]]:
        """Each module that takes extra state, with the source's name for it."""
        found = []
        for site in self.sites if self.view.names is None else ():
            if has_extra_state(site.module) and not self.delegation_of(site):
                key = site.key + private.EXTRA_STATE
                names = [n for n in self.source.extras if self._as_matched(n) == key]
                if names or not self._keeps_all_of(site):
                    found.append((site, names[0] if names else None))
        return found

    def _keeps_all_of(self, site: Site) -> bool:
        inside = [name for name in self.model.all if name.startswith(site.name)]
        return bool(inside) and self.kept.issuperset(inside)

    def _as_matched(self, name: str) -> str:
        """The name of an entry that is no tensor, with the prefix fix that the tensors got."""
        name = self.matching.unwrap(name)
        old, new = self.matching.prefix
        return new + name[len(old) :] if name.startswith(old) else name

    def delegation_of(self, site: Site | None) -> Delegation | None:
        """The module with its own load hooks that `site` lies in."""
        while site is not None and self.delegations:
            if id(site) in self._by_site:
                return self._by_site[id(site)]
            site = site.parent
        return None

    def _delegate(self) -> None:
        """Give such modules what is theirs, and all else under their prefix, to judge themselves."""
        by_prefix = {d.site.name: d for d in self.delegations}
        for slot in self.model.all.values() if by_prefix else ():
            if (delegation := self.delegation_of(slot.site)) and slot.site and not slot.raws:
                key = f"{path_within(delegation.site, slot.site)}{slot.attribute}"
                delegation.slots[key] = slot
                if item := self.misshapen.pop(slot.name, None):
                    delegation.state[key] = _as_saved(item)
                if item := item or self.values.get(slot.name):
                    delegation.origins[key] = item.origins
        strays = [(n, self.matching.pending, n) for n in self.matching.pending]
        strays += [(self._as_matched(n), self.source.extras, n) for n in self.source.extras]
        for name, holder, key in strays if by_prefix else ():
            prefixes = ["", *(name[: n + 1] for n, c in enumerate(name) if c == ".")]
            if delegation := next((by_prefix[p] for p in prefixes if p in by_prefix), None):
                entry, own = holder.pop(key), name[len(delegation.site.name) :]
                delegation.state[own] = _as_saved(entry) if isinstance(entry, Item) else entry
                delegation.origins[own] = entry.origins if isinstance(entry, Item) else (key,)

    def _has_value(self, slot: Slot) -> bool:
        names = (self.values, self.misshapen)
        if any(
            tied.name in found
            for tied in self.model.ties.get(slot.name, (slot,))
            for found in names
        ):
            return True
        return bool(slot.raws) and all(map(self._has_value, slot.leaves()))

    def _missing(self) -> list[Slot]:
        values, kept = self.values, self.kept
        rest = [
            s
            for s in self.model.listed
            if s.name not in values and s.name not in kept and s.persistent
        ]
        return [
            s
            for s in rest
            if not (self._has_value(s) or self.may_lack(s) or self.delegation_of(s.site))
        ]

    def may_lack(self, slot: Slot) -> bool:
        """Whether a tensor need not be in the source."""
        tied = self.model.ties.get(slot.name, (slot,))
        return slot.name.endswith("num_batches_tracked") or any(t.name in self.kept for t in tied)

    def _ignore_spare(self) -> None:
        matching = self.matching
        used = (
            {item.value.identity for item in matching.matched.values()} if matching.pending else ()
        )
        for name, item in list(matching.pending.items()):
            if self.spare.issuperset(item.origins):
                matching.ignore(name, "allowed by unused=")
            elif item.value.identity in used:
                matching.ignore(name, "tied to a tensor that is loaded")

    def advise(self, text: str, rules: Rules) -> str:
        """A line of advice, with the arguments to paste."""
        lines = self.spell(rules).strip().rstrip(",").splitlines()
        lines = lines if len(lines) <= 60 else [*lines[:58], "    ...", lines[-1]]
        return f"{text}:  {lines[0]}" if len(lines) == 1 else "\n  ".join([f"{text}:", *lines])

    def find_problems(self) -> None:
        """Record everything that is unexplained, with its fix."""
        self._unmatched()
        self._wrong_shapes()
        slots = (self.model.all[name] for name in self.values)
        for name in self.shaper.doubtful(slots):
            self.problems.add(
                "that may need transposing, being square beside transposed ones",
                name,
                "",
                self._which_way,
            )
        for name in self.kept_by_name if self.model.ties else ():
            for tied in self.model.ties.get(name, ()):
                if tied.name in self.values:
                    fix = "Tied tensors are one tensor: keep all of its names, or none."
                    self.problems.add(
                        "to keep, but tied to one that is loaded", name, f"tied to {tied.name}", fix
                    )
        for site, name in self.extra_states:
            if name is None:
                fix = "Keep that module's tensors with keep=, or load a source that has its state."
                self.problems.add(
                    "missing as a module's extra state", site.key + private.EXTRA_STATE, "", fix
                )

    def _which_way(self, names: list[str]) -> str:
        patterns = compress(names)
        turn, leave = (
            Rules(adapt=[(p, chain) for p in patterns])
            for chain in ([Transpose()], list[Adapter]())
        )
        return f"{self.advise('To transpose', turn)}\n{self.advise('To load as it is', leave)}"

    def _unmatched(self) -> None:
        items = [*self.matching.pending.values(), *self.lost]
        leftovers = {name: item.value.shape for item in items for name in item.origins}
        taken = {name for _, name in self.extra_states}
        extras = [
            n for n in self.source.extras if n.endswith(private.EXTRA_STATE) and n not in taken
        ]
        sent = {
            i.origins[0]: n for n, i in self.matching.pending.items() if i.fixes[:1] == ("renamed",)
        }
        self.unexplained(
            {slot.name: slot.value.shape for slot in self.missing},
            leftovers | dict.fromkeys(set(extras) - self.spare, ()),
            sent,
        )

    def unexplained(
        self, missing: dict[str, Any], leftovers: dict[str, Any], sent: dict[str, str] | None = None
    ) -> None:
        """Record tensors that only one side has."""

        def to_keep(names: list[str]) -> str:
            return self.advise("To leave as initialised", Rules(keep=compress(names)))

        def to_drop(names: list[str]) -> str:
            lines = [self.advise("To let go unused", Rules(unused=compress(names)))]
            for old, new in self.matching.rival_prefixes[:4]:
                rule = Rules(rename=[(old + "{name}", new + "{name}")])
                lines.append(self.advise("Several prefixes fit equally. For this one", rule))
            if not self.matching.rival_prefixes:
                similar = advice.renames(leftovers, missing, self.names)
                lines += [
                    self.advise("If these similar names are the same tensors", similar)
                ] * bool(similar.rename)
            return "\n".join(lines)

        for name in missing:
            self.problems.add("missing from the source", name, "", to_keep, RetouchKeyError)
        for name in leftovers:
            detail = "renamed to no tensor of the model" if name in (sent or ()) else ""
            self.problems.add(
                "of the source with no place in the model", name, detail, to_drop, RetouchKeyError
            )

    def _wrong_shapes(self) -> None:
        def fix(names: list[str]) -> str:
            shapes = {name: self.misshapen[name].value.shape for name in names}
            likely = {
                n: a for n in names if (a := advice.adapter_for(self.model.all[n], shapes[n]))
            }
            rules = advice.adapters(likely)
            lines = [self.advise("To adapt", rules)] * bool(likely)
            return "\n".join(
                [*lines, self.advise("To leave as initialised", Rules(keep=compress(names)))]
            )

        for name, why in self.shaper.refused.items():
            self.problems.add("that the adapter cannot handle", name, why)
        for name, item in self.misshapen.items():
            if not any(
                t.name in self.shaper.refused
                for t in self.model.ties.get(name, [self.model.all[name]])
            ):
                detail = f"source {tuple(item.value.shape)}   model {tuple(self.model.all[name].value.shape)}"
                self.problems.add("with another shape", name, detail, fix)

    def report(self) -> Report:
        """The report, which holds names and sizes only."""
        ties, values = self.model.ties, self.values
        facts = [
            (slot.name, values.get(slot.name) or self._indirect(slot), slot.value.shape)
            for slot in self.model.listed
            if slot.persistent
        ]
        light = [
            (name, item and (item.origins, item.fixes), item.value.shape if item else shape)
            for name, item, shape in facts
        ]
        seconds = {name for name, group in ties.items() if group[0].name != name}
        unresolved = {name for names in self.problems.names().values() for name in names}
        adapted = {
            t.name for name in self.shaper.adapted for t in ties.get(name, ())
        } | self.shaper.adapted

        def rows() -> list[Row]:
            return list(_rows(light, seconds, unresolved, adapted))

        return Report(rows, self.matching.ignored, self.source.key)

    def _indirect(self, slot: Slot) -> Item | None:
        """The item of a tensor that is loaded under another name, in raw form or by its module."""
        for tied in self.model.ties.get(slot.name, ()):
            if tied.name in self.values:
                return Item(slot.value, self.values[tied.name].origins, (f"tied to {tied.name}",))
        raws = [self.values[raw.name] for raw in slot.leaves() if raw.name in self.values]
        if raws:
            return Item(
                slot.value, tuple(name for raw in raws for name in raw.origins), raws[0].fixes
            )
        if self.delegation_of(slot.site) and slot.name not in self.kept:
            return Item(slot.value, (), ("by the module's own hooks",))
        return None


def _rows(
    facts: Iterable[Any], seconds: set[str], unresolved: set[str], adapted: set[str]
) -> Iterator[Row]:
    for name, item, shape in facts:
        status: Status = "kept" if not item else "adapted" if name in adapted else "loaded"
        size = 0 if name in seconds else math.prod(shape)
        yield Row(name, "unresolved" if name in unresolved else status, size, *(item or ((), ())))


def _as_saved(item: Item) -> Any:
    """The tensor for `load_state_dict`; a quantized one stays quantized."""
    return item.slot.peek().detach() if item.slot and not item.slot.raws else item.value.load()
