"""Loaders and samplers, as earlier releases pickled them."""

from __future__ import annotations

from typing import Any

from partition._legacy.stand_in import StandIn
from partition._order.cursors import Batching, RowMap
from partition._order.sampler_cursor import SamplerCursor
from partition._order.schedule_cursor import ScheduleCursor
from partition._order.state import LoaderState
from partition._serve.row_maps import FixedRows, row_map_of
from partition._serve.sampler import FoldSampler, cursor_of
from partition._serve.schedules import Weights


def sampler_attributes(state: dict[str, Any]) -> dict[str, object]:
    dataset = state["dataset"]
    del state["seed"]
    old = vars(state["_cursor"]) if "_cursor" in state else state
    rows = _rows(dataset, old) if "holder" in old else row_map_of(dataset, old["shuffle"])
    by_row = isinstance(rows, FixedRows) and rows.shuffle is not None
    cursor = ScheduleCursor(rows, old.pop("shuffle"), old.pop("epoch"), by_row)
    if "_cursor" not in state:  # of the first release
        cursor.exchange = state.pop("_exchange")
    else:
        cursor.exchange = old["exchange"]
        cursor.seed = old["seed"]
        cursor.facts = old["facts"]
        cursor.offset = old["_offset"]
        cursor.resume = old["resume"]
        cursor.reached = _reached(old["current"], old["world"].size)
        keywords = getattr(old["make_schedule"], "keywords", {})
        cursor.budget = keywords.get("budget")
        if "weights" in keywords:
            cursor.weights = Weights(dataset, keywords["weights"].args[-1])
    cursor.is_told_epochs = cursor.epoch != 0 and cursor.resume is None
    return state | {"_cursor": cursor}


def _rows(dataset: object, cursor: dict[str, Any]) -> RowMap:
    """Ask nothing of the dataset, which is still empty if it holds its own sampler."""
    holder: RowMap = cursor["holder"]
    if not isinstance(holder, StandIn):
        return holder
    old = vars(holder)
    is_view = "_dataset" not in old
    rows = FixedRows(dataset, old["world"], old["seed"], cursor["shuffle"] if is_view else None)
    rows.is_whole = is_view
    rows.is_default = old.get("is_default", False)
    rows.source = old.get("source")
    return rows


def _reached(current: StandIn | None, world_size: int) -> LoaderState | None:
    if current is None or not vars(current)["is_counted"]:
        return None
    old = vars(current)
    start: LoaderState = old["start"]
    is_over = old["received"] >= old["order"].longest
    return start.following if is_over else start.after(world_size, old["received"])


def loader_attributes(state: dict[str, Any]) -> dict[str, object]:
    for name in (
        "_progress",
        "_has_seeded",
        "_delivery",
        "_order",
        "state_dict",
        "load_state_dict",
    ):
        state.pop(name, None)
    for name in ("seed", "weights", "max_tokens", "pad", "batch_transform"):
        state.setdefault(name, None)
    batches, sampler, old = state["batch_sampler"], state["sampler"], state.get("_cursor")
    indices = sampler if batches is None else batches
    if isinstance(old, SamplerCursor):
        was = vars(old)
        rows = row_map_of(state["dataset"], shuffle=False)
        cursor = SamplerCursor(indices, was["_is_batched"], state["dataset"], rows)
        cursor.counted_epoch = was["_epoch"]
        cursor.offset = was["_offset"]
        cursor.first |= was["_first"]
        cursor.resume = was["resume"]
        return state | {"_cursor": cursor, "_reader": cursor, "_iterator": None}
    is_wrapped = not isinstance(sampler, FoldSampler)
    own = cursor_of(batches.sampler if is_wrapped else sampler)
    own.batching = Batching(state["batch_size"] or 1, state["drop_last"])
    reader = SamplerCursor(indices, True, state["dataset"], own.rows) if is_wrapped else own
    return state | {"_cursor": own, "_reader": reader, "_iterator": None}
