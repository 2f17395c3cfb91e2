"""What an Accelerator says of its mesh, and what it must be told of our loaders."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader

from partition._frameworks.ranks import require_data_parallel
from partition._order.world import SUBGROUP, World, group_is_up

_T = TypeVar("_T")
_MICRO_BATCH = "train_micro_batch_size_per_gpu"


def peers(accelerator: Accelerator) -> int:
    """Return how many neighbouring processes work on the same batch."""
    if (plugin := getattr(accelerator.state, "deepspeed_plugin", None)) is not None:
        return max(1, int(plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 1)))
    mesh = getattr(accelerator, "torch_device_mesh", None)
    names = () if mesh is None else mesh.mesh_dim_names
    return math.prod(mesh[name].size() for name in ("tp", "cp") if name in names)  # type: ignore[index]


def data_parallel(world: World, accelerator: Accelerator, is_movable: bool) -> tuple[int, int]:
    """Return the rank and size by which rows are dealt, refusing a world at odds with the mesh.

    Args:
        is_movable: Whether the rows can be dealt by another world than their dataset's.
    """
    count = peers(accelerator)
    rank, size = accelerator.process_index // count, accelerator.num_processes // count
    if is_movable and (count > 1 or not (world.source == SUBGROUP or world.size > 1)):
        return rank, size
    if count > 1:
        group = f'init_device_mesh("{accelerator.device.type}", {size, count}).get_group(0)'
        require_data_parallel(world, rank, size, group)
    elif accelerator.distributed_type == "MEGATRON_LM" and not world.is_chosen:
        raise RuntimeError(
            "Megatron-LM's model-parallel peers need the same rows. Build the dataset with "
            "fold=partition(source, process_group=mpu.get_data_parallel_group())."
        )
    return (world.rank, world.size) if world.is_chosen or not is_movable else (rank, size)


def batch_share(accelerator: Accelerator, size: int | None, ranks: int) -> int:
    """Return how much of a batch of this size each rank takes."""
    if not accelerator.split_batches or ranks == 1:
        return size or 1
    if size is None or size % ranks:
        raise ValueError(
            f"split_batches=True divides each batch among {ranks} ranks, so it needs a batch size "
            f"that is a multiple of {ranks}, and no max_tokens=."
        )
    return size // ranks


def from_all(value: _T) -> list[_T]:
    """Return the value of each process of the job. Collective."""
    if not group_is_up() or dist.get_world_size() == 1:
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def tell_deepspeed(accelerator: Accelerator, loader: DataLoader[Any]) -> None:
    """Fill in an `auto` batch size, which DeepSpeed takes from the loaders that prepare() gets."""
    plugin = getattr(accelerator.state, "deepspeed_plugin", None)
    if plugin is None or loader.batch_size is None:
        return
    size = loader.batch_size // (accelerator.num_processes if accelerator.split_batches else 1)
    if plugin.is_auto(_MICRO_BATCH):
        plugin.partition_batch_sizes = []
    if (sizes := getattr(plugin, "partition_batch_sizes", None)) is not None:
        sizes.append(size)
        plugin.deepspeed_config[_MICRO_BATCH] = (min if plugin.is_train_batch_min else max)(sizes)


def save_samplers_with(accelerator: Accelerator) -> None:
    accelerator.register_save_state_pre_hook(partial(_save, accelerator))
    accelerator.register_load_state_pre_hook(partial(_load, accelerator))


def _with_samplers(accelerator: Accelerator) -> Iterator[tuple[str, Any]]:
    """Yield the loaders whose state is each rank's own, and the names of their files."""
    for number, loader in enumerate(accelerator._dataloaders):
        if not getattr(loader, "is_own_order", True):
            yield f"fold_loader_{number}", loader


def _save(accelerator: Accelerator, models: object, weights: object, folder: str) -> None:
    for name, loader in _with_samplers(accelerator):
        write_state(Path(folder), name, accelerator.process_index, loader.state_dict())


def _load(accelerator: Accelerator, models: object, folder: str) -> None:
    for name, loader in _with_samplers(accelerator):
        if (state := read_state(Path(folder), name, accelerator.process_index)) is not None:
            loader.load_state_dict(state)


def _path(folder: Path, name: str, rank: int) -> Path:
    return folder / (f"{name}.rank{rank}.json" if rank else f"{name}.json")


def write_state(folder: Path, name: str, rank: int, state: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _path(folder, name, rank).write_text(json.dumps(state))


def read_state(folder: Path, name: str, rank: int) -> dict[str, Any] | None:
    """Return a rank's own loader state in a checkpoint's folder, or else rank 0's."""
    paths = (path for path in (_path(folder, name, rank), _path(folder, name, 0)) if path.exists())
    return next((json.loads(path.read_text()) for path in paths), None)
