"""Globs that mean the same on a disk, behind a URL and inside an archive."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

from fsspec.utils import glob_translate

WILDCARD = re.compile(r"[*?[]")
_EXTENSION = re.compile(r"(\.[A-Za-z0-9]+)+$")
_HIDDEN_NAMES = {
    *("__MACOSX", "Icon\r", "lost+found", "@eaDir", "#recycle", "__pycache__"),
    *("Thumbs.db", "thumbs.db", "desktop.ini", "Desktop.ini"),
    *("$RECYCLE.BIN", "$Recycle.Bin", "System Volume Information"),
}


class Pattern:
    """Steps such as `*` and `*.jpg`. A folder that matches stands for all that is in it.

    >>> [Pattern(["**", "*.jpg"]).matches(path) for path in ("a.jpg", "b/c/a.jpg", "a.png")]
    [True, True, False]
    """

    def __init__(self, steps: Sequence[str]) -> None:
        steps = [step if step == "**" else re.sub(r"\*+", "*", step) for step in steps]
        self._whole = re.compile(glob_translate("/".join([*steps, "**"])))
        self._leading = list(takewhile(lambda step: step != "**", steps))
        self.depth = len(self._leading)  # from here down, a match may lie in any folder

    def matches(self, path: str) -> bool:
        return bool(self._whole.match(path + "/"))

    def admits(self, folder: str, depth: int) -> bool:
        """Whether a match may lie in a folder of this name at this depth."""
        return depth >= self.depth or fnmatchcase(folder, self._leading[depth])


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is one that a system or a program keeps for itself."""
    return (name.startswith((".", "~$")) and name not in (".", "..")) or name in _HIDDEN_NAMES


def steps_of(path: str) -> list[str]:
    return [step for step in path.replace(os.sep, "/").split("/") if step not in ("", ".")]


def fixed_steps(steps: Sequence[str]) -> list[str]:
    """Return the steps before the first that has a wildcard."""
    return list(takewhile(lambda step: not WILDCARD.search(step), steps))


def in_any_case(steps: Sequence[str]) -> list[str]:
    """Return a glob whose extension matches in either letter case.

    >>> in_any_case(["A*", "*.mp3"]), in_any_case(["*.[j]pg"])
    (['A*', '*.[mM][pP]3'], ['*.[j]pg'])
    """
    if len(fixed_steps(steps)) == len(steps) or not (found := _EXTENSION.search(steps[-1])):
        return list(steps)
    either = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in found[0])
    return [*steps[:-1], steps[-1][: found.start()] + either]


def in_lower_case(step: str) -> str:
    """Undo `in_any_case`."""
    return re.sub(r"\[([a-z])[A-Z]\]", r"\1", step)


def spells_out_case(locations: Sequence[str]) -> bool:
    """Whether a list has globs such as `*.jpg` and `*.JPG`, which must not match a file twice."""
    return len({location.lower() for location in locations}) < len(set(locations))
