"""Record: the pickled form of everything that says where files are."""

import dataclasses
from typing import Any

from partition._system.pickles import Stored


@dataclasses.dataclass(eq=False, repr=False)
class Record(Stored):
    """Its pickles hold the constructor's arguments alone, so their names are a stored format."""

    def __getstate__(self) -> None:
        return None

    def _pack(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _unpack(self, values: dict[str, Any]) -> None:
        type(self).__init__(self, **values)
