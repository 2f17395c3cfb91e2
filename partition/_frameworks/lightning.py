"""What Lightning and Fabric need of a loader. Their users import nothing for it."""

from __future__ import annotations

import gc
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from partition._frameworks.guards import callers, is_fold_sampler
from partition._frameworks.ranks import require_data_parallel
from partition._order.cursors import Cursor, Pass
from partition._order.world import World

REPLACED_SAMPLER = (
    "(Lightning's overfit_batches replaces the sampler and splits the fold again; use "
    "limit_train_batches.)"
)
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_FROZEN_AT_START = 10_000  # at most, without a call of gc.freeze()
# By a loader's cursor: that of Lightning's copy, and the loader's last pass when it was copied.
_COPIES: weakref.WeakKeyDictionary[Cursor, tuple[Cursor, Pass | None]] = weakref.WeakKeyDictionary()
_GROUP = 'strategy.device_mesh["data_parallel"].get_group()'


def modules(name: str, packages: tuple[str, ...] = _TRAINERS) -> list[str]:
    """Return a module's names in the two distributions that have it."""
    return [f"{package}.{name}" for package in packages]


class Framework(NamedTuple):
    seed: int | None  # from seed_everything, on this rank
    counts_from_zero: bool  # as Fabric counts epochs, whatever was resumed


def detect(world: World) -> Framework | None:
    """Return what Lightning or Fabric asks for, if one is calling, and check its mesh."""
    frames = list(callers(*_TRAINERS, *_FABRICS))
    if not frames:
        return None
    for owner in (frame.f_locals.get("self", frame.f_locals.get("trainer")) for frame in frames):
        attributes = getattr(owner, "__dict__", {})
        if attributes.get("_num_iter_calls") == 0:
            strategy = _fabrics_mesh_strategy(attributes["_device"])
        else:
            strategy = getattr(attributes.get("trainer", owner), "strategy", None)
        place = getattr(strategy, "distributed_sampler_kwargs", None)
        if place and dist.is_initialized() and place["num_replicas"] < dist.get_world_size():
            require_data_parallel(world, place["rank"], place["num_replicas"], _GROUP)
    seed = os.environ.get("PL_GLOBAL_SEED")
    is_fabric = any(
        frame.f_globals["__name__"] in modules("wrappers", _FABRICS) for frame in frames
    )
    return Framework(int(seed) if seed else None, is_fabric)


def _fabrics_mesh_strategy(device: object) -> object:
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


class Prediction(NamedTuple):
    """What Lightning has put around a FoldSampler, to tell a writer what was predicted."""

    sampler: Any
    batch_size: int
    batches: list[list[int]]  # the source's rows in each batch so far


def prediction_record(batch_sampler: Any) -> Prediction | None:
    is_predicting = type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"
    if not (is_predicting and is_fold_sampler(getattr(batch_sampler, "sampler", None))):
        return None
    batches = vars(batch_sampler).setdefault("seen_batch_indices", [])
    return Prediction(batch_sampler.sampler, batch_sampler.batch_size, batches)


def pass_of_copy(cursor: Cursor) -> Pass | None:
    """Return the pass of Lightning's copy of a loader with the user's sampler, if that ran last."""
    copy, before = _COPIES.get(cursor, (None, None))
    return copy.last if copy is not None and cursor.last is before else None


def adapt(attributes: dict[str, Any], methods: dict[str, Callable[..., object]]) -> None:
    """Adjust a new loader's attributes. `methods` must not keep it, or its workers, alive."""
    attributes.update(methods)  # Fabric's wrapper copies attributes, and no methods
    for frame in callers(*modules("utilities.data")):
        original = getattr(frame.f_locals.get("dataloader"), "_cursor", None)
        if original is not None and original is not attributes["_cursor"]:
            _COPIES[original] = attributes["_cursor"], original.last
    # To predict, Lightning repeats the call and adds `batch_size=`, so that must be a keyword.
    names = attributes.get("__pl_saved_arg_names", ())
    if len(names) == len(attributes.get("__pl_saved_args", ())) > 1:
        first, *rest = attributes["__pl_saved_args"]
        keywords = dict(zip(names[1:], rest, strict=True)) | attributes["__pl_saved_kwargs"]
        attributes.update(
            __pl_saved_args=(first,), __pl_saved_arg_names=names[:1], __pl_saved_kwargs=keywords
        )
