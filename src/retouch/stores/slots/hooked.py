"""Weights that a forward pre-hook recomputes: pruning, and the older weight and spectral norms."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from retouch.base import private
from retouch.stores.slot import CannotHoldError, Site, Slot
from retouch.stores.slots.computed import Computed, top_singular_vectors
from retouch.stores.slots.refused import Refused, opaque


class Hooked(Computed):
    """The module keeps the last result as a plain attribute, which must be kept fresh."""

    suffixes: tuple[str, ...]  # of the raw tensors; the first has the weight's shape

    def __init__(self, site: Site, attribute: str, hook: Any, raws: Mapping[str, Slot]) -> None:
        super().__init__(site, attribute, raws)
        self.hook = hook
        self.form = f"{type(self).__name__} {getattr(hook, 'dim', '')}".strip()

    def run(self, module: Any) -> Tensor:
        """The hook's computation, on the module or on a stand-in."""
        raise NotImplementedError

    def compute(self) -> Tensor:
        """Run the hook on the live raw tensors."""
        return self.run(self.site.module)

    def like(self) -> Tensor:
        """The main raw tensor."""
        tensor: Tensor = getattr(self.site.module, self.attribute + self.suffixes[0])
        return tensor

    def checked(self, value: Tensor, raws: dict[str, Tensor]) -> dict[str, Tensor]:
        """`raws`, if the hook turns them into `value`."""
        stand_in = SimpleNamespace(**{self.attribute + key: raw for key, raw in raws.items()})
        self.check_holds(value, self.run(stand_in))
        return raws

    def refresh(self) -> None:
        """Some parents, such as MultiheadAttention, read the attribute and never run the hook."""
        module, like = self.site.module, self.like()
        tracked = getattr(module, self.attribute).requires_grad and not like.is_inference()
        with self.quietly(), torch.inference_mode(False), torch.set_grad_enabled(tracked):
            setattr(module, self.attribute, self.compute())


class Pruned(Hooked):
    """The mask stays, and so do the values under it."""

    suffixes = ("_orig", "_mask")

    @property
    def unmasked(self) -> Slot:
        """The `_orig` tensor."""
        return self.raws["_orig"]

    def run(self, module: Any) -> Tensor:
        """Multiply by the mask."""
        result: Tensor = self.hook.apply_mask(module)
        return result

    def invert(self, value: Tensor, strict: bool) -> dict[str, Tensor]:
        """Write the surviving entries."""
        old, mask = (self.raws[key].source().load() for key in self.suffixes)
        if strict and bool(((mask == 0) & (value != 0)).any()):
            raise CannotHoldError(
                "it is pruned, and the value is not zero under the mask; "
                f'w.each["{self.name}"] = value writes the surviving entries'
            )
        scaled = torch.where(mask == 1, value, value / mask).to(old.dtype)
        return {"_orig": torch.where(mask == 0, old, scaled)}


class WeightNormed(Hooked):
    """`torch.nn.utils.weight_norm`."""

    suffixes = ("_v", "_g")

    def run(self, module: Any) -> Tensor:
        """Scale the direction by the magnitude."""
        result: Tensor = self.hook.compute_weight(module)
        return result

    def invert(self, value: Tensor, strict: bool) -> dict[str, Tensor]:
        """Split into direction and magnitude."""
        magnitude = torch.norm_except_dim(value, 2, self.hook.dim)
        return self.checked(value, {"_v": value, "_g": magnitude})


class SpectralNormed(Hooked):
    """`torch.nn.utils.spectral_norm`."""

    suffixes = ("_orig", "_u", "_v")

    def run(self, module: Any) -> Tensor:
        """Divide by the estimated norm, without a power iteration."""
        result: Tensor = self.hook.compute_weight(module, do_power_iteration=False)
        return result

    def invert(self, value: Tensor, strict: bool) -> dict[str, Tensor]:
        """Only a value of spectral norm 1 survives."""
        u, v = top_singular_vectors(value, self.hook.dim)
        return self.checked(value, {"_orig": value, "_u": u, "_v": v})


def kind_of(hook: object) -> tuple[type[Hooked], str] | None:
    """The slot class for a hook that computes a weight, and that weight's attribute."""
    if isinstance(hook, BasePruningMethod):
        return Pruned, private.pruned_name_of(hook)
    if isinstance(hook, WeightNorm):
        return WeightNormed, hook.name
    return (SpectralNormed, hook.name) if isinstance(hook, SpectralNorm) else None


def find(site: Site, slots: Mapping[str, Slot]) -> Iterator[Slot]:
    """The weights of a module that hooks compute."""
    for hook in private.forward_pre_hooks_of(site.module).values():
        if found := kind_of(hook):
            kind, attribute = found
            name = site.name + attribute
            if all(name + suffix in slots for suffix in kind.suffixes):
                yield kind(site, attribute, hook, {s: slots[name + s] for s in kind.suffixes})
            else:
                last = getattr(site.module, attribute)
                reason = "it is computed from another computed weight; write that one's raw tensors"
                stacked = Refused(name, opaque(last), False, reason, last)
                stacked.site, stacked.attribute, stacked.hidden = site, attribute, True
                stacked.persistent = False
                yield stacked
