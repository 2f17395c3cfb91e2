"""Whole-file passes, split among ranks by bytes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from partition._sources.tables.files import File

Pool = Callable[[Any], list[Any]]
_KINDS = (FileNotFoundError, MemoryError, ValueError, RuntimeError)


def ranges(sizes: Sequence[int], part: int, parts: int) -> list[tuple[int, int, int]]:
    """Return (file, start, stop) for one part's share of files laid end to end.

    >>> ranges([10, 30], 0, 2), ranges([10, 30], 1, 2)
    ([(0, 0, 10), (1, 0, 10)], [(1, 10, 30)])
    """
    total = sum(sizes)
    low, high = total * part // parts, total * (part + 1) // parts
    found = []
    for number, size in enumerate(sizes):
        if max(low, 0) < min(high, size):
            found.append((number, max(low, 0), min(high, size)))
        low, high = low - size, high - size
    return found


def share(
    files: Sequence[File], work: Callable[[int, int, int], Any], part: int, parts: int, pool: Pool
) -> dict[int, list[Any]]:
    """Run `work` on this part's ranges, and return all parts' results by file, in order.

    Calls `pool` exactly once. A failure travels through it too, so that every rank raises and
    none is left waiting.
    """
    mine, failure, cause = [], None, None
    try:
        for number, start, stop in ranges([file.size for file in files], part, parts):
            with files[number].unchanged():
                mine.append((number, work(number, start, stop)))
    except Exception as error:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
        cause = error
        failure = kind(str(error)) if kind else RuntimeError(f"Rank {part} failed: {error!r}")
    pooled = pool((mine, failure, [file.size for file in files]))
    results = defaultdict(list)
    for rank, (found, failed, sizes) in enumerate(pooled):
        if sizes != pooled[0][2]:
            raise ValueError(
                f"Rank {rank} and rank 0 see files of different sizes at {files[0].label}. "
                "Give every rank the same data."
            )
        if failed is not None:
            raise failed from cause
        for number, result in found:
            results[number].append(result)
    return results
