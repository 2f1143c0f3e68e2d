"""Port by example: find the rules by running both models, and keep them only if outputs agree."""

from collections.abc import Hashable
from typing import Any

from torch import nn

from retouch.base.errors import RetouchValueError
from retouch.base.names import compress
from retouch.features.adapters.base import Adapter, Transpose
from retouch.features.compare import compare, gap
from retouch.features.loading.execution import Execution
from retouch.features.loading.pairing import Pairing
from retouch.features.loading.renaming import generalise
from retouch.features.loading.report import Report
from retouch.features.loading.rules import Names, Rules
from retouch.features.loading.uses import Tracker, Use
from retouch.features.tracing import run
from retouch.features.trial import trial, trial_of
from retouch.plan.view import View
from retouch.stores.module import module_store
from retouch.stores.store import Listing

CERTAIN = 2e-6  # a relative gap that only rounding explains, so that no other order need be tried
_COUNTER = "num_batches_tracked"


def port(model: nn.Module, reference: nn.Module, example: Any, given: Rules) -> Report:
    """Load by the discovered rules, and undo it unless the outputs agree."""
    found, view = discover(model, reference, example, given), View(module_store(model))
    with trial_of(view) as weights:
        report = Execution(view, reference, found + given).commit()
        _check(reference, model, example)
        weights.keep()
    report.arguments = found.python()
    return report


def _check(reference: nn.Module, model: nn.Module, example: Any) -> None:
    if not (result := compare(reference, model, example)):
        raise RetouchValueError(
            f"nothing was loaded: with the best pairing of tensors, {result!r}. Check that layer "
            "against the reference: its activation, epsilon, scaling, mask and order of operations."
        )


def discover(model: nn.Module, reference: nn.Module, example: Any, given: Rules) -> Rules:
    """The rules that make `model` compute what `reference` does. Leaves both as they were."""
    if given.rename or given.adapt or given.resize or given.key is not None:
        raise RetouchValueError(
            "example= finds rename= and adapt= itself; add only keep= and unused=."
        )
    uses: list[Use] = []
    theirs = Tracker(reference, uses.append)
    expected = run(reference, example, theirs)

    def attempt(
        orders: dict[Hashable, int], check: bool = False
    ) -> tuple[tuple[float, float], Pairing]:
        pairing = Pairing(uses, orders)
        ours = Tracker(model, pairing.hear)
        with trial(model):
            error = gap(expected, run(model, example, ours))[1]
            if check:
                _check(reference, model, example)
        strangers = sum(not any(map(seen.matches, theirs.inputs)) for seen in ours.inputs)
        return (strangers, error), pairing

    score, best = attempt({})
    tried: set[Hashable] = set()
    while score[1] > CERTAIN and (kinds := [kind for kind in best.choices if kind not in tried]):
        tried.add(kinds[0])
        for order in range(1, best.choices[kinds[0]]):
            if (
                score[1] > CERTAIN
                and (other := attempt({**best.orders, kinds[0]: order}))[0] < score
            ):
                score, best = other
    if score[1] > CERTAIN:
        attempt(best.orders, check=True)
    return _rules(best, module_store(model).listing(), theirs.listing)


def _rules(pairing: Pairing, model: Listing, reference: Listing) -> Rules:
    joined: dict[tuple[str, ...], list[tuple[int, str]]] = {}
    adapt: dict[bool, list[str]] = {True: [], False: []}
    for use, parts in pairing.pairs.items():
        olds = tuple(dict.fromkeys(part.use.slot.name for part in parts))
        joined.setdefault(olds, []).append((parts[0].start, use.slot.name))
        cut_sideways = parts[0].use.turned and (len(parts) > 1 or parts[0].use.shape != use.shape)
        if use.role == "matrix" and (
            use.turned != parts[0].use.turned or cut_sideways or use.shape[0] == use.shape[1]
        ):
            adapt[use.turned != parts[0].use.turned].append(use.slot.name)
        old, new = (name.replace("running_mean", _COUNTER) for name in (olds[0], use.slot.name))
        if use.role == "mean" and old in reference.all and new in model.all and old != olds[0]:
            joined[old,] = [(0, new)]
    pairs = [
        (_side(olds), _side(tuple(name for _, name in sorted(news))))
        for olds, news in joined.items()
    ]
    filled = {model.first_name(model.all[name]) for news in joined.values() for _, name in news}
    taken = {reference.first_name(reference.all[name]) for olds in joined for name in olds}
    ran = {reference.first_name(use.slot) for use in pairing.reference}
    idle = [s for s in model.listed if s.persistent and model.first_name(s) not in filled]
    spare = [s for s in reference.listed if s.persistent and reference.first_name(s) not in taken]
    shared = {slot.name for slot in idle} & {slot.name for slot in spare}
    needs_as_is = adapt[True] or any(use.turned for use in pairing.pairs)
    chains: list[tuple[list[str], list[Adapter]]] = [
        (adapt[True], [Transpose()]),
        (adapt[False] if needs_as_is else [], []),
    ]
    return Rules(
        rename=generalise(
            [p for p in pairs if p[0] != p[1]], [s.name for s in reference.listed if s.persistent]
        ),
        adapt=[(pattern, chain) for names, chain in chains for pattern in compress(names)],
        # The outputs vouch for constants such as masks, and for what the reference never ran.
        keep=list(compress(s.name for s in idle if s.buffer and s.name not in shared)),
        unused=list(
            compress(
                s.name
                for s in spare
                if s.name not in shared and (s.buffer or reference.first_name(s) not in ran)
            )
        ),
    )


def _side(names: tuple[str, ...]) -> Names:
    return names if len(names) > 1 else names[0]
