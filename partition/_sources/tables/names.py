"""Column names: matching what the user typed, and naming what the file does not."""

from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches

from partition._io import brief


def match(asked: Sequence[str], names: Sequence[str], label: str) -> list[str]:
    """Return the real names: the exact one, or the only one equal but for case and outer spaces.

    >>> match([" PATH"], ["path", "label"], "meta.csv")
    ['path']
    """
    exact = set(names)
    loose = defaultdict(list)
    for name in names:
        loose[name.strip().casefold()].append(name)
    real = []
    for name in asked:
        fits = [name] if name in exact else loose.get(str(name).strip().casefold(), [])
        if len(fits) > 1:
            raise ValueError(f"{label}: column {name!r} could be any of {fits}. Spell it exactly.")
        if not fits:
            close = get_close_matches(str(name), names[:2000], n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{label} has no column {name!r}. It has {brief(names)}.{hint}")
        real.append(fits[0])
    return real


def numbered(count: int) -> list[str]:
    """Return the names of columns that have none."""
    return [f"column_{position}" for position in range(count)]


def distinct(header: Sequence[str]) -> list[str]:
    """Return a header's names, with blank and repeated ones named as pandas names them.

    >>> distinct(["", " a ", "a"])
    ['Unnamed: 0', 'a', 'a.1']
    """
    names = [name.strip() or f"Unnamed: {position}" for position, name in enumerate(header)]
    taken = set(names)
    repeats: dict[str, int] = {}
    for position, name in enumerate(names):
        if name not in repeats:
            repeats[name] = 0
            continue
        while names[position] in taken:
            repeats[name] += 1
            names[position] = f"{name}.{repeats[name]}"
        taken.add(names[position])
    return names
