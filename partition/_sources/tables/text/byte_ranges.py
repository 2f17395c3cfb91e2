"""Each rank's part of a pass over whole files."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from partition._sources.tables.files import File

Pool = Callable[[Any], list[Any]]


def share(
    files: Sequence[File], work: Callable[[int, int, int], Any], part: int, parts: int, pool: Pool
) -> dict[int, list[Any]]:
    """Run `work(file, start, stop)` on this part of the files' bytes, laid end to end.

    Calls `pool` exactly once, and returns the results of all parts by file, in order.
    """
    total, mine = sum(file.size for file in files), []
    low, high = total * part // parts, total * (part + 1) // parts
    for number, file in enumerate(files):
        start, stop = max(low, 0), min(high, file.size)
        if start < stop:
            with file.unchanged():
                mine.append((number, work(number, start, stop)))
        low, high = low - file.size, high - file.size
    results = defaultdict(list)
    for number, result in chain.from_iterable(pool(mine)):
        results[number].append(result)
    return results
