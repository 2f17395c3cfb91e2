"""Loaders and samplers, as earlier releases pickled them."""

from __future__ import annotations

from typing import Any

from partition._legacy.stand_in import StandIn
from partition._order.cursors import Batching
from partition._order.row_map import RowMap
from partition._order.sampler_cursor import SamplerCursor
from partition._order.schedule_cursor import ScheduleCursor
from partition._order.state import LoaderState
from partition._serve.dataset import PreloadedDataset
from partition._serve.loader import FoldLoader
from partition._serve.row_maps import OwnRows, PreloadedRows, ViewRows, is_whole
from partition._serve.sampler import FoldSampler, cursor_of
from partition._serve.schedules import Weights

NAMES: dict[str, Any] = {
    "_loading.bookmark.Bookmark": StandIn,
    "_loading.dataset.Position": StandIn,
    "_loading.dataset.Batches": StandIn,
    "_loading.delivery.Delivery": StandIn,
    "_loading.delivery._Feed": StandIn,
    "_loading.delivery._Crossing": StandIn,
    "_loading.delivery._AsArray": StandIn,
    "_loading.loader.FoldLoader": FoldLoader,
    "_loading.loader.Progress": StandIn,
    "_loading.sampler.Visit": StandIn,
    "_loading.sampler.FoldSampler": FoldSampler,
    "_loading.sampler._Indices": StandIn,
    "_order.cursor.Cursor": StandIn,
    "_order.cursor.Pass": StandIn,
    "_serve.delivery.Delivery": StandIn,
    "_serve.ordering._Own": StandIn,
    "_serve.ordering._View": StandIn,
    "_serve.ordering._weights": StandIn,
    "integrations._lightning_state.load_state_dict": StandIn,
    "integrations._lightning_state.state_dict": StandIn,
}


def sampler_attributes(state: dict[str, Any]) -> dict[str, Any]:
    dataset, seed = state["dataset"], state.pop("seed")
    if "_cursor" not in state:  # of the first release
        cursor = ScheduleCursor(_rows(dataset, seed), state.pop("shuffle"), state.pop("epoch"))
        cursor.exchange = state.pop("_exchange")
    else:
        old = vars(state["_cursor"])
        cursor = ScheduleCursor(_rows(dataset, seed, old["shuffle"]), old["shuffle"], old["epoch"])
        cursor.exchange = old["exchange"]
        cursor.seed = old["seed"]
        cursor.facts = old["facts"]
        cursor.offset = old["_offset"]
        cursor.resume = old["resume"]
        cursor.reached = _reached(old["current"], old["world"].size)
        keywords = getattr(old["make_schedule"], "keywords", {})
        cursor.budget = keywords.get("budget")
        if "weights" in keywords:
            given = keywords["weights"].args[-1]
            by = "field" if isinstance(given, str | int) else "index"
            cursor.weights = Weights(dataset, cursor.rows, given, by)
    cursor.is_told_epochs = cursor.epoch != 0 and cursor.resume is None
    return state | {"_cursor": cursor}


def _rows(dataset: Any, seed: int, shuffle: bool = True) -> RowMap:
    if isinstance(dataset, PreloadedDataset):
        return PreloadedRows(dataset)
    return ViewRows(dataset, shuffle) if is_whole(dataset) else OwnRows(dataset, seed)


def _reached(current: StandIn | None, world_size: int) -> LoaderState | None:
    if current is None or not vars(current)["is_counted"]:
        return None
    start: LoaderState
    start, order, received = map(vars(current).__getitem__, ("start", "order", "received"))
    if received < order.longest:
        return start.after(world_size, received)
    return LoaderState(start.epoch + 1, start.history, follows_end=True, seed=start.seed)


def loader_attributes(state: dict[str, Any]) -> dict[str, Any]:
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
        rows = _rows(state["dataset"], 0, shuffle=False)
        cursor = SamplerCursor(indices, was["_is_batched"], state["dataset"], rows)
        cursor.counted_epoch = was["_epoch"]
        cursor.is_told = was["_is_set"]
        cursor.offset = was["_offset"]
        cursor.first = was["_first"]
        cursor.resume = was["resume"]
        return state | {"_cursor": cursor, "_reader": cursor, "_iterator": None}
    is_wrapped = not isinstance(sampler, FoldSampler)
    own = cursor_of(batches.sampler if is_wrapped else sampler)
    own.batching = Batching(state["batch_size"] or 1, state["drop_last"])
    reader = SamplerCursor(indices, True, state["dataset"], own.rows) if is_wrapped else own
    return state | {"_cursor": own, "_reader": reader, "_iterator": None}
