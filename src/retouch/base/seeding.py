"""Runs other people's random code repeatably, without disturbing torch's generators."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from retouch.base import ranks


def _accelerators(device: torch.device) -> list[torch.device]:
    return [] if device.type in ("cpu", "meta") else [device]


def _states(device: torch.device) -> list[Tensor]:
    others = (torch.get_device_module(d).get_rng_state(d) for d in _accelerators(device))
    return [torch.get_rng_state(), *others]


def _set_states(device: torch.device, states: Sequence[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for other, state in zip(_accelerators(device), states[1:], strict=False):
        torch.get_device_module(other).set_rng_state(state, other)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's generator and the device's, and put both back afterwards."""
    own, devices = _states(device), [torch.device("cpu"), *_accelerators(device)]
    try:
        _set_states(device, [torch.Generator(d).manual_seed(seed).get_state() for d in devices])
        yield
    finally:
        _set_states(device, own)


@contextmanager
def as_on_first_rank(device: torch.device) -> Iterator[None]:
    """Draw what the lowest rank draws. Generators that differed from its own are put back."""
    if not ranks.joined():
        yield
        return
    own = _states(device)
    first = ranks.from_first("calling a function", own)
    try:
        _set_states(device, first)
        yield
    finally:
        if not all(map(torch.equal, own, first)):
            _set_states(device, own)
