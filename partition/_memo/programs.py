"""Which files another program reads. Only its command line can tell, and only for some programs."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from typing import NamedTuple

# They read the files that they are given, and no others.
_TAKE_PLAYLISTS = frozenset({"ffmpeg", "ffprobe", "sox", "soxi"})
_KNOWN = _TAKE_PLAYLISTS.union(
    ["flac", "lame", "oggdec", "opusdec", "sph2pipe", "djpeg", "dwebp", "pdftoppm", "pdftotext"],
    ["cat", "gzip", "gunzip", "zcat", "bzip2", "bzcat", "xz", "xzcat", "zstd", "zstdcat", "lz4"],
)
_SHELLS = ("sh", "bash", "dash")
_EXPANDED = re.compile(r"[$`*?\[{~;&|<>()\n]")
# Patterns, URLs, playlists and scripts stand for files that they do not name.
_INDIRECT = re.compile(
    r"%\d*d|://|^concatf?$|^concatf:|^glob$|^lavfi$|^\||^-/|_script\b"
    r"|\.(m3u8?|pls|mpd|ffconcat|ffcat|txt|sdp)$",
    re.IGNORECASE,
)
_SEPARATORS = re.compile(r"[=:,;|'\[\]]")  # of ffmpeg's filters, as in movie=logo.png[logo]


class Inputs(NamedTuple):
    paths: list[str]  # of the program and of all that may be a file on its command line
    are_all: bool


def inputs_of(command: Sequence[object], folder: object = None) -> Inputs:
    """Return what a program reads that is started in `folder`.

    >>> inputs_of(["sh", "-c", "sox 'a b.wav' -"]).are_all, inputs_of(["python", "a.py"]).are_all
    (True, False)
    """
    words = [os.fsdecode(word) for word in command if isinstance(word, str | bytes | os.PathLike)]
    if len(words) == 3 and os.path.basename(words[0]) in _SHELLS and words[1] == "-c":
        try:
            unquoted = re.sub(r"'[^']*'", "", words[2])
            words = [] if _EXPANDED.search(unquoted) else shlex.split(words[2])
        except ValueError:
            words = []
    program = os.path.basename(words[0]) if words else ""
    is_indirect = program in _TAKE_PLAYLISTS and any(map(_INDIRECT.search, words))
    words[:1] = filter(None, map(shutil.which, words[:1]))
    parts = [part for word in words for part in (word, *_SEPARATORS.split(word)) if part]
    start = os.fsdecode(folder) if isinstance(folder, str | bytes | os.PathLike) else ""
    paths = [os.path.join(start, part) for part in dict.fromkeys(parts)]
    return Inputs(paths, program in _KNOWN and not is_indirect)
