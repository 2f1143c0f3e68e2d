"""Layers quantized by `torch.ao`, whose weights are neither parameters nor buffers."""

from collections.abc import Hashable, Iterator, Mapping

from torch import Tensor

from retouch.base import private
from retouch.stores.slot import Site, Slot
from retouch.stores.slots.refused import Refused, opaque

REASON = "its layer is quantized and packed; edit the float model, then quantize it"


class Packed(Refused):
    """An unpacked reading of a packed weight or bias."""

    site: Site

    def __init__(self, site: Site, attribute: str, tensor: Tensor) -> None:
        super().__init__(site.name + attribute, opaque(tensor), False, REASON, tensor)
        self.site, self.attribute = site, attribute

    @property
    def identity(self) -> Hashable:
        """Tied when the layer is shared."""
        return id(self.site.module), self.attribute


def is_packed(kind: type) -> bool:
    """Whether modules of this class keep their state outside parameters and buffers."""
    return kind.__module__.startswith(("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized"))


def find(site: Site, slots: Mapping[str, Slot]) -> Iterator[Slot]:
    """The packed tensors of a module."""
    module = site.module
    if not is_packed(type(module)) or site.child == private.PACKED:
        return
    if tensors := private.packed_tensors(module):
        found = dict(zip(("weight", "bias"), tensors, strict=True))
    elif hasattr(module, "get_weight"):
        found = {**module.get_weight(), **module.get_bias()}  # type: ignore[operator]
    else:
        found = {"weight": module.weight()} if hasattr(module, private.PACKED) else {}  # type: ignore[operator]
    yield from (Packed(site, key, tensor) for key, tensor in found.items() if tensor is not None)
