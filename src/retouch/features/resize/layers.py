"""Gives tensors new shapes, and keeps their modules' attributes true."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from retouch.base import private
from retouch.base.errors import Problems
from retouch.features import trial
from retouch.features.adapters.base import is_affine, output_axis
from retouch.features.freezing import guard
from retouch.features.resize.vocabulary import Vocabularies
from retouch.plan.repointing import set_data
from retouch.plan.write import Prepared
from retouch.stores.memory import Memory
from retouch.stores.slot import Site, Slot
from retouch.stores.slots.plain import Plain
from retouch.stores.slots.refused import is_lazy
from retouch.stores.store import Listing, Store
from retouch.stores.values import Shape
from retouch.stores.wrappers import class_names

CANNOT = "that cannot be resized"
NORMS = (private.NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


class InconsistentError(Exception):
    """A module cannot work with these shapes; the text says why."""


def attributes(module: Any, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """The attributes of a module whose own tensors have these shapes."""
    weight = tuple(shapes.get("weight", shapes.get("running_mean", ())))
    if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        raise InconsistentError(
            "build a new layer of that size, and fill it with rt.load and overlap()"
        )
    if isinstance(module, NORMS):
        return _norm_attributes(module, shapes, weight)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return {"num_embeddings": weight[0], "embedding_dim": weight[1]}
    if isinstance(module, nn.PReLU):
        return {"num_parameters": weight[0]}
    if not (is_affine(module) and weight):
        return {}
    if isinstance(module, private.ConvBase):
        found = _convolution_attributes(module, weight)
    else:
        found = dict(
            zip(
                ("nx", "nf") if output_axis(module) else ("out_features", "in_features"),
                weight,
                strict=True,
            )
        )
    outputs = next(found[key] for key in ("out_channels", "out_features", "nf") if key in found)
    if tuple(shapes.get("bias", (outputs,))) != (outputs,):
        raise InconsistentError(
            f"the layer would have {outputs} outputs and a bias of {tuple(shapes['bias'])}"
        )
    return found


def _norm_attributes(module: Any, shapes: Mapping[str, Shape], shape: Shape) -> dict[str, Any]:
    if len({tuple(own) for own in shapes.values() if own}) > 1:
        raise InconsistentError("the tensors of a normalisation layer must have one shape")
    if isinstance(module, nn.GroupNorm):
        if shape[0] % module.num_groups:
            raise InconsistentError(f"{shape[0]} channels do not fill {module.num_groups} groups")
        return {"num_channels": shape[0]}
    return (
        {"num_features": shape[0]}
        if isinstance(module, private.NormBase)
        else {"normalized_shape": shape}
    )


def _convolution_attributes(module: Any, weight: Shape) -> dict[str, Any]:
    depthwise = module.groups == module.in_channels == module.out_channels > 1 and weight[1] == 1
    groups = weight[0] if depthwise else module.groups
    if weight[0] % groups:
        raise InconsistentError(f"{weight[0]} channels do not fill {groups} groups")
    names = (
        ("in_channels", "out_channels") if module.transposed else ("out_channels", "in_channels")
    )
    return {
        names[0]: weight[0],
        names[1]: weight[1] * groups,
        "groups": groups,
        "kernel_size": weight[2:],
    }


def _instances(*bases: type) -> Iterator[Any]:
    """Every live object of these classes. A loop in Python would take longer than the resize."""
    kinds = list(bases)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    objects, wanted = gc.get_objects(), set(map(id, kinds))
    return compress(objects, map(wanted.__contains__, map(id, map(type, objects))))


def _holders(tensors: Sequence[Tensor], told: Sequence[Optimizer]) -> str | None:
    """Find an optimizer or DDP wrapper that was not passed; either would go on with old shapes."""
    ids = set(map(id, tensors))
    for item in _instances(Optimizer, nn.parallel.DistributedDataParallel):
        kind = type(item)
        if issubclass(kind, Optimizer) and not any(item is known for known in told):
            shared = any(vars(item).get("state") is known.state for known in told)
            if not shared and any(
                id(p) in ids and state for p, state in vars(item).get("state", {}).items()
            ):
                return (
                    f"a live {kind.__name__} holds state for it; pass it to rt.resize as optimizer="
                )
        elif issubclass(kind, nn.parallel.DistributedDataParallel) and private.CHILDREN in vars(
            item
        ):
            if not ids.isdisjoint(map(id, item.parameters())):
                return "DDP fixed its shape; resize first, then wrap the model again"
    return None


class Reshaping:
    """Checks on creation; `commit` then cannot fail. Tensors go by their first names."""

    def __init__(
        self,
        store: Store,
        new: Mapping[str, Tensor],
        problems: Problems,
        optimizers: Sequence[Optimizer] = (),
        vocabularies: Vocabularies | None = None,
    ) -> None:
        self.store, self.new = store, new
        self.settings: list[tuple[Any, str, Any]] = []  # objects, their attributes, and new values
        if not new:
            return
        listing = store.listing()
        self.slots = [(s, t) for n, t in new.items() for s in listing.tied(listing.all[n])]
        if store.deferred:
            return
        vocabularies = vocabularies or Vocabularies(listing)
        shapes: dict[Site, dict[str, Shape]] = {}
        for slot, tensor in self.slots:
            if reason := self._refusal(slot, tensor, listing):
                problems.add(CANNOT, slot.name, reason)
            elif slot.site:
                shapes.setdefault(slot.site, {})[slot.attribute] = tensor.shape
                self.settings += vocabularies.settings(slot.name, tensor.shape)
        for site, changed in shapes.items():
            own = {**private.parameters_of(site.module), **private.buffers_of(site.module)}
            known = {
                k: t.shape for k, t in own.items() if t is not None and not nn.parameter.is_lazy(t)
            }
            try:
                self.settings += [
                    (site.module, *pair)
                    for pair in attributes(site.module, known | changed).items()
                ]
            except InconsistentError as error:
                problems.add(CANNOT, site.name + next(iter(changed)), str(error))
        live = [slot.held for slot, _ in self.slots if isinstance(slot, Plain)]
        # What the first search finds may be garbage that has not been collected yet.
        if (
            live
            and _holders(live, optimizers)
            and gc.collect() >= 0
            and (reason := _holders(live, optimizers))
        ):
            problems.add(CANNOT, next(iter(new)), reason)

    def _refusal(self, slot: Slot, new: Tensor, listing: Listing) -> str | None:
        if slot.share:
            return "it is sharded; resize before sharding, or rt.load into a new model with adapt="
        if not isinstance(slot, Plain):
            lazy = is_lazy(slot)
            return (
                None
                if lazy
                else slot.refusal()
                or "it is computed from other tensors; resize before adding that"
            )
        site = slot.site
        if slot.parent_name:
            return (
                f"it is a raw tensor of {slot.parent_name}; resize before pruning or parametrizing"
            )
        if site is None:
            return "it belongs to no module; pass the model"
        if new.ndim != len(slot.value.shape):
            return "the number of axes cannot change"
        if any(other.identity != slot.identity for other in listing.sharing.get(slot.name, ())):
            return "another tensor is a different view of its memory"
        if site.lora or (
            site.parent and "MultiheadAttention" in class_names(type(site.parent.module))
        ):
            return "an adapter or attention layer around it depends on its shape"
        if any(saved.holds(slot.held) for saved in trial.running):
            return "a trial is open on it, and could not undo a new shape; resize outside the trial"
        return (
            "rt.freeze holds it; call .remove() first" if guard.holds(slot.held) else slot.refusal()
        )

    def commit(self, gradients: Mapping[Tensor, Tensor] | None = None) -> None:
        """Point the same tensor objects at their new memory."""
        if not self.new:
            return
        if self.store.deferred:
            self.store.record({slot.name: Memory(tensor) for slot, tensor in self.slots})
            return
        listing = self.store.listing()
        for slot, tensor in self.slots:
            held: Any = slot.peek()
            if nn.parameter.is_lazy(held):
                held.materialize(tensor.shape, tensor.device, tensor.dtype)
            set_data(held, tensor, (gradients or {}).get(held))
        for owner, attribute, value in self.settings:
            setattr(owner, attribute, value)
        Prepared(listing, [slot for slot, _ in self.slots], []).run()
