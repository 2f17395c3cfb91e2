"""What Lightning and Fabric need of a loader. Their users import nothing for it."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from partition.integrations._callers import callers
from partition.integrations._ranks import first_ranks_seed, require_data_parallel

REPLACED_SAMPLER = (
    "(Lightning's overfit_batches replaces the sampler and splits the fold again; use "
    "limit_train_batches.)"
)
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_FROZEN_AT_START = 10_000  # at most, without a call of gc.freeze()
_GROUP = 'strategy.device_mesh["data_parallel"].get_group()'


def modules(name: str, packages: tuple[str, ...] = _TRAINERS) -> list[str]:
    """Return a module's names in the two distributions that have it."""
    return [f"{package}.{name}" for package in packages]


def consult(cursor: Any, has_asked: bool) -> bool:
    """If Lightning or Fabric is calling, check its mesh and, once, take its seed.

    Returns whether the seed has been asked for by now.
    """
    frames = list(callers(*_TRAINERS, *_FABRICS))
    for owner in (frame.f_locals.get("self", frame.f_locals.get("trainer")) for frame in frames):
        attributes = getattr(owner, "__dict__", {})
        if attributes.get("_num_iter_calls") == 0:
            strategy = _fabrics_mesh_strategy(attributes["_device"])
        else:
            strategy = getattr(attributes.get("trainer", owner), "strategy", None)
        place = getattr(strategy, "distributed_sampler_kwargs", None)
        if place and dist.is_initialized() and place["num_replicas"] < dist.get_world_size():
            require_data_parallel(cursor.world, place["rank"], place["num_replicas"], _GROUP)
    if frames and not has_asked:
        text = os.environ.get("PL_GLOBAL_SEED")
        suggest_seed(cursor, int(text) if text else None)
    return has_asked or bool(frames)


def suggest_seed(cursor: Any, seed: int | None) -> None:
    """Give a framework's seed to an order that has none, alike on all ranks."""
    if cursor.seed is None and cursor.holder.is_default and (cursor.shuffle or cursor.exchange):
        is_alone = cursor.world.size == 1
        cursor.suggest_seed(seed if is_alone else first_ranks_seed(seed, cursor.sharding.identity))


def _fabrics_mesh_strategy(device: Any) -> Any:
    """Find the strategy behind Fabric's loader, which keeps nothing of it but its device."""
    found = map(sys.modules.get, modules("strategies.model_parallel", _FABRICS))
    kinds = [module.ModelParallelStrategy for module in found if module]
    for kind in kinds:
        kinds += kind.__subclasses__()
    if not (kinds and dist.is_initialized()):
        return None
    is_frozen = gc.get_freeze_count() > _FROZEN_AT_START  # and so hidden from the search
    if is_frozen:
        gc.unfreeze()
    instances = gc.get_referrers(*kinds)
    if is_frozen:
        gc.freeze()
    for strategy in instances:
        has_mesh = type(strategy) in kinds and getattr(strategy, "_device_mesh", None) is not None
        if has_mesh and (device is None or device is strategy.root_device):
            return strategy
    return None


def is_fabric_counting() -> bool:
    """Whether set_epoch comes from Fabric, which counts from 0 whatever was resumed."""
    return any(callers(*modules("wrappers", _FABRICS)))


def is_cycling() -> bool:
    """Whether CombinedLoader is running a loader, as it may do several times in an epoch."""
    frames = callers(*modules("utilities.combined_loader"))
    return any(type(frame.f_locals.get("self")).__name__ == "_MaxSizeCycle" for frame in frames)


def is_predicting(batch_sampler: Any) -> bool:
    """Whether Lightning has put this around a loader's sampler, to note what is predicted."""
    return type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"


def predict_by_tokens(batch_sampler: Any, cursor: Any) -> None:
    """Have that note the cursor's own batches, and not batches of a fixed size."""
    batch_sampler._batch_sampler = _TokenBatches(cursor)


class _TokenBatches:
    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def __len__(self) -> int:
        return int(self._cursor.steps())

    def __iter__(self) -> Iterator[list[int]]:
        order = self._cursor.begin().order
        for start, stop in zip(order.edges, order.edges[1:], strict=False):
            yield order.indices[start:stop].tolist()


def adapt(attributes: dict[str, Any], methods: dict[str, Any]) -> None:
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
