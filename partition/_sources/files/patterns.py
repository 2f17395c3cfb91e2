"""Globs that mean the same on a disk and inside an archive, and ranges of shards."""

import re
from collections.abc import Sequence
from itertools import takewhile

from partition._sources.tables.remote.location import WILDCARD

_TOKEN = re.compile(r"\[!?\]?[^]]*\]|\*+|.", re.S)
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_SHARDS = 1_000_000


class Pattern:
    """Steps such as `*` and `*.jpg`. A folder that matches stands for all that is in it.

    >>> [Pattern(["**", "*.jpg"]).matches(path) for path in ("a.jpg", "b/c/a.jpg", "a.png")]
    [True, True, False]
    """

    def __init__(self, steps: Sequence[str] = ()) -> None:
        self._whole = re.compile("".join(map(_regex, steps)), re.S)
        fixed = takewhile(lambda step: step != "**", steps)
        self._by_depth = [re.compile(_regex(step), re.S) for step in fixed]

    def matches(self, path: str) -> bool:
        return bool(self._whole.match(path + "/"))

    def admits(self, name: str, depth: int) -> bool:
        """Whether a match may lie at or below a name at this depth."""
        return depth >= len(self._by_depth) or bool(self._by_depth[depth].match(name + "/"))


def _regex(step: str) -> str:
    if step == "**":
        return "(?:[^/]+/)*"
    return "".join(map(_token, _TOKEN.findall(step))) + "/"


def _token(token: str) -> str:
    if token[0] == "[" and token not in ("[", "[]", "[!]"):
        members = re.escape(token[1:-1].removeprefix("!")).replace(r"\-", "-")
        return f"[^/{members}]" if token[1] == "!" else f"[{members}]"
    return "[^/]*" if token[0] == "*" else "[^/]" if token == "?" else re.escape(token)


def fixed_steps(steps: Sequence[str]) -> list[str]:
    """Return the steps before the first that has a wildcard."""
    return list(takewhile(lambda step: not WILDCARD.search(step), steps))


def numbered_shards(location: str) -> list[str]:
    """Return the locations that a range in WebDataset's notation stands for.

    >>> numbered_shards("train-{08..10}.tar")
    ['train-08.tar', 'train-09.tar', 'train-10.tar']
    """
    if not (found := _RANGE.search(location)):
        return [location]
    numbers, width = range(int(found[1]), int(found[2]) + 1), len(found[1])
    tails = numbered_shards(location[found.end() :])
    if not 0 < len(numbers) * len(tails) <= _MOST_SHARDS:
        raise ValueError(
            f"The range {found[0]} must rise, and name at most {_MOST_SHARDS:,} files."
        )
    return [f"{location[: found.start()]}{n:0{width}}{tail}" for n in numbers for tail in tails]
