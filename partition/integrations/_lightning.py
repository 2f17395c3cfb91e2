"""What Lightning and Fabric need of a loader. Their users import nothing for it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from partition.integrations._callers import callers

REPLACED_SAMPLER = (
    "(Lightning's overfit_batches replaces the sampler and splits the fold again; use "
    "limit_train_batches.)"
)


def seed() -> int | None:
    """Return the seed that Lightning or Fabric gives its own samplers, if it is calling."""
    text = os.environ.get("PL_GLOBAL_SEED")
    is_calling = text and any(callers("lightning.", "pytorch_lightning.", "lightning_fabric."))
    return int(text) if text and is_calling else None


def is_fabric_counting() -> bool:
    """Whether set_epoch comes from Fabric, which counts from 0 whatever was resumed."""
    return any(callers("lightning.fabric.wrappers", "lightning_fabric.wrappers"))


def adapt(attributes: dict[str, Any], methods: dict[str, Callable[..., Any]]) -> None:
    """Adjust a new loader's attributes. `methods` must not keep it, or its workers, alive."""
    attributes.update(methods)  # Fabric's wrapper copies attributes, and no methods
    # To predict, Lightning repeats the call and adds `batch_size=`, so that must be a keyword.
    names = attributes.get("__pl_saved_arg_names", ())
    if len(names) == len(attributes.get("__pl_saved_args", ())) > 1:
        first, *rest = attributes["__pl_saved_args"]
        keywords = dict(zip(names[1:], rest, strict=True)) | attributes["__pl_saved_kwargs"]
        attributes.update(
            __pl_saved_args=(first,), __pl_saved_arg_names=names[:1], __pl_saved_kwargs=keywords
        )
