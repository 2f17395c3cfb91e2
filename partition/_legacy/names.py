"""The private names that the pickles of earlier releases hold, and what opens each today."""

from __future__ import annotations

import importlib.abc
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from partition._legacy import datasets, files, folds, loaders, tables

NAMES: dict[str, Any] = datasets.NAMES | files.NAMES | folds.NAMES | loaders.NAMES | tables.NAMES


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
