"""Recognises quantized weights that look like ordinary tensors, so that arithmetic is refused."""

import re
from collections.abc import Iterable

from retouch.stores.store import Listing

REFUSAL = (
    "holding quantized values",
    "Arithmetic on packed integers, or on float8 without its scales, gives nonsense. Dequantize "
    "the checkpoint first, or select other tensors.",
)
_PACKED = re.compile(r"qweight|qzeros|packed|_blocks$|W_q$")
_SCALES = re.compile(r"scale|absmax|SCB|quant_state")


def owner(name: str) -> str:
    """The name without its last part."""
    return name.rpartition(".")[0]


def scaled_modules(names: Iterable[str]) -> set[str]:
    """The layers, or tensors, that have a scale among these names."""
    return {owner(name) for name in names if _SCALES.search(name)}


def quantized(listing: Listing) -> frozenset[str]:
    """The names of such tensors."""
    if "quantized" not in listing.facts:
        suspects = [
            slot
            for slot in listing.listed
            if not slot.raws
            and (slot.value.dtype.itemsize == 1 or not slot.value.dtype.is_floating_point)
            and slot.value.dtype_name not in ("bool", "complex64", "complex128")
            and len(slot.value.shape) > 1
        ]
        scaled = scaled_modules(listing.all if suspects else ())
        found = set()
        for slot in suspects:
            module, _, last = slot.name.rpartition(".")
            small_integers = slot.value.dtype_name in ("int8", "uint8") and last == "weight"
            if small_integers or _PACKED.search(last) or not scaled.isdisjoint((module, slot.name)):
                found.add(slot.name)
        listing.facts["quantized"] = frozenset(found)
    names: frozenset[str] = listing.facts["quantized"]
    return names
