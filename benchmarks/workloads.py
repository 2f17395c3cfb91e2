"""The files that every contender reads, made from a fixed seed."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from PIL import Image

FEATURES = [f"f{n}" for n in range(64)]
DTYPES = dict.fromkeys(FEATURES, "float32") | {"label": "int64"}
COLUMNS: dict[str, Any] = {"x": FEATURES, "y": "label"}
VOCABULARY = [f"word {n}" for n in range(20)]
FLOATS, INTEGERS, WORDS = (
    [f"{kind}{n}" for n in range(count)] for kind, count in (("f", 8), ("i", 5), ("w", 4))
)
_SIDES = 48, 96
_KINDS = {"parquet": "table", "csv": "table", "photos": "images", "jsonl": "tokens"}


@dataclass(frozen=True)
class Workload:
    name: str  # one of _WRITERS
    path: str
    rows: int
    nbytes: int  # one copy of the decoded data
    checksum: int  # what `weigh` sums to over an epoch

    @property
    def kind(self) -> str:
        return _KINDS.get(self.name, self.name)

    @property
    def is_padded(self) -> bool:
        return self.kind in ("images", "tokens")

    @property
    def batch_size(self) -> int:
        return 64 if self.is_padded else 256

    def weigh(self, batch: Any) -> tuple[int, int]:
        """Return a batch's length, and a sum that shows whether it holds the right samples."""
        if self.kind == "strings":
            texts = batch["text"] if isinstance(batch, dict) else batch
            return len(texts), sum(map(len, texts))
        x, y = (tensor.numpy() for tensor in inputs_and_labels(batch))
        if self.kind == "table":
            return len(x), _checksum(1024 * x[:, -1], y)
        return len(x), _checksum(x.sum(1) if self.kind == "tokens" else x[:, 0, 0, 0], y)


def inputs_and_labels(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    x, y = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch
    return x, y


def _checksum(marks: Any, labels: Any) -> int:
    """Tie a number from each sample to its label, in a sum that no order changes."""
    return int(np.asarray(marks).astype(np.int64) @ (labels + 1))


def prepare(folder: Path, name: str, rows: int) -> Workload:
    """Return a workload, writing its files unless an earlier run has."""
    folder = folder / f"{name}-{rows}"
    note = folder / "workload.json"
    if not note.exists():
        folder.mkdir(parents=True, exist_ok=True)
        file, write = _WRITERS[name]
        path = folder / file
        made = Workload(name, str(path), rows, *write(path, rows, np.random.default_rng(0)))
        note.write_text(json.dumps(asdict(made)))
    return Workload(**json.loads(note.read_text()))


def _table(path: Path, rows: int, random: np.random.Generator) -> tuple[int, int]:
    labels = random.integers(0, 10, rows)
    table = pa.table({name: random.standard_normal(rows, np.float32) for name in FEATURES})
    table = table.append_column("label", pa.array(labels))
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    else:
        pq.write_table(table, path, row_group_size=rows)
    marks = 1024 * table[FEATURES[-1]].to_numpy()
    return rows * (4 * len(FEATURES) + 8), _checksum(marks, labels)


def _images(path: Path, rows: int, random: np.random.Generator, zoom: int = 1) -> tuple[int, int]:
    labels = random.integers(0, 10, rows)
    sizes = zoom * random.integers(*_SIDES, (rows, 2), endpoint=True)
    lines, marks = ["path,label"], []
    for row, (width, height) in enumerate(sizes.tolist()):
        blotches = Image.fromarray(random.integers(0, 256, (12, 12, 3), np.uint8))
        file = path.with_name(f"{row}.jpg")
        blotches.resize((width, height)).save(file, quality=90)
        lines.append(f"{file},{labels[row]}")
        marks.append(decode({"path": file, "label": 0})[0][0, 0, 0])
    path.write_text("\n".join(lines) + "\n")
    return int(3 * sizes.prod(axis=1).sum() + 8 * rows), _checksum(marks, labels)


def _strings(path: Path, rows: int, random: np.random.Generator) -> tuple[int, int]:
    lengths = random.integers(10, 80, rows)
    text = random.integers(ord("a"), ord("z") + 1, int(lengths.sum()) + rows, np.uint8)
    text[np.cumsum(lengths + 1) - 1] = ord("\n")
    path.write_bytes(text.tobytes())
    return int(lengths.sum()), int(lengths.sum())


def _tokens(path: Path, rows: int, random: np.random.Generator) -> tuple[int, int]:
    labels = random.integers(0, 10, rows)
    edges = np.append(0, np.cumsum(random.integers(16, 256, rows)))
    ids = random.integers(1, 50_000, edges[-1], np.int32)
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"x": pa.ListArray.from_arrays(edges, ids), "y": labels}), path)
    else:
        with path.open("w") as file:
            for x, y in zip(np.split(ids, edges[1:-1]), labels.tolist(), strict=True):
                print(json.dumps({"x": x.tolist(), "y": y}), file=file)
    return ids.nbytes + labels.nbytes, _checksum(np.add.reduceat(ids, edges[:-1]), labels)


def _mixed(path: Path, rows: int, random: np.random.Generator) -> tuple[int, int]:
    """Write 19 columns: floats, integers, words, a boolean and an integer with nulls."""
    columns: dict[str, Any] = {name: random.normal(size=rows) for name in FLOATS}
    columns |= {name: random.integers(0, 1000, rows) for name in INTEGERS}
    columns |= {name: random.choice(VOCABULARY, rows) for name in WORDS}
    columns["flag"] = random.random(rows) < 0.5
    columns["holed"] = pa.array(random.integers(0, 9, rows), mask=random.random(rows) < 0.1)
    table = pa.table(columns)
    pq.write_table(table, path)
    return table.nbytes, 0  # it is loaded, and never served


_WRITERS: dict[str, tuple[str, Callable[..., tuple[int, int]]]] = {
    "parquet": ("table.parquet", _table),
    "csv": ("table.csv", _table),
    "images": ("meta.csv", _images),
    "photos": ("meta.csv", partial(_images, zoom=4)),
    "strings": ("lines.txt", _strings),
    "tokens": ("tokens.parquet", _tokens),
    "jsonl": ("tokens.jsonl", _tokens),
    "mixed": ("table.parquet", _mixed),
}


def decode(row: dict[str, Any]) -> tuple[Any, int]:
    with Image.open(row["path"]) as image:
        return np.asarray(image), row["label"]


def pad(samples: list[tuple[Any, int]]) -> dict[str, torch.Tensor]:
    """Collate sequences or images into one tensor, as large as the largest of them."""
    arrays, labels = zip(*samples, strict=True)
    shapes = [array.shape for array in arrays]
    batch = np.zeros((len(arrays), *map(max, zip(*shapes, strict=True))), arrays[0].dtype)
    if batch.ndim == 2:
        for row, array in enumerate(arrays):
            batch[row, : len(array)] = array
    else:
        for row, (height, width, _) in enumerate(shapes):
            batch[row, :height, :width] = arrays[row]
    return {"x": torch.from_numpy(batch), "y": torch.from_numpy(np.array(labels))}
