"""Open the pickles of the first release, which name modules and classes that are gone."""

from __future__ import annotations

import sys
from functools import partial
from types import ModuleType
from typing import Any

from partition._cache.fingerprint import RELEASED_NAMES
from partition._order.fold import Fold
from partition._order.sharding import Exchange, Sharding
from partition._order.world import World
from partition._preload.fold_placement import FoldPlacement
from partition._preload.machine_placement import MachinePlacement
from partition._preload.placements import Placement
from partition._serve.dataset import PreloadedDataset
from partition._serve.loader import FoldLoader
from partition._serve.sampler import FoldSampler
from partition._sources.tables import Table
from partition._store.format1 import migrate
from partition._store.store import Store

_MODULES = {
    "_folds": "discovery fold passes plan",
    "_loading": "bookmark dataset delivery loader sampler",
    "_store": "leaves records shelf",
    "_tables": "dtypes files listing options rows table",
    "_tables.binary": "arrays ipc parquet",
    "_tables.text": "census delimited dialect json_readers lines spellings splitting stream survey",
}


class _Gone(list[Any]):
    """Any other old object. It keeps its attributes, or its fields if it was a named tuple."""

    state_dict = load_state_dict = None  # a loader held these methods of its progress

    def __new__(cls, *fields: Any) -> _Gone:
        self = super().__new__(cls)
        self.extend(fields)
        return self


def _placement(store: Store, attributes: dict[str, Any]) -> Placement:
    kind = MachinePlacement if attributes.pop("_is_shared") else FoldPlacement
    for name in ("_length", "_generation", "_known", "_packer"):
        del attributes[name]
    return kind(attributes.pop("_fold"), store, attributes.pop("_signature"))


class _Rows(_Gone):
    def arguments(self) -> dict[str, Any]:
        """Return what makes the same Table."""
        old: Any = vars(self)
        files = [file for file, _ in old["_entries"]]
        dtype = {name: _dtype(*wanted) for name, wanted in old["_dtype"].items()}
        return dict(vars(old["_options"])) | {
            "path": [file.path for file in files],
            "columns": old["_columns"],
            "dtype": _dtype(*old["_one_dtype"]) if old["_one_dtype"] else dtype or None,
            "storage_options": files[0].storage,
        }


def _dtype(arrow: Any, pandas: Any) -> Any:
    return arrow if pandas is None else pandas


def install() -> None:
    kept = (Fold, Sharding, Exchange, World, Table, PreloadedDataset, FoldSampler, FoldLoader)
    found: dict[str, Any] = {RELEASED_NAMES[kind.__name__]: kind for kind in kept}
    found["partition._tables.rows.Rows"] = _Rows
    found["partition._store.records._copy"] = migrate
    found["partition._store.shelf._copy"] = lambda store, note: partial(_placement, store)

    def attribute(module: str, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return found.get(f"{module}.{name}", _Gone)

    for package, names in _MODULES.items():
        for name in names.split():
            module = ModuleType(f"partition.{package}.{name}")
            vars(module)["__getattr__"] = partial(attribute, module.__name__)
            sys.modules[module.__name__] = module
