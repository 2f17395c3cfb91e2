"""What users stored with release 9c5761a, and the program that stored it.

With that commit's package first on the path, `python -m support.release_9c5761a FOLDER` writes
the files in tests/release/9c5761a.zip. The tests make the same calls with today's package.
"""

import contextlib
import json
import os
import pickle
import sys
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from partition import FoldLoader, FoldSampler, PackedList, PreloadedDataset, Table, partition
from support.data import Own, frame, ids, ragged
from support.ranks import on_ranks

CSV = "id,a,n,name\n" + "".join(f"{n},{n / 4},{n if n % 3 else ''},n{n}\n" for n in range(12))


@contextlib.contextmanager
def on_one_machine(folder):
    """Give meta.csv the path and the times that it has wherever this runs: keys hold them."""
    path, stat, absolute = Path(folder, "meta.csv"), os.stat, os.path.abspath
    path.write_text(CSV)

    def fixed_stat(name, **options):
        found = stat(name, **options)
        if not str(name).endswith(path.name):
            return found
        return os.stat_result(found, {"st_mtime_ns": 10**18, "st_ctime_ns": 10**18})

    def fixed_path(name):
        return "/data/meta.csv" if str(name) == str(path) else absolute(name)

    with mock.patch("os.stat", fixed_stat), mock.patch("os.path.abspath", fixed_path):
        yield path


def squared(row):
    import os

    assert os.environ.get("MAY_LOAD"), "load was called"
    return row, row * row


def closing_over(fold):
    return lambda row: (squared(row), fold.seed, Table.__name__)


def entries(meta):
    """Return each cache entry's source, load and options."""
    dtype = {"id": "int16", "a": "float32", "n": "Int64", "name": str}
    return {
        "table": (Table(meta, dtype=dtype), None, {}),
        "one dtype": (Table(meta, columns=["a"], dtype="float32", sep=","), None, {}),
        "vector": (meta, None, {"columns": {"x": ["a", "n"], "y": "id"}}),
        "frame": (frame(12), None, {}),
        "array": (np.arange(24.0).reshape(12, 2), None, {}),
        "function": (list(range(12)), squared, {}),
        "closure": (range(12), closing_over(partition(12, seed=3, rows=[1, 5])), {}),
        "fold": (range(12), squared, {"fold": explicit_fold(), "cache_key": "v1"}),
        "shared": (range(12), squared, {"shared": True, "cache_key": "v1"}),
    }


def explicit_fold():
    labels = np.arange(12) % 2
    return partition(12, rank=1, world_size=2, seed=5, epoch=1, rows=range(1, 12), stratify=labels)


MODES = {
    "fixed": ({}, {}),
    "exchange": ({}, {"exchange": 1.0}),
    "partial": ({}, {"exchange": 0.3}),
    "shared": ({"shared": True}, {}),
}


def loader_in(mode):
    dataset_options, loader_options = MODES[mode]
    return FoldLoader(PreloadedDataset(frame(41), **dataset_options), 4, True, **loader_options)


def save_state(rank, mode, steps):
    loader = loader_in(mode)
    for epoch in range(3):
        loader.set_epoch(epoch)
    list(islice(loader, steps))
    return loader.state_dict()


def go_on(rank, mode, state):
    """Return the rows of this rank in the state's epoch and in the next."""
    loader = loader_in(mode)
    loader.load_state_dict(state)
    return [loader.set_epoch(state["epoch"] + n) or ids(loader) for n in range(2)]


def pickled(meta):
    """Each `fold=` is the one that the release made by itself."""
    exchanged = PreloadedDataset(range(12), ragged, fold=partition(12))
    exchanged.exchange(1, 0.5)
    own = Own(12, rank=0, world_size=2)
    own.meta = Table(meta, columns=["id", "a"], dtype={"a": "float32"}, header=0)
    len(own.meta)
    loader = FoldLoader(PreloadedDataset(range(12), fold=partition(12)), 5, shuffle=True)
    loader.set_epoch(2)
    return {
        "fold": explicit_fold(),
        "list": PackedList([*map(ragged, range(5)), None, [1, "a"], torch.ones(2).bfloat16()]),
        "empty list": PackedList([]),
        "dataset": PreloadedDataset(range(12), ragged, fold=explicit_fold(), transform=len),
        "table": PreloadedDataset(meta, fold=partition(Table(meta))),
        "exchanged": exchanged,
        "shared": PreloadedDataset(range(12), ragged, fold=partition(12), shared=True),
        "own class": own,
        "sampler": FoldSampler(own),
        "loader": loader,
    }


def write(folder):
    os.environ["MAY_LOAD"] = "1"
    with on_one_machine(folder) as meta:
        for name, (source, load, options) in entries(meta).items():
            PreloadedDataset(source, load, cache=folder / name, **options)
    os.chdir(folder)
    # Without a working directory, the pickled Table holds a relative path.
    with on_one_machine(folder), mock.patch("os.getcwd", return_value=""):
        Path("objects.pickle").write_bytes(pickle.dumps(pickled("meta.csv")))
    states = []
    for mode in MODES:
        for steps in (2, None):
            state = on_ranks(2, save_state, mode, steps)[0]
            rests = {world: on_ranks(world, go_on, mode, state) for world in (2, 3)}
            states.append({"mode": mode, "state": state, "rests": rests})
    Path("states.json").write_text(json.dumps(states))


if __name__ == "__main__":
    from support.release_9c5761a import write as write_as_imported

    write_as_imported(Path(sys.argv[1]).resolve())
