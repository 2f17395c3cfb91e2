"""What the ranks of a framework must have in common: a seed, and among mesh peers their rows."""

from __future__ import annotations

import hashlib
import json
from collections import Counter

import torch.distributed as dist

from partition._order.world import World, group_is_up

_ASKED: Counter[str] = Counter()


def first_ranks_seed(seed: int | None, order: object, world: World) -> int | None:
    """Return rank 0's seed for this order, since scripts often add the rank to theirs.

    It goes through the store, so that rank 0 waits for nobody and may look at a batch alone.
    """
    if world.size == 1 or not group_is_up() or dist.get_world_size() == 1:
        return seed
    name = hashlib.sha256(repr(order).encode()).hexdigest()[:16]
    _ASKED[name] += 1
    store, key = dist.distributed_c10d._get_default_store(), f"partition/seed/{name}/{_ASKED[name]}"
    if dist.get_rank() == 0:
        store.set(key, json.dumps(seed))
        return seed
    try:
        first: int | None = json.loads(store.get(key))
    except RuntimeError as error:
        raise RuntimeError(
            "A shuffled loader takes the framework's seed from rank 0, which has not started a "
            "loader over the same data. Run it on every rank, or pass FoldLoader seed=."
        ) from error
    if store.add(f"{key}/read", 1) == dist.get_world_size() - 1:  # a restart may keep the store
        store.delete_key(f"{key}/read")
        store.delete_key(key)
    return first


def require_data_parallel(world: World, rank: int, size: int, group: str) -> None:
    """Raise unless rows are dealt by the mesh's data-parallel `rank` and `size`.

    Args:
        world: By which they are dealt.
        group: How the user gets hold of the right process group.
    """
    if (world.rank, world.size) != (rank, size) and not (world.is_chosen and world.size == 1):
        raise RuntimeError(
            f"The rows are dealt to this process as rank {world.rank} of {world.size}, but it is "
            f"data-parallel rank {rank} of {size}, and its tensor- or context-parallel peers need "
            f"the same rows. Build the dataset with fold=partition(source, process_group={group})."
        )
