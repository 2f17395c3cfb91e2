"""What a reader was given, in a form that is equal only where its result must be."""

from __future__ import annotations

import enum
import hashlib
import io
import os
import signal
import stat
import sys
import tarfile
import zipfile
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from partition._system.stamps import SECOND, TICK, file_system, is_local

if sys.platform == "linux":
    import fcntl

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_MADE_UP = ("proc", "sysfs", "cgroup", "cgroup2")  # their files change and keep their stamps


class Unkeyable(TypeError):
    """Nothing says for certain when this value or source is the same again."""


def spell(value: Any) -> str:
    """Return text that stands for a plain value.

    >>> spell((1, 1.0, True, "1", np.float32))
    "tuple(1,1.0,True,'1',numpy.float32)"
    """
    kind = type(value)
    if kind in _SCALARS:
        return repr(value)
    if kind is dict:
        return "dict" + spell(list(value.items()))
    if isinstance(value, tuple | list) and not getattr(value, "__dict__", None):
        return f"{kind.__name__}({','.join(map(spell, value))})"
    if isinstance(value, enum.Enum):
        return f"{kind.__qualname__}.{value.name}{spell([value.value])}"
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        return f"{value.dtype!r}{value.tobytes()!r}"
    if isinstance(value, PurePath | np.dtype | torch.dtype | torch.device):
        return repr(value)
    if kind is type and value.__module__ in ("builtins", "numpy"):
        return f"{value.__module__}.{value.__name__}"
    raise Unkeyable(kind.__name__)


def digest(facts: str) -> bytes:
    return hashlib.sha256(facts.encode(errors="surrogatepass")).digest()[:16]


class Identity(NamedTuple):
    """A file as it is now, or some bytes."""

    facts: str
    size: int
    file: str | int | None = None  # its path or its descriptor
    changed: int = 0
    is_local: bool = False

    def is_trustworthy(self, since: int) -> bool:
        """Say whether any later write is sure to change this identity.

        A file written after `since`, when the access began, may also be a temporary one.
        """
        if self.file is None:
            return True
        tick = TICK if self.changed % SECOND else 2 * SECOND  # some keep only whole seconds
        return self.changed + tick <= since and not (self.is_local and _has_writer(self.file))


def identify(source: Any, most: int = sys.maxsize) -> Identity:
    """Identify a path, an open file, or at most `most` bytes in memory or in an archive."""
    if _is_file(source):
        return _of_file(os.fstat(source.fileno()), source.fileno())
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        return _of_file(os.stat(path), path, os.path.splitext(path)[1])  # which may name a format
    content = _content(source, most)
    if len(content) > most:
        raise Unkeyable("hashing all these bytes would take longer than decoding a few")
    return Identity(hashlib.sha256(content).hexdigest(), len(content))


def _is_file(stream: object) -> bool:
    raw = stream.raw if type(stream) is io.BufferedReader else stream
    return type(raw) is io.FileIO


def _of_file(status: os.stat_result, file: str | int, suffix: str = "") -> Identity:
    if not stat.S_ISREG(status.st_mode) or file_system(status.st_dev) in _MADE_UP:
        raise Unkeyable("not a regular file")
    # A device's number can change with a reboot, and nanoseconds tell files apart without it.
    device = None if status.st_ctime_ns % SECOND else status.st_dev
    facts = f"{device} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return Identity(
        f"{facts} {suffix!r}", status.st_size, file, status.st_ctime_ns, is_local(status.st_dev)
    )


def _content(source: Any, most: int) -> bytes | memoryview:
    kind = type(source)
    if kind is memoryview:
        return source.cast("B")  # type: ignore[no-any-return]
    if kind is io.BytesIO:
        return source.getvalue()  # type: ignore[no-any-return]
    # Going back in a compressed tar would mean reading it again from its start.
    is_in_tar = kind is tarfile.ExFileObject and _is_file(source.raw.fileobj)
    if not (is_in_tar or (kind is zipfile.ZipExtFile and source.seekable())):
        raise Unkeyable(kind.__name__)
    position = source.tell()
    try:
        source.seek(0)
        return source.read(most + 1 if most < 2**30 else -1)  # type: ignore[no-any-return]
    finally:
        source.seek(0)
        source.seek(position)


def drop_buffer(source: object) -> None:
    """Make an open file read what is on disk now, and not what it had read ahead."""
    if type(source) is io.BufferedReader:
        position = source.tell()
        source.seek(0, os.SEEK_END)
        source.seek(position)


def _has_writer(file: str | int) -> bool:
    """Say so, since writes through a mapping, such as np.memmap's, leave the stamp as it is."""
    descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK) if isinstance(file, str) else file
    try:
        # A read lease is refused while there is a writer. One that comes just now sends a signal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # only its owner may ask
    finally:
        if isinstance(file, str):
            os.close(descriptor)
    return False
