"""What Parquet and Arrow files have in common: a schema, which does not say where nulls are."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from partition._sources.tables import limits
from partition._sources.tables.arrow_types import has_no_nan, normalise
from partition._sources.tables.file_reader import Reader
from partition._sources.tables.files import File


class TypedReader(Reader):
    columnar = True

    def __init__(self, file: File, schema: pa.Schema) -> None:
        limits.check_width(len(schema), file.label)
        self.file = file
        self.types = {field.name: normalise(field.type) for field in schema}
        if len(self.types) < len(schema):
            name = Counter(schema.names).most_common(1)[0][0]
            raise ValueError(f"{file.label} has several columns named {name!r}. Rename them.")
        self._nullable = {
            field.name: field.nullable
            for field in schema
            if not (field.nullable and has_no_nan(self.types[field.name]))
        }

    def names(self) -> list[str]:
        return list(self.types)

    @abstractmethod
    def find_nulls(self, names: Sequence[str]) -> set[str]:
        """Return those of these flat columns that hold a null."""

    def unsurveyed(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self._nullable]

    def survey_range(self, start: int, stop: int, names: Sequence[str] | None) -> set[str]:
        return self.find_nulls(names or [])

    def accept_surveys(self, found: list[Any], names: Sequence[str] | None) -> None:
        self._nullable.update({name: name in found[0] for name in names or []})

    def field(self, name: str) -> pa.Field:
        return pa.field(name, self.types[name]).with_nullable(self._nullable[name])


@contextmanager
def arrow_errors(file: File, kind: str) -> Iterator[None]:
    """Name the file in Arrow's complaints, which come as OSError for corrupt content too."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, (MemoryError, PermissionError)) or getattr(error, "errno", None):
            raise
        raise file.damaged(kind, error) from error
