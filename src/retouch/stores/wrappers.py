"""Modules that wrap others, and the names that users expect to see through them.

Classes are recognised by name, so that no optional library is imported.
"""

from collections.abc import Callable
from typing import Any

from retouch.base import private
from retouch.stores.slot import Site, Slot

FLATTENED = (
    "FSDP1 (FullyShardedDataParallel) keeps its values in flat buffers; shard with "
    "torch.distributed.fsdp.fully_shard instead, or edit the model before wrapping it, or edit "
    "its checkpoint"
)
UNUSED = "PEFT runs a copy of this module in its place; write the name without this segment"

Wrap = Callable[[Site, Site], None]  # adjusts a child's site, given its parent's


def _transparent(parent: Site, child: Site) -> None:
    if child.child == "module":
        child.name, child.key = parent.name, parent.key


def _replicated(parent: Site, child: Site) -> None:
    _transparent(parent, child)
    child.replicas = parent.module.process_group


def replicator(slot: Slot) -> Any:
    """The DDP wrapper that averages a parameter's gradient, if there is one."""
    site = slot.site
    if site is None or site.replicas is None:
        return None
    while site.parent and site.parent.replicas is site.replicas:
        site = site.parent
    assert site.parent
    ddp: Any = site.parent.module
    return None if slot.key.removeprefix(site.key) in ddp.parameters_to_ignore else ddp


def _skips(segment: str) -> Wrap:
    def wrap(parent: Site, child: Site) -> None:
        if child.child == segment:
            child.name = parent.name

    return wrap


def _tuner_layer(parent: Site, child: Site) -> None:
    child.lora = parent
    if child.child == "base_layer":
        child.name = parent.name


def _saved_copy(parent: Site, child: Site) -> None:
    if child.child == "original_module":
        if active_copy(parent.module) is None:
            child.name = parent.name
        else:
            child.refusal = UNUSED


def active_copy(wrapper: Any) -> str | None:
    """Which of its `modules_to_save` a PEFT wrapper runs."""
    if wrapper.disable_adapters:
        return None
    return next((name for name in wrapper.active_adapters if name in wrapper.modules_to_save), None)


_WRAPPERS: dict[str, Wrap] = {
    "DistributedDataParallel": _replicated,
    "DataParallel": _transparent,
    "PeftModel": _skips("base_model"),
    "PeftMixedModel": _skips("base_model"),
    "BaseTuner": _skips("model"),
    "BaseTunerLayer": _tuner_layer,
    "ModulesToSaveWrapper": _saved_copy,
}


def class_names(kind: type) -> set[str]:
    """The names of a class and its bases."""
    return {base.__name__ for base in kind.__mro__}


def own_class(module: object) -> type:
    """A module's class, without the subclass that FSDP gives it."""
    return next(kind for kind in type(module).__mro__ if "FSDPModule" not in class_names(kind))


class Role:
    """What a module's class means for the tensors below it."""

    def __init__(self, kind: type) -> None:
        names = class_names(kind)
        self.wrap = next((wrap for name, wrap in _WRAPPERS.items() if name in names), None)
        self.flattens = "FullyShardedDataParallel" in names
        self.script = "ScriptModule" in names
        self.switches = self.wrap is _saved_copy  # its names follow the active adapter


def child_site(parent: Site, role: Role, name: str, module: Any) -> Site:
    """The site of a child module."""
    child = Site(module, parent, name)
    if name in private.WRAPPED:
        child.name, child.key = parent.name, parent.key
        return child
    child.name, child.key = f"{parent.name}{name}.", f"{parent.key}{name}."
    if role.wrap:
        role.wrap(parent, child)
    elif parent.child == "modules_to_save" and (outer := parent.parent):
        if "ModulesToSaveWrapper" in class_names(type(outer.module)):
            child.name = outer.name if name == active_copy(outer.module) else child.name
    return child
