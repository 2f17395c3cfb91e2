"""Classes: the folders at the first level, sorted and numbered as `ImageFolder` does it."""

import warnings
from collections.abc import Collection

from partition._sources.tables.names import brief
from partition._sources.tables.selection import is_split

NO_CLASS = -1


def classify(
    filled: Collection[str], others: Collection[str], may_be_wrapped: bool, label: str
) -> tuple[list[str], list[int]]:
    """Return the classes, and the label of each `filled` folder. `others` may hold no file.

    An archive is often made of a folder, not of its content. That folder is then no class.

    >>> classify(["pets/dog", "pets/dog/old"], ["pets/cat"], True, "pets.zip")
    (['cat', 'dog'], [1, 1])
    """
    own = [folder.split("/") if folder else [] for folder in filled]
    every, depth = own + [folder.split("/") for folder in others], 0
    if not any(own):
        return [], [NO_CLASS] * len(own)
    while True:
        classes = sorted({steps[depth] for steps in every if len(steps) > depth})
        is_wrapper = len(classes) == 1 and any(len(steps) > depth + 1 for steps in own)
        if not (may_be_wrapped and is_wrapper and all(len(steps) > depth for steps in own)):
            break
        depth += 1
    if is_wrapper or (len(classes) > 1 and all(map(is_split, classes))):
        below = "/".join(next(steps for steps in sorted(own) if len(steps) > depth)[: depth + 1])
        warnings.warn(
            f"The classes of {label} are its first folders: {brief(classes)}. If those are not "
            f"the labels, pass the folder that holds them, such as {label.rstrip('/')}/{below}.",
            stacklevel=4,
        )
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, [numbers[steps[depth]] if len(steps) > depth else NO_CLASS for steps in own]
