"""Weights under `torch.nn.utils.parametrize`."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from retouch.base import private
from retouch.base.modes import evaluating
from retouch.stores.slot import Site, Slot
from retouch.stores.slots.computed import Computed, top_singular_vectors


class Parametrized(Computed):
    """Written by running `right_inverse` on a copy and checking what comes back."""

    def __init__(self, site: Site, attribute: str, chain: Any, raws: Mapping[str, Slot]) -> None:
        super().__init__(site, attribute, raws)
        self.chain = chain
        self.form = " ".join(map(_describe, chain))

    def compute(self) -> Tensor:
        """Run the chain in eval mode: spectral norm updates its vectors when training."""
        with evaluating(self.chain):
            result: Tensor = self.chain()
            return result

    def invert(self, value: Tensor, strict: bool) -> dict[str, Tensor]:
        """Assign on a copy, since `right_inverse` rebinds and aliases tensors."""
        for step in self.chain:
            if not hasattr(step, "right_inverse"):
                raise self.cannot_hold(f"{type(step).__name__} has no right_inverse")
        trial = copy.deepcopy(self.chain).eval()
        try:
            trial.right_inverse(value.clone())
        except (RuntimeError, ValueError, AssertionError) as error:
            raise self.cannot_hold(f"right_inverse raised {error!r}") from error
        for step in trial:
            if isinstance(step, private.SpectralNorm) and value.ndim > 1:
                vectors = top_singular_vectors(value, step.dim)
                for key, vector in zip(private.SPECTRAL_VECTORS, vectors, strict=True):
                    setattr(step, key, vector)
        self.check_holds(value, trial())
        return {key: tensor.detach() for key, tensor in _tensors(trial) if key in self.raws}

    def refresh(self) -> None:
        """Forget the value that `parametrize.cached()` holds."""
        private.forget_cached_parametrization(self.site.module, self.attribute)


def _describe(step: nn.Module) -> str:
    settings = vars(step).items()
    simple = {k: v for k, v in settings if isinstance(v, int | float | str) and k != "training"}
    return f"{type(step).__qualname__}{simple}"


def _tensors(chain: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from chain.named_parameters(remove_duplicate=False)
    yield from chain.named_buffers(remove_duplicate=False)


def find(site: Site, slots: Mapping[str, Slot]) -> Iterator[Slot]:
    """The parametrized weights of a module."""
    chains = private.children_of(site.module).get("parametrizations")
    if isinstance(chains, nn.ModuleDict):
        for attribute, chain in chains.items():
            prefix = f"{site.name}parametrizations.{attribute}."
            raws = {key: slots[prefix + key] for key, _ in _tensors(chain) if prefix + key in slots}
            yield Parametrized(site, attribute, chain, raws)
