"""Keeps part of a tensor bit-identical while an optimizer trains the rest."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, optim

from retouch.base.errors import Problems, RetouchTypeError, RetouchValueError
from retouch.formula.nodes import Program
from retouch.plan.alignment import Alignment
from retouch.plan.binding import Binder
from retouch.plan.view import View
from retouch.plan.write import fits
from retouch.stores.memory import Memory
from retouch.stores.regions import region
from retouch.stores.slots.plain import Plain
from retouch.views.formula import node_of
from retouch.views.weights import view_of

# These treat each element on its own, so they can step a compact copy of the free ones.
_ELEMENTWISE: set[type] = {optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam}
_ELEMENTWISE |= {optim.RAdam, optim.RMSprop, optim.Adagrad, optim.Adadelta}
COMPACT = 0.25  # the share of free elements below which gathering them and their state pays

_guards: "WeakKeyDictionary[optim.Optimizer, _Guard]" = WeakKeyDictionary()


def holds(tensor: Tensor) -> bool:
    """Whether part of a tensor is frozen."""
    return any(tensor in guard.parts for guard in _guards.values())


class _Elements:
    """The true elements of a mask, as whole rows where they are that."""

    def __init__(self, mask: Tensor) -> None:
        rows = mask.reshape(len(mask) if mask.ndim else 1, -1)
        self.by_rows = mask.ndim > 0 and bool((rows.all(1) == rows.any(1)).all())
        self.index = (rows.any(1) if self.by_rows else mask.flatten()).nonzero()[:, 0]

    def gather(self, tensor: Tensor) -> Tensor:
        index = self.index = self.index.to(tensor.device)
        return tensor.index_select(0, index) if self.by_rows else tensor.take(index)

    def scatter(self, tensor: Tensor, values: Tensor) -> None:
        index = self.index.to(tensor.device)
        tensor.index_copy_(0, index, values) if self.by_rows else tensor.put_(index, values)

    def clear(self, tensor: Tensor) -> None:
        index = self.index.to(tensor.device)
        if self.by_rows:
            tensor.index_fill_(0, index, 0)
        else:
            tensor.put_(index, tensor.new_zeros(()).expand(index.shape))


class _Part:
    """The frozen part of one parameter, under one optimizer."""

    def __init__(self, masks: list[Tensor], elementwise: bool) -> None:
        self.masks = masks
        self.mask = torch.stack(masks).any(0) if len(masks) > 1 else masks[0]
        free = self.mask.numel() - int(self.mask.count_nonzero())
        self.compact = not free or (elementwise and free <= COMPACT * self.mask.numel())
        self.elements = _Elements(~self.mask if self.compact else self.mask)

    def clear_gradient(self, parameter: Tensor) -> None:
        """After each backward pass, so that clipping and scaling see only what will be applied."""
        gradient = parameter.grad
        if gradient is None:
            return
        with torch.no_grad():
            if gradient.is_sparse:
                gradient = parameter.grad = gradient.coalesce()
                gradient.values()[self.mask.to(gradient.device)[tuple(gradient.indices())]] = 0
            elif self.compact:
                free = self.elements.gather(gradient)
                self.elements.scatter(gradient.zero_(), free)
            else:
                self.elements.clear(gradient)

    def protect(self, parameter: Tensor, optimizer: optim.Optimizer, undo: ExitStack) -> None:
        """Arrange for a step to leave the frozen elements alone; `undo` runs after it."""
        gradient, elements = parameter.grad, self.elements
        if gradient is None:
            return
        if not self.compact or gradient.is_sparse or isinstance(optimizer, optim.LBFGS):
            frozen = _Elements(self.mask) if self.compact else elements
            undo.callback(frozen.scatter, parameter, frozen.gather(parameter))
            return
        parameter.grad = None
        undo.callback(setattr, parameter, "grad", gradient)
        if not len(elements.index):
            return
        group = next(
            g["params"] for g in optimizer.param_groups if any(p is parameter for p in g["params"])
        )
        small, state = elements.gather(parameter).requires_grad_(), optimizer.state[parameter]
        small.grad = elements.gather(gradient)
        optimizer.state[small] = {
            k: elements.gather(v) if _is_like(v, parameter) else v for k, v in state.items()
        }
        group.append(small)

        def finish() -> None:
            group[:] = [p for p in group if p is not small]
            elements.scatter(parameter, small)
            for key, value in optimizer.state.pop(small).items():
                if _is_like(value, small):
                    if not _is_like(state.get(key), parameter):
                        state[key] = torch.zeros_like(parameter, dtype=value.dtype)
                    elements.scatter(state[key], value)
                else:
                    state[key] = value

        undo.callback(finish)


def _is_like(value: object, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == tensor.shape


class _Guard:
    """The hooks on one optimizer. Several freezes of one parameter add up to one part."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.elementwise = type(optimizer) in _ELEMENTWISE
        self.parts: dict[Tensor, _Part] = {}
        self._gradient_hooks: dict[Tensor, Any] = {}
        self._undo = ExitStack()
        self.hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self.settle),
            optimizer.register_state_dict_pre_hook(self.settle),
        ]

    def set(self, parameter: Tensor, masks: list[Tensor]) -> None:
        if self.parts.pop(parameter, None):
            self._gradient_hooks.pop(parameter).remove()
        if masks:
            part = self.parts[parameter] = _Part(masks, self.elementwise)
            trainable = parameter.requires_grad
            hook = parameter.requires_grad_().register_post_accumulate_grad_hook(
                part.clear_gradient
            )
            self._gradient_hooks[parameter] = hook
            part.clear_gradient(parameter.requires_grad_(trainable))

    def _before(self, optimizer: optim.Optimizer, args: Any, kwargs: Any) -> Any:
        self.settle()  # in case the last step raised

        def protect() -> None:
            with torch.no_grad():
                for parameter, part in self.parts.items():
                    part.protect(parameter, optimizer, self._undo)

        closure: Callable[[], Any] | None = kwargs.get(
            "closure", args[1] if len(args) > 1 else None
        )
        if closure is None:
            protect()
            return None

        def after_closure() -> Any:
            self.settle()
            loss = closure()  # the gradients exist only now
            protect()
            return loss

        return args[:1], {**kwargs, "closure": after_closure}

    def settle(self, *_: Any) -> None:
        with torch.no_grad():
            self._undo.close()


