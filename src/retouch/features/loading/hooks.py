"""Modules that load themselves their own way get their tensors through `load_state_dict`."""

import copy
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from retouch.base import private
from retouch.stores.slot import Site, Slot
from retouch.stores.structure import is_torchs_own


@cache
def _is_foreign(method: Any) -> bool:
    return not getattr(method, "__module__", "").startswith("torch.nn.")


def hooked_sites(sites: Sequence[Site]) -> list[Site]:
    """The outermost modules with load hooks, or a loading method, that `torch.nn` did not write."""
    found: list[Site] = []
    for site in sites:
        module = site.module
        before, after = private.load_pre_hooks_of(module), private.load_post_hooks_of(module)
        own_hooks = (before or after) and not all(
            map(is_torchs_own, (*before.values(), *after.values()))
        )
        if own_hooks or _is_foreign(private.load_method_of(type(module))):
            if not (found and path_within(found[-1], site) is not None):
                found.append(site)
    return found


def path_within(outer: Site, site: Site | None) -> str | None:
    """The state-dict prefix of `site` inside `outer`, or None if it lies elsewhere."""
    path = ""
    while site is not None and site is not outer:
        path, site = f"{site.child}.{path}", site.parent
    return None if site is None else path


class Delegation:
    """What one such module will be given, and what it made of it."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.slots: dict[str, Slot] = {}  # the module's tensors, by its own keys
        self.state: dict[str, Any] = {}
        self.origins: dict[str, tuple[str, ...]] = {}

    def run(self, versions: Mapping[str, Any], rehearsal: bool) -> tuple[list[str], list[str]]:
        """Load the module, or a copy of it; return the missing and the unexpected keys."""
        module = _copied(self.site.module) if rehearsal else self.site.module
        state = private.state_dict_of(
            {key: v.clone() if isinstance(v, Tensor) else v for key, v in self.state.items()},
            self._versions(versions),
        )
        with torch.inference_mode(any(t.is_inference() for t in module.parameters())):
            result = module.load_state_dict(state, strict=False)
        return list(result.missing_keys), list(result.unexpected_keys)

    def _versions(self, versions: Mapping[str, Any]) -> dict[str, Any]:
        """The source's record of module versions, moved to this module's names."""
        pairs = ((key, names[0]) for key, names in self.origins.items() if names[0].endswith(key))
        prefix = next((origin.removesuffix(key) for key, origin in pairs), self.site.key)
        return {
            f"{name}."[len(prefix) : -1]: version
            for name, version in versions.items()
            if f"{name}.".startswith(prefix) or not prefix
        }


def _copied(module: nn.Module) -> nn.Module:
    # The attribute that a pruned layer keeps is no leaf, and deepcopy would refuse it.
    fields = (value for part in module.modules() for value in vars(part).values())
    memo = {id(t): t.detach().clone() for t in fields if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(module, memo)
