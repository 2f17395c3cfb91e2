"""Datasets and their stores, as earlier releases pickled them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from partition._load.fold_placement import FoldPlacement
from partition._load.placement import Placement
from partition._order.fold import Fold, sampler_positions
from partition._order.sharding import digest
from partition._order.shuffles import inverse
from partition._store.store import Store
from partition._system.pickles import Stored, _restore

_JOB_LAYOUT = ("_edges", "_servers", "_bases", "_row_bytes", "_decodes")


def dataset_attributes(state: dict[str, Any]) -> dict[str, object]:
    if "_placement" not in state:  # the first release's
        state["_placement"] = state.pop("_shelf")(state)
    return state


def shelf(store: Store, note: object) -> Callable[[dict[str, Any]], Placement]:
    return partial(_placement, store)


def _placement(store: Store, attributes: dict[str, Any]) -> Placement:
    kind = Placement if attributes.pop("_is_shared") else FoldPlacement
    for name in ("_length", "_generation", "_known", "_packer"):
        del attributes[name]
    return kind(attributes.pop("_fold"), store, attributes.pop("_signature"))


def placement_values(state: dict[str, Any]) -> dict[str, object]:
    """Return what a placement is stored as today, for its attributes in release f174433."""
    split = state.get("split_among")
    return {
        "fold": state["_fold"],
        "store": state["_versions" if "_versions" in state else "_store"],
        "source": state["source"],
        "seed": state["seed"],
        "errors": state.get("errors", ()),
        "split_among": split and (split.rank, split.size, split.source),
        "is_default": state.get("is_default", False),
        "lists": (),
        "layout": tuple(map(state.get, _JOB_LAYOUT)),
    }


def in_sampler_order(store: Store, fold: Fold, name: str) -> Store | None:
    """Return a released cache entry's samples by the fold's positions, if `name` is this fold's."""
    positions = sampler_positions(fold)
    if positions is None:
        return store if name == digest(fold.indices) else None
    return store.with_slots(inverse(positions)) if name == digest(fold.indices[positions]) else None


def store_from_bytes(content: bytes, schema: list[object]) -> Stored:
    return _restore("Store", {"content": content, "schema": schema})
