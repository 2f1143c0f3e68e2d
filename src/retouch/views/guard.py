"""The tensor that `w[name]` gives: in-place operations on it go through the write path."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from retouch.base import private
from retouch.base.errors import Problems, RetouchValueError
from retouch.base.names import quote
from retouch.plan.assignment import widened
from retouch.plan.history import Watch
from retouch.plan.view import View
from retouch.plan.write import Entry, Write
from retouch.stores.memory import Memory, empty, layout_of, memories_in, span
from retouch.stores.regions import Index, region
from retouch.stores.slot import Slot
from retouch.stores.values import Value
from retouch.views.formula import Arithmetic

_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift matmul"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_HARMLESS = {"requires_grad_", "detach_", "share_memory_"}
_COPYING = {"__setitem__", "copy_", "zero_", "fill_", "masked_fill_"}
_RESHAPING = {"resize_", "resize_as_", "set_", "t_", "transpose_", "squeeze_", "unsqueeze_"}
_RESHAPING |= {"as_strided_", "swapaxes_", "swapdims_"}

_handles: dict[tuple[object, str], "weakref.WeakSet[Handle]"] = {}


class Handle:
    """What one `w[name]` and its views share."""

    def __init__(self, view: View, slot: Slot) -> None:
        self.view = View(view.store, (slot.name,), view.index)
        self.name = slot.name
        value = self.value(slot)
        self.live = isinstance(value, Memory) and slot.memory is not None
        self.tensor = value.ready().load()
        if not self.live and any(True for _ in memories_in(value)):
            self.tensor = self.tensor.clone()  # it may be a raw tensor itself
        self.watch = Watch()
        self.own_write = False  # whether the last write came through this handle
        self.before: tuple[Tensor, Watch] | None = None  # the values that an assignment replaced
        if self.live:
            key = view.origin, slot.name
            if key not in _handles:
                _handles[key] = weakref.WeakSet()
                weakref.finalize(view.store, _handles.pop, key, None)
            _handles[key].add(self)

    def slot(self) -> Slot:
        """The slot as it is now."""
        return self.view.store.find(self.name) or self.view.store.listing().get(self.name)

    def value(self, slot: Slot) -> Value:
        """The slot's value, or its region."""
        return region(slot.name, slot.source(), self.view.index)

    def wrote(self) -> None:
        """Note a write made through this handle."""
        self.watch, self.before, self.own_write = Watch(), None, True

    def is_memory_of(self, slot: Slot) -> bool:
        """Whether the tensor is still the memory that the model reads."""
        return self.live and self.value(slot).identity == Memory(self.tensor).identity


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
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":
            if _guards(args[1]) and args[1].plain.is_set_to(args[0].plain):
                return None  # the last step of `t.data *= 2`
            args[0][...] = args[1]
            return None
        if name in _HARMLESS or name == "__set__" or _is_tracked(args):
            with private.without_subclass_dispatch():
                return func(*args, **kwargs)
        written = _guards(kwargs.get("out"))
        if (
            name in _IN_PLACE
            or (name.endswith("_") and not name.endswith("__"))
            or kwargs.get("inplace")
        ):
            written += _guards(args[0] if args else next(iter(kwargs.values())))
        if written:
            return _write(func, name, args, kwargs, written)
        result = func(*_swap(args, _plain), **_swap(kwargs, _plain))
        if not (args and isinstance(args[0], Guard)):
            return result
        if name in ("numpy", "__array__") and not args[0].handle.live:
            result.flags.writeable = False
        return _guard_views(result, args[0].handle)

    def __repr__(self, **options: Any) -> str:
        return repr(self.plain)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.plain.clone()


def _is_tracked(args: Any) -> bool:
    """Whether a guard was made a leaf of autograd, as by `nn.Parameter(w[name])`."""
    with private.without_subclass_dispatch():
        return any(item.requires_grad for item in _guards(args))


def guard(tensor: Tensor, handle: Handle) -> Tensor:
    """`tensor`, which is the handle's tensor or a view of it, under guard."""
    made = tensor.as_subclass(Guard)
    made.handle, made.plain = handle, tensor
    return made


def _plain(item: Guard) -> Tensor:
    return item.plain


def _guards(item: Any) -> list[Guard]:
    if isinstance(item, list | tuple):
        return [found for part in item for found in _guards(part)]
    return [item] if isinstance(item, Guard) else []


def _swap(item: Any, replace: Callable[[Guard], Tensor]) -> Any:
    if type(item) in (list, tuple):
        return type(item)(_swap(part, replace) for part in item)
    if type(item) is dict:
        return {key: _swap(part, replace) for key, part in item.items()}
    return replace(item) if isinstance(item, Guard) else item


def _guard_views(result: Any, handle: Handle) -> Any:
    if type(result) in (list, tuple) and result and isinstance(result[0], Tensor):
        return type(result)(_guard_views(part, handle) for part in result)
    if type(result) is Tensor and result.layout is torch.strided and result.numel():
        if result.untyped_storage().data_ptr() == handle.tensor.untyped_storage().data_ptr():
            return guard(result, handle)
    return result


