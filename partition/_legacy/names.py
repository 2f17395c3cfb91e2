"""The private names that the pickles of earlier releases hold, and what opens each today."""

from __future__ import annotations

import importlib.abc
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from partition._legacy import datasets
from partition._legacy.format1 import migrate
from partition._legacy.stand_in import StandIn
from partition._load.fold_placement import FoldPlacement
from partition._load.job_placement import JobPlacement
from partition._load.placement import Placement
from partition._order.fold import Fold
from partition._order.sharding import Exchange, Sharding
from partition._order.world import World
from partition._serve.dataset import PreloadedDataset
from partition._serve.loader import FoldLoader
from partition._serve.sampler import FoldSampler
from partition._sources.files.rows import RowReader
from partition._sources.tables.table import Table

# These open as today's, which take their old attributes in `_upgrade`.
_SUCCEEDED: dict[str, object] = {
    "_folds.discovery.Seat": World,
    "_folds.fold.Fold": Fold,
    "_folds.plan.Plan": Sharding,
    "_folds.plan.Step": Exchange,
    "_loading.dataset.PreloadedDataset": PreloadedDataset,
    "_loading.loader.FoldLoader": FoldLoader,
    "_loading.sampler.FoldSampler": FoldSampler,
    "_preload.fold_placement.FoldPlacement": FoldPlacement,
    "_preload.job_placement.JobPlacement": JobPlacement,
    "_preload.machine_placement.MachinePlacement": Placement,
    "_sources.files.reader.Reader": RowReader,
    "_store.records._copy": migrate,
    "_store.shelf._copy": datasets.shelf,
    "_store.store.from_bytes": datasets.store_from_bytes,
    "_store.versioned.VersionedStore": lambda store: store,
    "_tables.table.Table": Table,
}
# These open as StandIns, which the other modules of this package read.
_GONE = {
    "_folds.passes": "Leg Pass",
    "_folds.plan": "Deal",
    "_loading.bookmark": "Bookmark",
    "_loading.dataset": "Batches Position",
    "_loading.delivery": "Delivery _AsArray _Crossing _Feed",
    "_loading.loader": "Progress",
    "_loading.sampler": "Visit _Indices",
    "_order.cursor": "Cursor Pass",
    "_order.draws": "WeightedSchedule",
    "_preload.job_placement": "Share",
    "_serve.delivery": "Delivery",
    "_serve.ordering": "_Own _View _weights",
    "_sources.files.archives": "Tar Zip",
    "_sources.files.folders": "LocalFolder RemoteFiles RemoteFolder",
    "_sources.files.patterns": "Pattern",
    "_sources.tables.binary.ipc": "Ipc",
    "_sources.tables.binary.parquet": "Parquet",
    "_sources.tables.binary.read_ahead": "ReadAhead _Sweep",
    "_sources.tables.dtypes": "Wanted",
    "_sources.tables.files": "File",
    "_sources.tables.infer.type_scan": "Evidence",
    "_sources.tables.options": "Options",
    "_sources.tables.remote.blob": "Blob",
    "_sources.tables.remote.location": "Remote Stat",
    "_sources.tables.remote.spool": "Spool",
    "_sources.tables.text.lines": "Lines",
    "_sources.tables.text.row_index": "Chunk Shape",
    "_sources.tables.zipped": "Zipped",
    "_store.leaves": "Flat Leaf _Pickler",
    "_store.records": "Lane Layout Records",
    "_store.shelf": "Shelf",
    "_tables.binary.arrays": "Npy Pt _Arrays",
    "_tables.binary.ipc": "Ipc",
    "_tables.binary.parquet": "Parquet",
    "_tables.dtypes": "Wanted",
    "_tables.files": "File",
    "_tables.listing": "Entry _Disk _Remote",
    "_tables.options": "Options",
    "_tables.rows": "Rows",
    "_tables.text.census": "Block Census Fault Shape",
    "_tables.text.delimited": "Delimited",
    "_tables.text.dialect": "Dialect",
    "_tables.text.json_readers": "JsonDocument JsonLines _Column _Json",
    "_tables.text.lines": "Lines",
    "_tables.text.spellings": "Kind Notation",
    "_tables.text.splitting": "Split Syntax",
    "_tables.text.stream": "Cursor Text",
    "_tables.text.survey": "Evidence Survey",
    "integrations._lightning": "_TokenBatches",
    "integrations._lightning_state": "_set_up_again load_state_dict state_dict",
}
NAMES = _SUCCEEDED | {
    f"{module}.{name}": StandIn for module, names in _GONE.items() for name in names.split()
}


def attribute(module: str, name: str) -> Any:
    try:
        return NAMES[f"{module}.{name}".removeprefix("partition.")]
    except KeyError:
        raise AttributeError(f"module {module!r} has no attribute {name!r}") from None


class _Loader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(attribute, module.__name__)


def module_spec(module: str) -> ModuleSpec | None:
    """Return how to make a module that is gone, or None if no release's pickle names it."""
    prefix = module.removeprefix("partition.") + "."
    is_named = any(name.startswith(prefix) for name in NAMES)
    return ModuleSpec(module, _Loader(), is_package=True) if is_named else None