class Freeze:
    """Lasts until `remove()`, or to the end of a `with` block."""

    def __init__(self, optimizer: optim.Optimizer, masks: list[tuple[Tensor, Tensor]]) -> None:
        self._optimizer, self._masks = optimizer, masks
        guard = _guards.get(optimizer) or _guards.setdefault(optimizer, _Guard(optimizer))
        for parameter, mask in masks:
            guard.set(
                parameter,
                [*(guard.parts[parameter].masks if parameter in guard.parts else ()), mask],
            )

    def remove(self) -> None:
        """Let the optimizer train these elements again."""
        masks, self._masks = self._masks, []
        if not masks:
            return
        guard = _guards[self._optimizer]
        guard.settle()
        for parameter, mask in masks:
            guard.set(
                parameter, [other for other in guard.parts[parameter].masks if other is not mask]
            )
        if not guard.parts:
            for hook in _guards.pop(self._optimizer).hooks:
                hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.remove()


def freeze(selection: Any, optimizer: optim.Optimizer, mask: Any = None) -> Freeze:
    """Keep a selection or region bit-identical under an optimizer, weight decay and momentum too.

    `mask` narrows it to where a boolean tensor, mapping or formula is true. Frozen gradients are
    zeroed after each backward pass. Buffers are not an optimizer's, and are left out.

    >>> import torch, retouch as rt
    >>> table = torch.nn.Embedding(4, 2)
    >>> optimizer, before = torch.optim.AdamW(table.parameters()), table.weight.clone()
    >>> with rt.freeze(rt.weights(table).at[:3], optimizer):
    ...     table.weight.sum().backward()
    ...     optimizer.step()
    >>> (table.weight == before).all(1).tolist()
    [True, True, True, False]
    """
    while isinstance(getattr(optimizer, "optimizer", None), optim.Optimizer):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]  # under Accelerate or Lightning
    if not isinstance(optimizer, optim.Optimizer):
        raise RetouchTypeError("write rt.freeze(selection, optimizer), with a torch optimizer.")
    problems, view = Problems(), view_of(selection)
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    masks = []
    for name, parameter, frozen in _masks(view, mask, problems):
        if id(parameter) in trained:
            masks.append((parameter, frozen))
        elif parameter.requires_grad:
            fix = "Pass the optimizer that trains them, or leave them out of the selection."
            problems.add("that this optimizer does not hold", name, "", fix)
    problems.check("frozen")
    if not masks:
        raise RetouchValueError(
            "nothing was frozen: the selection has no parameter of this optimizer."
        )
    return Freeze(optimizer, masks)


def _masks(view: View, mask: Any, problems: Problems) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each raw parameter of a view, with the elements to freeze."""
    listing = view.store.listing()
    slots = [slot for slot in view.slots(listing) if not slot.buffer]
    alignment = Alignment(
        view, listing, Binder(Program(node_of(True if mask is None else mask))), problems
    )
    for slot in slots:
        found = alignment.operands(slot)
        entry = None if found is None else alignment.entry(slot, found)
        frozen = torch.zeros(slot.value.shape, dtype=torch.bool, device=slot.value.device)
        if entry is None or not fits(
            slot.name, entry.value, region(slot.name, Memory(frozen), view.index), problems
        ):
            continue
        frozen[view.index.on(frozen.device) if view.index else ...] = (
            entry.value.ready().load().to(frozen)
        )
        for raw in slot.leaves():
            aliases = listing.sharing.get(raw.name, [raw])
            if raw.buffer:
                continue
            if not isinstance(raw, Plain) or any(
                other.identity != raw.identity for other in aliases
            ):
                problems.add(
                    "that cannot be frozen",
                    slot.name,
                    raw.refusal() or "another tensor is a different view of it",
                )
            elif raw is slot or slot.unmasked or bool(frozen.all()):
                own = (
                    frozen if frozen.shape == raw.value.shape else frozen.new_ones(raw.value.shape)
                )
                yield from (
                    (raw.name, held, own)
                    for held in dict.fromkeys(other.peek() for other in aliases)
                )
            else:
                problems.add(
                    "that cannot be frozen", slot.name, "it is computed, so only all of it can be"
                )
