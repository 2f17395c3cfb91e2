"""Datasets and their stores, as earlier releases pickled them."""

from __future__ import annotations

from functools import partial
from typing import Any

from partition._legacy.format1 import migrate
from partition._legacy.stand_in import StandIn
from partition._load.fold_placement import FoldPlacement
from partition._load.job_placement import JobPlacement, Share
from partition._load.machine_placement import MachinePlacement
from partition._load.placements import Placement
from partition._serve.dataset import PreloadedDataset
from partition._store.store import Store


def _placement(store: Store, attributes: dict[str, Any]) -> Placement:
    kind = MachinePlacement if attributes.pop("_is_shared") else FoldPlacement
    for name in ("_length", "_generation", "_known", "_packer"):
        del attributes[name]
    return kind(attributes.pop("_fold"), store, attributes.pop("_signature"))


NAMES: dict[str, Any] = {
    "_loading.dataset.PreloadedDataset": PreloadedDataset,
    "_store.leaves.Leaf": StandIn,
    "_store.leaves.Flat": StandIn,
    "_store.leaves._Pickler": StandIn,
    "_store.records.Lane": StandIn,
    "_store.records.Layout": StandIn,
    "_store.records.Records": StandIn,
    "_store.shelf.Shelf": StandIn,
    "_store.records._copy": migrate,
    "_store.shelf._copy": lambda store, note: partial(_placement, store),
    "_preload.fold_placement.FoldPlacement": FoldPlacement,
    "_preload.job_placement.JobPlacement": JobPlacement,
    "_preload.job_placement.Share": Share,
    "_preload.machine_placement.MachinePlacement": MachinePlacement,
}
