"""Sets eval mode and autocast aside for a while."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn


@contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
    """Sets the flags directly, since an override of `train()` may change weights."""
    modes = [(module, module.training) for module in root.modules()]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Autocast narrows products, and its `cat` and `stack` raise on the other 16-bit dtype."""
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else nullcontext()
