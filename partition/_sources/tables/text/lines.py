"""Plain text with one sample a line."""

import pyarrow as pa

from partition._sources.tables.arrow_types import TEXT
from partition._sources.tables.file_reader import Indices, RecordBatches
from partition._sources.tables.infer.encoding import lenient
from partition._sources.tables.options import Options
from partition._sources.tables.text.chunk_reader import ChunkReader, line_syntax
from partition._sources.tables.text.row_index import below, footer_start
from partition._sources.tables.text.splitting import Split
from partition._sources.tables.text.stream import Text


class Lines(ChunkReader):
    format = "lines"

    def __init__(self, text: Text, options: Options) -> None:
        lines, name = options.skiprows or 0, "text"
        start = below(text, text.start, lines)
        if isinstance(options.header, int):
            top = below(text, start, options.header)
            start, lines = below(text, top, 1), lines + options.header + 1
            name = lenient(text.read(top, start - top)).strip()
        if options.names and len(options.names) > 1:
            raise ValueError(
                f"{text.label} reads as plain lines, which are one column, but names= has "
                f"{len(options.names)}. Pass the sep= that divides them."
            )
        self._name = options.names[0] if options.names else name
        syntax = line_syntax(text, keep_empty=options.skip_blank_lines is False)
        super().__init__(text, syntax, start, lines, footer_start(text, start, options.skipfooter))

    def names(self) -> list[str]:
        return [self._name]

    def field(self, name: str) -> pa.Field:
        return pa.field(name, TEXT)

    def scan(self, rows: Indices, schema: pa.Schema) -> RecordBatches:
        for _, data, local in self.read_rows(rows):
            texts = Split(data, self.syntax, True).texts(local)
            yield pa.RecordBatch.from_arrays([texts.view(TEXT)], names=[self._name])
