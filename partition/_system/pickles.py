"""Pickles that outlive a release: they name `partition._restore` and hold plain values."""

from __future__ import annotations

import copyreg
import importlib.abc
import importlib.machinery
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, SupportsIndex, TypeVar

MARSHAL = 2  # its last version whose bytes do not depend on which values are one object
_KINDS: dict[str, type[Stored]] = {}
_S = TypeVar("_S", bound="Stored")


class Stored:
    """A class whose pickles are a stored format: `class Fold(Stored, stored_as="Fold")`.

    The attributes in `_packed` are stored as what `_pack()` returns. All others are pickled as
    usual: a subclass's own, and the user's functions, which may refer back to the object.
    """

    _packed: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, stored_as: str | None = None, **options: object) -> None:
        super().__init_subclass__(**options)
        if stored_as is not None:
            _KINDS[stored_as] = cls

    def _pack(self) -> dict[str, object]:
        """Return plain values, arrays and other Stored objects, under keys that never change."""
        raise NotImplementedError

    def _unpack(self, values: dict[str, Any]) -> None:
        raise NotImplementedError

    def _upgrade(self, state: Any) -> None:
        """Take the state that a release before these pickles stored, with `_legacy`'s help."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        usual = super().__reduce_ex__(2)
        if usual[0] is not copyreg.__newobj__:  # type: ignore[attr-defined]
            return usual  # from a subclass's own __reduce__
        state = usual[2]
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name not in self._packed}
        name = next((name for name, kind in _KINDS.items() if kind is type(self)), None)
        return _restore, (name or type(self), self._pack()), state

    def __setstate__(self, state: Any) -> None:
        if vars(self):
            vars(self).update(state)
        else:  # it did not come through _restore
            self._upgrade(state)

    def __copy__(self: _S) -> _S:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def _restore(kind: str | type[Stored], values: dict[str, Any]) -> Stored:
    """Return the object that was pickled. `kind` is a stored name, or the user's subclass."""
    restored = object.__new__(_KINDS[kind] if isinstance(kind, str) else kind)
    restored._unpack(values)
    return restored


_restore.__module__ = "partition"


class ReleasedModules(importlib.abc.MetaPathFinder):
    """The last finder asked, so it hears only of modules that no longer exist."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("partition."):
            return None
        from partition._legacy.names import module_spec

        return module_spec(name)


def released_names(module: str) -> Callable[[str], Any]:
    """Return the `__getattr__` for a module that has lost a name that old pickles ask it for."""

    def find(name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        from partition._legacy.names import attribute

        return attribute(module, name)

    return find
