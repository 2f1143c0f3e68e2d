"""What pruned, normalised and parametrized weights have in common."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from retouch.base.names import brief
from retouch.base.seeding import seeded
from retouch.stores.slot import CannotHoldError, Site, Slot
from retouch.stores.values import Lazy, Value


class Computed(Slot):
    """A weight that torch computes from raw tensors before each forward pass."""

    site: Site

    def __init__(self, site: Site, attribute: str, raws: Mapping[str, Slot]) -> None:
        self.site, self.attribute, self.raws = site, attribute, raws
        self.name = site.name + attribute
        self.buffer = all(raw.buffer for raw in raws.values())

    def compute(self) -> Tensor:
        """What the next forward pass in eval mode would use. Changes nothing."""
        raise NotImplementedError

    def invert(self, value: Tensor, strict: bool) -> dict[str, Tensor]:
        """New raw tensors, by their keys in `raws`."""
        raise NotImplementedError

    def like(self) -> Tensor:
        """A tensor with the weight's shape, dtype and device."""
        return self.read()

    def read(self) -> Tensor:
        """The weight, unaffected by the caller's autograd and autocast modes."""
        with self.quietly():
            return self.compute().detach()

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """No autograd, no autocast, and the random generators left as they were."""
        device = next(iter(self.raws.values())).value.device
        autocast = torch.amp.is_autocast_available(device.type)
        with torch.no_grad(), torch.autocast(device.type if autocast else "cpu", enabled=False):
            with seeded(0, device):
                yield

    @cached_property
    def value(self) -> Value:  # type: ignore[override]
        """The weight, computed on each read."""
        like = self.like()
        return _Weight(like, self, [raw.value for raw in self.raws.values()])

    @property
    def identity(self) -> Hashable:
        """Tied when built the same way from the same tensors."""
        return self.form, *(raw.identity for raw in self.raws.values())

    def source(self) -> Value:
        """The value, once every raw tensor proves readable."""
        for raw in self.raws.values():
            raw.source()
        return self.value

    def refusal(self) -> str | None:
        """Whatever stops a raw tensor."""
        return next(filter(None, (raw.refusal() for raw in self.raws.values())), None)

    def lower(self, value: Tensor, strict: bool) -> list[tuple[Slot, Tensor]]:
        """Invert the computation."""
        with self.quietly():
            return [(self.raws[key], new) for key, new in self.invert(value, strict).items()]

    def cannot_hold(self, why: str) -> CannotHoldError:
        """The error that points to the raw tensors."""
        raws = brief(raw.name for raw in self.raws.values() if raw.buffer == self.buffer)
        return CannotHoldError(f"{why}; write {raws} instead")

    def check_holds(self, wanted: Tensor, got: Tensor) -> None:
        """Refuse a silent projection onto what the raw tensors can express."""
        eps = torch.finfo(wanted.dtype).eps
        error = (got - wanted).abs().max().item() if wanted.numel() else 0.0
        if error != error and bool(wanted.isfinite().all()):
            raise self.cannot_hold(
                "the forward pass would give NaN, as when a norm divides a slice of zeros (to "
                "silence such a slice, zero only its magnitude)"
            )
        if error and not error <= (2 if eps > 1e-4 else 256) * eps * wanted.abs().max().item():
            raise self.cannot_hold(f"the forward pass would be off by {error:.3g}")


class _Weight(Lazy):
    def __init__(self, like: Tensor, slot: Computed, inputs: Sequence[Value]) -> None:
        super().__init__(like.shape, like.dtype, slot.read, inputs)
        self._device, self._identity = like.device, slot.identity

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def identity(self) -> Hashable:
        return self._identity


def top_singular_vectors(weight: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Where spectral norm's power iteration converges; stale vectors would misjudge the scale."""
    matrix = weight.movedim(dim, 0).flatten(1)
    wide = matrix.to(torch.promote_types(weight.dtype, torch.float32)).nan_to_num()
    u, _, vh = torch.linalg.svd(wide, full_matrices=False)
    return u[:, 0].to(weight.dtype), vh[0].conj().to(weight.dtype)
