"""Classes: the folders at the first level, sorted and numbered as `ImageFolder` does it."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import permutations
from posixpath import basename, splitext

import numpy as np

from partition._io import brief
from partition._sources.file_names import (
    MOST_OTHERS,
    is_media,
    names_split,
    names_targets,
    parts_among,
    refuse_splits,
    splits_among,
)
from partition._sources.files.catalog import Catalog

NO_CLASS = -1
MOST_STRAYS = 16
_COMPARED = 50  # names


@dataclass(frozen=True)
class Labelling:
    """What the user has said of one source's classes."""

    source: str  # for messages
    given: list[str] | None
    takes_all: bool  # whether None was among the classes: no file is then skipped or doubted
    is_list: bool

    @classmethod
    def parse(cls, classes: object, source: str, is_list: bool) -> "Labelling":
        if classes is None:
            return cls(source, None, False, is_list)
        if isinstance(classes, str | Mapping | Set) or not isinstance(classes, Iterable):
            raise TypeError(
                "classes= takes the folders' names in the order of their labels, such as "
                f"train.classes, not a {type(classes).__name__}."
            )
        listed = list(classes)
        names = [name for name in listed if name is not None]
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise ValueError(f"classes= takes distinct names of folders, not {names[:20]!r}.")
        return cls(source, list(map(str, names)), len(names) < len(listed), is_list)

    def classify(
        self, filled: Collection[str], others: Collection[str], may_be_wrapped: bool
    ) -> tuple[list[str], list[int]]:
        """Return the classes, and the label of each `filled` folder.

        `others` may hold no file. An archive is often made of a folder, which is then no class.

        >>> Labelling("a.zip", None, False, False).classify(["pets/dog"], ["pets/cat"], True)
        (['cat', 'dog'], [1])
        """
        own = [folder.split("/") if folder else [] for folder in filled]
        every = own + [folder.split("/") for folder in others]
        if self.given == [] or not any(own):
            self._refuse_splits([] if self.is_list else filled, "")
            return self.given or [], [NO_CLASS] * len(own)
        depth = 0
        while True:
            found = _names_at(own, depth)
            classes = self.given or _names_at(every, depth)
            is_wrapper = len(found) == 1 and any(len(steps) > depth + 1 for steps in own)
            is_passed = found[0] not in classes or (not self.given and len(classes) == 1)
            if not (is_wrapper and is_passed and (self.given or may_be_wrapped)):
                break
            depth += 1
        first = next(steps for steps in sorted(own) if len(steps) > depth)
        if self.given is None:
            self._refuse_parts(parts_among(found), f"classes={classes!r} if they are classes")
            self._refuse_splits(found, f", or if these are the classes, pass classes={classes!r}")
            if is_wrapper:
                raise ValueError(
                    f"All files of {self.source} would have the class {found[0]!r}. If the folders "
                    f"in it are the classes, end the path in {'/'.join(first[: depth + 1])!r}. "
                    f"Otherwise pass classes={classes!r}, or classes=[] for no labels."
                )
        elif unknown := sorted(set(found) - set(classes)):
            raise ValueError(
                f"{self.source} has files in {brief(unknown)}, which classes= lacks. Add them to "
                "it, or pass a list of the class folders that you want."
            )
        if not self.is_list:
            below = {"/".join(steps[depth + 1 :]) for steps in own if len(steps) > depth}
            self._refuse_splits(below, ", or a list of globs to have several")
            self._refuse_parts(parts_among(below), "a list of globs to have both")
        numbers = {name: number for number, name in enumerate(classes)}
        labels = [numbers[steps[depth]] if len(steps) > depth else NO_CLASS for steps in own]
        return classes, labels

    def _refuse_splits(self, folders: Iterable[str], other_way: str) -> None:
        if not self.takes_all:
            remedy = f"Pass the folder or glob of one{other_way}."
            refuse_splits(splits_among(folders), self.source, remedy)

    def _refuse_parts(self, folders: Sequence[str], other_way: str) -> None:
        if folders and not self.takes_all:
            raise ValueError(
                f"{self.source} has {brief(folders)}, which look like parts of the same samples. "
                "Pass the folder or glob of the inputs and open each one's target in load=, or "
                f"pass {other_way}."
            )

    def check_names(self, catalog: Catalog) -> None:
        """Raise if the files' own names show several splits, or a sample in several classes."""
        if not self.is_list and names_split(basename(catalog.path(0))):
            rows = range(0, len(catalog), len(catalog) // _COMPARED + 1)
            names = [basename(catalog.path(row)) for row in (*rows, len(catalog) - 1)]
            if all(map(names_split, names)):
                self._refuse_splits(names, ", or a list of globs to have several")
        if self.given is None and len(catalog.classes) <= MOST_OTHERS:
            firsts = {
                name: list(map(catalog.path, np.flatnonzero(catalog.labels == label)[:_COMPARED]))
                for label, name in enumerate(catalog.classes)
            }
            remedy = f"classes={catalog.classes!r} if they are classes"
            self._refuse_parts(_parts_by_stems(firsts), remedy)

    def require_skippable(self, strays: Sequence[str], count: int, samples: Sequence[str]) -> None:
        """Raise unless the `count` files beside the class folders are few, and of another kind."""
        kinds = set(map(_extension, samples))
        doubted = [path for path in strays if is_media(path) or _extension(path) in kinds]
        if doubted or not samples or count > MOST_STRAYS:
            raise ValueError(
                f"{self.source} has {count:,} file{'s' * (count > 1)} in no class folder, such as "
                f"{brief((doubted or strays)[:3])}. To leave such files out, end the path in a "
                f"glob such as '*/*'. To have them with the label {NO_CLASS}, end classes= in "
                "None, or pass classes=[] for no labels at all."
            )


def _parts_by_stems(paths: Mapping[str, list[str]]) -> list[str]:
    """Return two folders whose files share their stems, and are inputs and their targets.

    Stems alone show nothing, since each class may number its files from 1.
    """
    stems = {
        name: {basename(path).partition(".")[0] for path in own} for name, own in paths.items()
    }
    kinds = {name: set(map(_extension, own)) for name, own in paths.items()}
    for one, other in permutations(paths, 2):
        are_alike = 2 * len(stems[one] & stems[other]) > len(stems[other])
        if are_alike and kinds[one].isdisjoint(kinds[other]):
            has_media = [any(map(is_media, kinds[name])) for name in (one, other)]
            if names_targets(other) or has_media == [True, False]:
                return [one, other]
    return []


def _names_at(folders: list[list[str]], depth: int) -> list[str]:
    return sorted({steps[depth] for steps in folders if len(steps) > depth})


def _extension(path: str) -> str:
    return splitext(basename(path))[1].lower()
