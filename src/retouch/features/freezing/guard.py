"""The hooks that protect frozen parts around each step of one optimizer."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, optim

from retouch.base.callers import outwards
from retouch.features.freezing.parts import Part
from retouch.stores.slots.sharded import is_distributed

# These treat each element on its own, so they can step a compact copy of the free ones.
_ELEMENTWISE: set[type] = {optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam}
_ELEMENTWISE |= {optim.RAdam, optim.RMSprop, optim.Adagrad, optim.Adadelta}

guards: "WeakKeyDictionary[optim.Optimizer, Guard]" = WeakKeyDictionary()


def holds(tensor: Tensor) -> bool:
    """Whether part of a tensor is frozen."""
    return any(tensor in guard.parts for guard in guards.values())


class Guard:
    """The hooks on one optimizer. Several freezes of one parameter add up to one part."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self.elementwise = type(optimizer) in _ELEMENTWISE
        self.parts: dict[Tensor, Part] = {}
        self._gradient_hooks: dict[Tensor, Any] = {}
        self._undo = ExitStack()
        self._step: FrameType | None = None  # the outermost step; a subclass calls its parent's
        self.hooks = [
            optimizer.register_step_pre_hook(self._before),
            after := optimizer.register_step_post_hook(self._after),
            optimizer.register_state_dict_pre_hook(self.settle),
        ]
        order: Any = after.hooks_dict_ref()
        order.move_to_end(after.id, last=False)  # other hooks must see the restored values

    def set(self, parameter: Tensor, masks: list[Tensor]) -> None:
        """Freeze the union of these masks; with none, let the parameter go."""
        if self.parts.pop(parameter, None):
            self._gradient_hooks.pop(parameter).remove()
        if masks:
            part = self.parts[parameter] = Part(masks, self.elementwise, is_distributed(parameter))
            trainable = parameter.requires_grad
            hook = parameter.requires_grad_().register_post_accumulate_grad_hook(
                part.clear_gradient
            )
            self._gradient_hooks[parameter] = hook
            part.clear_gradient(parameter.requires_grad_(trainable))

    def _before(self, optimizer: optim.Optimizer, args: Any, kwargs: Any) -> Any:
        caller = sys._getframe(1)  # noqa: SLF001
        if any(frame is self._step for frame in outwards(caller)):
            return None
        self.settle()  # in case the last step raised
        self._step = caller

        # ZeroRedundancyOptimizer leaves the step, and the state, to another.
        stepping = getattr(optimizer, "optim", optimizer)
        state = stepping.state if type(stepping) in _ELEMENTWISE else {}

        def protect() -> None:
            groups = {id(p): g["params"] for g in optimizer.param_groups for p in g["params"]}
            with torch.no_grad():
                for parameter, part in self.parts.items():
                    part.protect(parameter, groups.get(id(parameter), []), self._undo, state)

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

    def _after(self, *_: Any) -> None:
        if sys._getframe(1) is self._step:  # noqa: SLF001
            self._step = None
            self.settle()

    def settle(self, *_: Any) -> None:
        """Undo what protecting a step changed."""
        with torch.no_grad():
            self._undo.close()
