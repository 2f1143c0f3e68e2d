"""The tensor that `w[name]` gives, which notices in-place operations on it."""

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from retouch.base import private
from retouch.base.callers import caller, site_of
from retouch.base.errors import RetouchValueError
from retouch.base.names import quote
from retouch.plan.collective import writing
from retouch.stores.mapping import as_tensor
from retouch.stores.memory import Memory, overlaps_itself
from retouch.stores.regions import Index, region
from retouch.views.formula import Arithmetic
from retouch.views.handles import Handle
from retouch.views.in_place import on_copies, set_item, step
from retouch.views.swaps import Action, Target, keeping, store

_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift matmul"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
STEPS = {"add_": "add", "sub_": "sub", "mul_": "mul", "div_": "div"}
STEPS |= {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__itruediv__": "div"}
_HALVES = torch.bfloat16, torch.float16
_HARMLESS = {"requires_grad_", "detach_", "share_memory_", "__set__"}
_COPYING = {"__setitem__", "copy_", "zero_", "fill_", "masked_fill_"}
_RESHAPING = {"resize_", "resize_as_", "set_", "t_", "transpose_", "squeeze_", "unsqueeze_"}
_RESHAPING |= {"as_strided_", "swapaxes_", "swapdims_"}
_FLATTENING = {"reshape", "reshape_as", "flatten", "ravel"}
_VIEW_OR_COPY = {"__getitem__", "contiguous", "to", "type", "type_as", "cpu", "cuda", *_FLATTENING}
_VIEW_OR_COPY |= {"float", "double", "half", "bfloat16", "index_select", "masked_select", "gather"}


class Guard(Tensor):
    """Views of it are guarded too; every other result is a plain tensor."""

    handle: Handle
    plain: Tensor

    @property
    def is_stand_in(self) -> bool:
        """Whether this is a copy, so that a write to its memory would be lost."""
        return not self.handle.live

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        sets_data = name == "__set__" and getattr(func.__self__, "__name__", "") == "data"
        if name in _HARMLESS and not sets_data:
            with private.without_subclass_dispatch():
                return func(*args, **kwargs)
        if any(hasattr(kind, "as_shard") for kind in types):
            return NotImplemented  # that one gathers itself, and comes back here
        if sets_data:
            args[0][...] = args[1]
            return None
        written = _guards(kwargs.get("out"))
        if name in _IN_PLACE or (name.endswith("_") and name[-2:] != "__") or kwargs.get("inplace"):
            written += _guards(args[0] if args else next(iter(kwargs.values())))
        if written:
            with writing(written[0].handle.view.store):
                if name == "__setitem__":
                    return _store_item(caller(), func, *args)
                if name == "copy_" and len(args) > 1:
                    args = (args[0], _unless_stale(args[1], args[0], ...), *args[2:])
                return _write(func, name, args, kwargs, written)
        given = _guards([*args, *kwargs.values()])
        with private.without_subclass_dispatch():
            if any(item.requires_grad for item in given):  # autograd must see the leaf itself
                return func(*args, **kwargs)
        result = func(*swap(args, _plain), **swap(kwargs, _plain))
        if name in ("numpy", "__array__") and given[0].is_stand_in:
            result.flags.writeable = False
        result = _guard_views(result, given[0].handle) if given else result
        if name in _VIEW_OR_COPY and type(result) is Tensor and isinstance(args and args[0], cls):
            return _copy_of(args[0], result, name, caller())
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == private.IS_PARAMETER:  # `nn.Parameter(w[name])` must give a real one
            vars(self).clear()
            super().__setattr__("__class__", nn.Parameter)
        else:
            super().__setattr__(name, value)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain)

    def __format__(self, spec: str) -> str:
        return format(self.plain, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.plain.clone()


def guard(tensor: Tensor, handle: Handle) -> Tensor:
    """`tensor`, which is the handle's tensor or a view of it, under guard."""
    made = tensor.as_subclass(Guard)
    made.handle, made.plain = handle, tensor
    return made


def _plain(item: Tensor) -> Tensor:
    return item.plain if isinstance(item, Guard) else item


def _guards(item: Any) -> list[Guard]:
    if isinstance(item, list | tuple):
        return [found for part in item for found in _guards(part)]
    return [item] if isinstance(item, Guard) else []


def swap(item: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """Arguments with each tensor in them replaced."""
    if type(item) in (list, tuple):
        return type(item)(swap(part, replace) for part in item)
    if type(item) is dict:
        return {key: swap(part, replace) for key, part in item.items()}
    return replace(item) if isinstance(item, Tensor) else item


def _guard_views(result: Any, handle: Handle) -> Any:
    if type(result) in (list, tuple) and result and isinstance(result[0], Tensor):
        return type(result)(_guard_views(part, handle) for part in result)
    if type(result) is Tensor and result.layout is torch.strided and result.numel():
        if result.untyped_storage().data_ptr() == handle.tensor.untyped_storage().data_ptr():
            return guard(result, handle)
    return result


def _copy_of(source: Guard, copy: Tensor, name: str, frame: FrameType) -> Tensor:
    """What an operation gives that made a copy, where users may have counted on a view."""
    handle = source.handle
    if name in _FLATTENING and copy.numel() and source.plain.is_set_to(handle.tensor):
        # Only the memory format stood in the way, so stand in for the view.
        stand_in = Handle(handle.view, handle.slot(), copy.view(handle.tensor.shape))
        return guard(copy, stand_in)
    if copy.numel() and site_of(frame).loses_result:
        made = "indexing by a list or a mask" if name == "__getitem__" else f"{name}()"
        raise RetouchValueError(
            f"nothing was written: {made} made a copy of {handle.name}, so this edit would be "
            f"lost. Assign in one step instead: w[{quote(handle.name)}][index] = value."
        )
    return copy


def _store_item(frame: FrameType, func: Any, target: Guard, key: Any, value: Any) -> None:
    handle = target.handle

    def put(new: Any) -> None:
        _write(func, "__setitem__", (target, key, new), {}, [target])

    def keep() -> Action:
        old = region(handle.name, Memory(target.plain), index := Index(swap(key, _plain)))
        if handle.is_memory_of(handle.slot()):
            return partial(put, old.load().clone())
        restore, shown = keeping(handle.view)(), old.load().clone()

        def put_back() -> None:
            restore()
            if not handle.live:  # the stand-in showed the write, and values may be views of it
                with torch.inference_mode():
                    target.plain[index.on(shown.device)] = shown

        return put_back

    store(frame, lambda: Target(keep, lambda new: put(_unless_stale(new, target, key))), value)


def _unless_stale(value: Any, target: Tensor, key: Any) -> Any:
    """Writing memory onto itself does nothing, so it must not pass for putting old values back."""
    if not (isinstance(value, Guard) and isinstance(target, Guard)) or value.handle.own_write:
        return value
    index = Index(swap(key, _plain))
    place = region(target.handle.name, Memory(target.plain), index)
    same = place.identity == Memory(value.plain).identity
    return value.handle.remembered(value.plain) if same else value


def _is_plain_number(item: object) -> bool:
    return type(item) is float or (type(item) is int and abs(item) < 2**53)


def _write(func: Any, name: str, args: Any, kwargs: Any, written: list[Guard]) -> Any:
    handle = written[0].handle
    if name in _RESHAPING:
        raise RetouchValueError(
            f"nothing was written: {name} would reshape only this handle, not {handle.name}. "
            "To change a tensor's shape, use rt.resize."
        )
    if name == "__setitem__" and isinstance(args[2], Arithmetic):
        args[2].as_node()
        raise RetouchValueError(f"write a formula with w.each[{quote(handle.name)}].at[...] = ...")
    if name == "__setitem__" and isinstance(args[2], np.ndarray | list | tuple):
        args = (*args[:2], as_tensor(np.array(args[2]))[0])
    if name == "__setitem__" and handle.is_memory_of(handle.slot()):
        return set_item(handle, *swap(args, _plain))
    if name in STEPS and not kwargs and len(args) == 2 and _is_plain_number(args[1]):
        part, slot = args[0].plain, handle.slot()
        # A 16-bit snapshot must be widened first, and an expanded view is torch's to refuse.
        usual = part.dtype == torch.float32 or (slot.site and part.dtype in _HALVES)
        if usual and not overlaps_itself(part) and handle.is_memory_of(slot):
            step(handle, part, STEPS[name], args[1])
            return args[0]

    def run(copies: list[Tensor]) -> Any:
        by_id = {id(item): copy for item, copy in zip(written, copies, strict=True)}
        # Where the target was widened or moved since, operands of its old dtype go along.
        casts = {item.plain.dtype: by_id[id(item)].dtype for item in written}

        def replace(item: Tensor) -> Tensor:
            plain = _plain(item)
            return by_id.get(id(item), plain.to(casts.get(plain.dtype, plain.dtype)))

        given = swap((args, kwargs), replace)
        result = func(*given[0], **given[1])
        return next((item for item in written if by_id[id(item)] is result), result)

    return on_copies([(item.handle, item.plain) for item in written], run, name not in _COPYING)
