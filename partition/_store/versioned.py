"""VersionedStore: a store that its owner can replace while workers hold it."""

from __future__ import annotations

import os
import pickle
import struct
from multiprocessing.context import get_spawning_popen
from typing import Any

from partition._store.store import Store
from partition._store.writer import Writer
from partition._system.segment import Segment

_TORN = -1
_START = 1 << 16  # a multiple of every page size in use, so that the header is never freed


class VersionedStore:
    """Holds `store` at generation 0, and each later generation in the segment `home`.

    Workers map the same `home`. Its header has the generation, which tells them when to look
    again, and the place and size of that generation's description.
    """

    def __init__(self, store: Store, folder: str | None = None) -> None:
        self._store, self._home, self._owner = store, Segment.create(folder), os.getpid()
        self._generation, self._note, self._floor = 0, None, _START
        self._header = self._home.map(24).cast("q")

    @property
    def generation(self) -> int:
        return self._header[0]

    def current(self) -> Store:
        """Return the newest store."""
        if self._header[0] != self._generation:
            generation, offset, size = self._header
            self.expect(generation)
            text = bytes(self._home.map(offset + size)[offset:])
            self.expect(generation)
            layout, self._note = pickle.loads(text)
            self._store = self._store if layout is None else Store(self._home, *layout)
            self._generation = generation
        return self._store

    def note(self) -> Any:
        """Return what the owner published along with the newest store."""
        self.current()
        return self._note

    def expect(self, generation: int) -> None:
        """Raise unless this still holds `generation`, whole."""
        if self._header[0] == _TORN:
            raise RuntimeError(
                "This dataset cannot be read: an exchange is under way, or one failed after rows "
                "had left this rank. After a failure, build the dataset again."
            )
        if self._header[0] != generation:
            raise RuntimeError(
                "The dataset's rows were exchanged after this iterator started, so the rest of "
                "its epoch is gone. Call set_epoch() or exchange() before iterating."
            )

    def writer(self, length: int) -> Writer:
        return Writer(Segment.create(self._home.folder), length, self._beside)

    def _beside(self, nbytes: int) -> tuple[Segment, int] | None:
        """Return a place in `home` that neither this store nor one that was lent takes."""
        if self._home.folder is not None:
            return None
        old = self._store
        is_free = old.segment is not self._home or self._floor + nbytes + _START <= old.start
        return self._home, self._floor if is_free and not self._is_lent() else _behind(old)

    def _is_lent(self) -> bool:
        return self._store.segment is self._home and self._store.is_lent

    def withdraw(self) -> None:
        """Make the store unreadable until `publish`, so that it can be taken apart."""
        if os.getpid() != self._owner:
            raise RuntimeError("Only the process that built a dataset can exchange its rows.")
        self._home.write(0, struct.pack("=q", _TORN))

    def publish(self, writer: Writer | None, note: Any) -> None:
        """Make the writer's samples the store. None says that it has been changed in place."""
        old, self._note = self._store, note
        if writer is not None:
            if self._is_lent():
                self._floor = _behind(old)
            elif old.segment is self._home:
                self._home.release(old.start, _behind(old))
            self._store = writer.finish(self._home, self._floor)
        new, is_home = self._store, self._store.segment is self._home
        text = pickle.dumps(((new.start, new.schema, new.room) if is_home else None, note))
        self._home.write(offset := new.end if is_home else _START, text)
        self._generation += 1
        self._home.write(8, struct.pack("=qq", offset, len(text)))
        self._home.write(0, struct.pack("=q", self._generation))

    @property
    def pickled_generation(self) -> int:
        """A worker goes on from this one, and a copy starts anew."""
        return 0 if get_spawning_popen() is None else self.generation

    def __reduce__(self) -> tuple[Any, ...]:
        store = self.current()
        if get_spawning_popen() is None:
            return VersionedStore, (store,)
        return object.__new__, (VersionedStore,), vars(self) | {"_header": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _header=state["_home"].map(24).cast("q"))


def _behind(store: Store) -> int:
    return store.end + -store.end % _START
