"""The store for whatever a user passes."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from retouch.base.errors import RetouchTypeError
from retouch.stores.files.checkpoint import open_checkpoint
from retouch.stores.mapping import MappingStore
from retouch.stores.module import module_store
from retouch.stores.store import Store


def open_store(source: Any, key: str | None = None, draft: bool = False) -> Store:
    """A store over a module, tensors or a checkpoint."""
    if isinstance(source, str | os.PathLike):
        return open_checkpoint(source).store(key, draft)
    if key is not None or draft:
        raise RetouchTypeError(
            "key= and draft= are for checkpoint files; here, pass the part you mean."
        )
    if isinstance(source, nn.Module):
        return module_store(source)
    if isinstance(source, Tensor | np.ndarray):
        return MappingStore({"tensor": source})
    if isinstance(source, Mapping | list):
        if not (isinstance(source, list) and source and all(map(_is_named, source))):
            return MappingStore(source)
    if isinstance(source, Iterable) and not isinstance(source, bytes):
        items = list(source)
        return MappingStore(dict(items) if all(map(_is_named, items)) else items)
    raise RetouchTypeError(
        f"a {type(source).__name__} has no weights. Pass a module, a mapping or list of tensors, "
        "one tensor, or the path of a checkpoint."
    )


def _is_named(item: object) -> bool:
    """Whether an item is a pair from `named_parameters()`."""
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
