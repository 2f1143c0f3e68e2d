"""Puts into words what a load cannot explain, with the arguments that would settle it."""

from collections.abc import Callable, Mapping

from retouch.base import private
from retouch.base.errors import Problems, RetouchKeyError
from retouch.base.names import compress
from retouch.features.adapters.base import Transpose
from retouch.features.loading import advice
from retouch.features.loading.planner import Planner
from retouch.features.loading.rules import Rules
from retouch.plan.quantized import owner, scaled_modules
from retouch.stores.files.standins import holds_stand_in
from retouch.stores.values import Shape

Spell = Callable[[Rules], str]  # writes rules as Python arguments, or as a rules file

MOST_LINES = 60  # of one piece of advice


class Diagnosis:
    """Adds a planned load's problems to `problems`."""

    def __init__(self, planner: Planner, problems: Problems, spell: Spell) -> None:
        self.planner, self.problems, self.spell = planner, problems, spell

    def everything(self) -> None:
        """Record all that is unexplained."""
        self._names()
        self._shapes()
        self._orientations()
        self._ties()
        self._extra_states()
        self._merged_adapters()
        self._quantized()

    def _advise(self, text: str, rules: Rules) -> str:
        lines = self.spell(rules).strip().rstrip(",").splitlines()
        if len(lines) > MOST_LINES:
            lines[MOST_LINES:-1] = ["    ..."]
        return f"{text}:  {lines[0]}" if len(lines) == 1 else "\n  ".join([f"{text}:", *lines])

    def _to_keep(self, names: list[str]) -> str:
        model = self.planner.model.listed
        adapter = {slot.name for slot in model if slot.site and ".lora_" in slot.name}
        if adapter and adapter == self.planner.values.keys() and not self.planner.misshapen:
            return 'The source is a LoRA adapter. Load it into rt.weights(model).each["*.lora_*"].'
        return self._advise("To leave as initialised", Rules(keep=compress(names)))

    def _names(self) -> None:
        planner = self.planner
        items = [*planner.matching.pending.values(), *planner.matching.displaced]
        leftovers = {name: item.value.shape for item in items for name in item.origins}
        taken = {name for _, name in planner.hooks.extra_states} | planner.spare
        extras = (name for name in planner.source.extras if name.endswith(private.EXTRA_STATE))
        leftovers.update((name, ()) for name in extras if name not in taken)
        sent = {name for item in items if "renamed" in item.fixes for name in item.origins}
        self.unmatched({slot.name: slot.value.shape for slot in planner.missing()}, leftovers, sent)

    def unmatched(
        self, missing: Mapping[str, Shape], leftovers: Mapping[str, Shape], renamed: set[str]
    ) -> None:
        """Record tensors that only one side has."""

        def to_drop(names: list[str]) -> str:
            lines = [self._advise("To let go unused", Rules(unused=compress(names)))]
            if any("lora_" in name for name in names):
                lines.append("To keep what LoRA learned, first call PEFT's merge_and_unload().")
            rivals = self.planner.matching.rival_prefixes
            for old, new in rivals[:4]:
                rule = Rules(rename=[(old + "{name}", new + "{name}")])
                lines.append(self._advise("Several prefixes fit equally. For this one", rule))
            similar = advice.renames(leftovers, missing, list(self.planner.source.items))
            if similar.rename and not rivals:
                lines.append(self._advise("If these similar names are the same tensors", similar))
            return "\n".join(lines)

        for name in missing:
            self.problems.add("missing from the source", name, "", self._to_keep, RetouchKeyError)
        for name in leftovers:
            what = "of the source with no place in the model"
            detail = "renamed to no tensor of the model" if name in renamed else ""
            self.problems.add(what, name, detail, to_drop, RetouchKeyError)

    def _shapes(self) -> None:
        model, refused = self.planner.model, self.planner.shaper.refused
        shapes = {name: tuple(item.value.shape) for name, item in self.planner.misshapen.items()}

        def fix(names: list[str]) -> str:
            likely = {n: a for n in names if (a := advice.adapter_for(model.all[n], shapes[n]))}
            lines = [self._advise("To adapt", advice.adapters(likely))] if likely else []
            return "\n".join([*lines, self._to_keep(names)])

        for name, why in refused.items():
            self.problems.add("that the adapter cannot handle", name, why)
        for name, shape in shapes.items():
            if not any(tied.name in refused for tied in model.tied(model.all[name])):
                detail = f"source {shape}   model {tuple(model.all[name].value.shape)}"
                self.problems.add("with another shape", name, detail, fix)

    def _orientations(self) -> None:
        def fix(names: list[str]) -> str:
            patterns = compress(names)
            turn = self._advise("To transpose", Rules(adapt=[(p, [Transpose()]) for p in patterns]))
            leave = self._advise("To load as it is", Rules(adapt=[(p, []) for p in patterns]))
            return f"{turn}\n{leave}"

        slots = map(self.planner.model.all.__getitem__, self.planner.values)
        for name in self.planner.shaper.doubtful(slots):
            what = "that may need transposing, being square beside transposed ones"
            self.problems.add(what, name, "", fix)

    def _ties(self) -> None:
        planner = self.planner
        for name in sorted(planner.kept_by_name):
            for tied in planner.model.ties.get(name, ()):
                if tied.name in planner.values:
                    what = "to keep, but tied to one that is loaded"
                    fix = "Tied tensors are one tensor: keep all of its names, or none."
                    self.problems.add(what, name, f"tied to {tied.name}", fix)

    def _extra_states(self) -> None:
        for site, name in self.planner.hooks.extra_states:
            if name is None:
                what, name = "missing as a module's extra state", site.key + private.EXTRA_STATE
                self.problems.add(what, name, "", "Keep all of that module's tensors with keep=.")
            elif holds_stand_in(self.planner.source.extras[name]):
                what = "whose extra state holds objects of unknown classes"
                self.problems.add(what, name, "", "Reading them would run code from the file.")

    def _merged_adapters(self) -> None:
        for name, item in self.planner.values.items():
            if item.slot and item.slot.is_merged_adapter():
                fix = "They would apply twice. Call unmerge_adapter() on the source first."
                self.problems.add("of adapters that the source has merged", name, "", fix)

    def _quantized(self) -> None:
        """Codes whose scales have no place in the model would load as if they were weights."""
        planner = self.planner
        if not (unplaced := [*planner.matching.pending, *planner.matching.ignored]):
            return
        scaled = scaled_modules(unplaced)
        for name, item in planner.values.items() if scaled else ():
            ours, theirs, origin = planner.model.all[name].value, item.value, item.origins[0]
            codes = theirs.dtype.itemsize == 1 or not theirs.dtype.is_floating_point
            if codes and len(theirs.shape) > 1 and ours.dtype.is_floating_point:
                if ours.dtype.itemsize > 1 and not scaled.isdisjoint((origin, owner(origin))):
                    fix = (
                        "Without their scales these are not the weights. Dequantize the source "
                        "first, or apply the scales with a function in adapt=."
                    )
                    self.problems.add("that the source holds quantized", name, "", fix)