def _write(func: Any, name: str, args: Any, kwargs: Any, written: list[Guard]) -> Any:
    """Run the operation on copies, so that a failure changes nothing, then write those."""
    if name in _RESHAPING:
        raise RetouchValueError(
            f"nothing was written: {name} would reshape only this handle, not "
            f"{written[0].handle.name}. To change a tensor's shape, use rt.resize."
        )
    handle = written[0].handle
    if len(written) == 1 and name == "__setitem__" and handle.is_memory_of(handle.slot()):
        return _set_item(written[0], *_swap(args[1:], _plain))
    with widened(handle.view, handle.view.store.listing(), name not in _COPYING):
        drafts = {id(item): _Draft(item) for item in written}

        def replace(item: Guard) -> Tensor:
            return drafts[id(item)].part if id(item) in drafts else item.plain

        with torch.no_grad():
            result = func(*_swap(args, replace), **_swap(kwargs, replace))
        writes = [_checked(draft.handle, draft.entry()) for draft in drafts.values()]
    for write, draft in zip(writes, drafts.values(), strict=True):
        write.commit()
        draft.finish()
    return next((item for item in written if drafts[id(item)].part is result), result)


def _checked(handle: Handle, entry: Entry) -> Write:
    store = handle.view.store
    write = Write(store, store.listing(), [entry], Problems(), strict=True)
    write.problems.check()
    return write


def _set_item(item: Guard, key: Any, new: Any) -> None:
    """Touch only the region, so that a loop over rows stays linear."""
    handle, index = item.handle, Index(key)
    if isinstance(new, Arithmetic):
        new.as_node()
        raise RetouchValueError(
            f"to write a formula there: w.each[{quote(handle.name)}].at[...] = ..."
        )
    shape = index.shape(handle.name, item.plain.shape)
    exact = torch.float64 if isinstance(new, float | list | tuple) else None
    value = torch.as_tensor(new, dtype=exact).detach()
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    fits = value.ndim <= len(shape) and all(
        n in (1, m) for n, m in zip(value.shape[::-1], shape[::-1], strict=False)
    )
    entry = Entry(
        _Part(handle.slot(), item.plain),
        Memory(value.expand(shape) if fits and value.ndim else value),
        index,
    )
    store = handle.view.store
    Write(store, store.listing(), [entry], Problems(), whole_floats=exact is not None).commit()
    handle.wrote()


class _Part(Slot):
    """A view of a slot's memory, written in the slot's name."""

    def __init__(self, slot: Slot, view: Tensor) -> None:
        self.memory = Memory(view)
        super().__init__(slot.name, self.memory, slot.buffer)
        self.whole = slot

    def refusal(self) -> str | None:
        return self.whole.refusal()


class _Draft:
    """A copy for an operation to work on, and the entry that carries it to the slot."""

    def __init__(self, item: Guard) -> None:
        self.item, self.handle = item, item.handle
        self.slot = self.handle.slot()
        self.direct = self.handle.is_memory_of(self.slot)
        old, view = self.handle.tensor, item.plain
        if self.direct:
            self.whole = self.part = empty(layout_of(Memory(view))).copy_(view)
            return
        now = self.handle.value(self.slot).ready().load()
        if now.shape != old.shape or view.dtype != old.dtype:
            raise RetouchValueError(
                f"nothing was written: this tensor no longer matches {self.handle.name}; "
                f"take w[{quote(self.handle.name)}] again."
            )
        block = empty(((span(old) if old.numel() else 0,), now.dtype, now.device, None))
        self.whole = block.as_strided(old.shape, old.stride()).copy_(now)
        offset = view.storage_offset() - old.storage_offset()
        self.part = block.as_strided(view.shape, view.stride(), offset)

    def entry(self) -> Entry:
        if self.direct:
            return Entry(_Part(self.slot, self.item.plain), Memory(self.whole))
        return Entry(self.slot, Memory(self.whole), self.handle.view.index)

    def finish(self) -> None:
        if not self.direct:
            with torch.inference_mode():
                self.handle.tensor.copy_(self.whole)
        self.handle.wrote()


def keep_replaced(view: View, slot: Slot) -> Callable[[], None]:
    """Before `w[name] = ...`: copy the values for held tensors, so that a swap loses neither.

    Call the result once the assignment has landed.
    """
    names = [tied.name for tied in view.store.listing().ties.get(slot.name, [slot])]
    held = [h for name in names for h in _handles.get((view.origin, name), ()) if not h.before]
    copies = [(handle, handle.tensor.clone()) for handle in held]

    def landed() -> None:
        for handle, copy in copies:
            handle.before = copy, Watch()

    return landed


def assigned_value(item: Guard, view: View, slot: Slot) -> Tensor | None:
    """What `w[name] = item` writes. None for the last step of `w[name] *= 2`, which is done."""
    handle, plain = item.handle, item.plain
    own = handle.view.origin == view.origin and handle.name == slot.name
    own = own and handle.view.index is view.index and plain.is_set_to(handle.tensor)
    if own and not handle.watch.saw([slot]) and handle.own_write:
        handle.own_write = False
        return None
    source = handle.slot()
    if not handle.is_memory_of(source) or not handle.watch.saw([source]):
        return plain
    if handle.before and not handle.before[1].saw([source]):
        copy, old = handle.before[0], handle.tensor
        if plain.is_set_to(old):
            return copy
        if copy.stride() == old.stride() and plain.dtype == old.dtype:
            offset = plain.storage_offset() - old.storage_offset()
            return copy.as_strided(plain.shape, plain.stride(), offset)
    raise RetouchValueError(
        f"nothing was written: the value is the live memory of {handle.name}, which was written "
        f"after you took it. For the old values, take w[{quote(handle.name)}].clone() beforehand; "
        f"for the new ones, take w[{quote(handle.name)}] again."
    )
