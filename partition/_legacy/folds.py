"""Folds and PackedLists, as earlier releases pickled them."""

from __future__ import annotations

from typing import Any

_SHARDING = ("total", "world_size", "seed", "shuffle", "drop_last", "pad", "rows", "classes")


def fold_values(state: dict[str, Any]) -> dict[str, object]:
    sharding, world = vars(state["_plan"]), state["_seat"]
    return {
        "sharding": {name: sharding[name] for name in _SHARDING},
        "world": (world.rank, world.size, world.source),
        "history": state["_route"],
        "ascending": False,
        "indices": state["_indices"],
    }


def packed_list_attributes(state: dict[str, Any]) -> dict[str, object]:
    # The first release's records open as a store.
    return {"_store" if name == "_records" else name: held for name, held in state.items()}
