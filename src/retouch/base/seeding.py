"""Runs other people's random code repeatably, without disturbing torch's generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's generator and the device's, and put both back afterwards."""
    accelerator = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    states = torch.get_rng_state(), accelerator and accelerator.get_rng_state(device)
    try:
        torch.default_generator.manual_seed(seed)
        if accelerator:
            accelerator.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        torch.set_rng_state(states[0])
        if accelerator:
            accelerator.set_rng_state(states[1], device)
