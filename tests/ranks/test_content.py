"""Ranks notice a difference in any one row of a source, and none where there is none."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from partition import PackedList, PreloadedDataset, Table, gather, partition
from support.ranks import failure, on_ranks

COUNT, ODD = 9000, 4321


@dataclass
class Record:
    path: str
    label: int


class Holder:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)


def sources(numbers, root):
    paths = [f"{root}/{n % 7}/{n}.png" for n in numbers]
    wide = np.zeros((len(numbers), 100), np.float32)
    wide[:, 77] = numbers
    pairs = list(zip(paths, range(len(numbers)), strict=True))
    return {
        "numbers": numbers,
        "paths": paths,
        "Paths": list(map(Path, paths)),
        "paths, some empty or None": [
            [p, "", None][n % 50 // 48 + (n % 50 == 49)] for p, n in pairs
        ],
        "bytes": [b"%d" % n for n in numbers],
        "tuples": pairs,
        "dicts": [{"path": p, "tags": {n, "a"}} for p, n in pairs],
        "sparse dicts": [{f"word{place}": n} for place, n in enumerate(numbers)],
        "records": [Record(*pair) for pair in pairs],
        "tokens": [[0] * (place % 90) + [n] for place, n in enumerate(numbers)],
        "NumPy numbers": list(np.array(numbers)),
        "array": wide,
        "columns first": np.asfortranarray(wide) if root == "/a" else wide,
        "array of texts": np.array(paths),
        "arrays": list(wide),
        "unequal arrays": [row[place % 3 :] for place, row in enumerate(wide)],
        "tensor": torch.from_numpy(wide).requires_grad_(),
        "bfloat16": torch.from_numpy(wide % 3).bfloat16(),
        "tensors": [(row, 0) for row in torch.from_numpy(wide)],
        "wide frame": pd.DataFrame(wide),
        "frame of paths": pd.DataFrame(
            {"path": pd.array([*paths[:-1], None][: len(paths)], "string[pyarrow]")}
        ),
        "frame of objects": pd.DataFrame({"path": paths}, dtype=object),
        "categories": pd.Series(paths, dtype="category"),
        "nullable": pd.Series(numbers, dtype="Int64"),
        "times": pd.Series(pd.to_datetime(numbers, utc=True)),
        "packed": PackedList(pairs),
        "own class": Holder(pairs),
    }


def compared(rank):
    def refusal(source):
        fold = partition(source, pad=False)
        return failure(gather, fold.indices, fold, by_position=True)

    root, numbers = ["/a", "/other/disk"][rank], list(range(COUNT))
    same = sources(numbers, root)
    same |= {f"no {name}": source for name, source in sources([], root).items()}
    same["huge"] = np.broadcast_to(np.arange(COUNT)[:, None], (COUNT, 1 << 30))
    same["huge rows"] = list(same["huge"])
    same["sparse"] = [torch.eye(2).to_sparse()] * 3
    alarms = {name: error for name, source in same.items() if (error := refusal(source))}
    numbers = [n + rank * (n == ODD) for n in numbers]
    other = sources(numbers, root)
    return alarms, [name for name in other if "build_once(" not in str(refusal(other[name]))]


def test_one_other_row_is_noticed_and_another_folder_is_not():
    assert on_ranks(2, compared) == [({}, [])] * 2


def stored_sources(numbers, folder):
    import datasets

    folder.mkdir()
    frame = pd.DataFrame({"n": numbers, "text": [f"{n:0100}" for n in numbers]})
    frame.to_csv(folder / "table.csv", index=False)
    np.save(folder / "table.npy", np.repeat(numbers, 100).reshape(-1, 100))
    grids = datasets.Features(grid=datasets.Array2D((2, 2), "int64"))
    return {
        "csv": Table(folder / "table.csv"),
        "npy": Table(folder / "table.npy"),
        "columns": datasets.Dataset.from_pandas(frame).shuffle(0, keep_in_memory=True),
        "lists": datasets.Dataset.from_dict({"ids": [[n] * (1 + n % 2) for n in numbers]}),
        "grids": datasets.Dataset.from_dict({"grid": [[[n, 0]] * 2 for n in numbers]}, grids),
        "structs": datasets.Dataset.from_dict(
            {"image": [{"path": f"{folder}/{n}.png", "bytes": None} for n in numbers]}
        ),
    }


def compared_stored(rank, folder):
    def refusals(source):
        fold = partition(source, pad=False)
        yield failure(gather, fold.indices, fold, by_position=True)
        if isinstance(source, Table):
            yield failure(PreloadedDataset, source, shared=True)

    same = stored_sources(list(range(COUNT)), folder / f"same{rank}")
    other = stored_sources([n + 2 * rank * (n == ODD) for n in range(COUNT)], folder / str(rank))
    alarms = [name for name, source in same.items() if any(list(refusals(source)))]
    return alarms, [name for name, source in other.items() if not all(list(refusals(source)))]


def test_one_other_row_in_a_small_file_or_hugging_face_dataset_is_noticed(tmp_path):
    assert on_ranks(2, compared_stored, tmp_path) == [([], [])] * 2
