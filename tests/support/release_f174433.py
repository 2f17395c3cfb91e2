"""What users stored with release f174433, and the program that stored it.

With that commit's package first on the path, `python -m support.release_f174433 FOLDER` writes the
files that tests/release/f174433.zip holds. The tests make the same calls with today's package.
"""

import datetime
import gzip
import json
import pickle
import shutil
import sys
import tarfile
import warnings
import zipfile
from itertools import islice
from pathlib import Path

import fsspec
import h5py
import numpy as np
import torch
from torch.utils.data import BatchSampler, ConcatDataset, RandomSampler, Subset

from partition import Files, FoldLoader, FoldSampler, PackedList, PreloadedDataset, Table, partition
from support import stored_code as code
from support import stored_files
from support.data import Own, frame, ids, ragged
from support.ranks import on_machines, on_ranks

CSV = "id,a,n,name\n" + "".join(f"{n},{n / 4},{n if n % 3 else ''},n{n}\n" for n in range(12))
TREE = {f"{label}/{n}.txt": label * n for label in ("cat", "dog") for n in (1, 2, 10)}


def write_data(folder):
    """Write the files that the sources read. They are in the archive too, byte for byte."""
    texts = {
        "meta.csv": CSV,
        "german.csv": "Bericht\nid;preis\n1;1,5\n2;2,25\n",
        "totals.csv": "name,n\na,1\nb,2\nTotal,3\n",
        "blank.txt": "one two\n\nthree\n",
        "rows.jsonl": "".join(json.dumps({"id": n, "ids": [n] * n}) + "\n" for n in range(5)),
        "keyed.json": json.dumps({"a": {"n": 1}, "b": {"n": 2}}),
        "splits/train.csv": "id\n1\n2\n",
        "splits/test.csv": "id\n3\n",
        "hive/k=1/part-10.csv": "id\n1\n2\n",
        "hive/k=1/part-9.csv": "id\n3\n",
        "hive/k=02/part-0.csv": "id\n4\n",
        "strays/README.md": "not a sample",
        "strays/cat/1.txt": "cat",
        **{f"tree/{name}": text for name, text in TREE.items()},
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "packed.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    frame(12).to_parquet(folder / "rows.parquet")
    frame(12).to_feather(folder / "rows.arrow")
    np.save(folder / "rows.npy", np.arange(24).reshape(12, 2))
    np.savez_compressed(folder / "rows.npz", x=np.arange(12), y=np.ones((12, 2)))
    torch.save({"x": torch.arange(12)}, folder / "rows.pt")
    with h5py.File(folder / "rows.h5", "w") as file:
        file["x"] = np.arange(12)
    with zipfile.ZipFile(folder / "table.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("meta.csv", CSV)
    with zipfile.ZipFile(folder / "tree.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in TREE.items():
            archive.writestr(f"train/{name}", text)
    for name, mode in [("tree.tar", "w"), ("tree.tar.gz", "w:gz")]:
        with tarfile.open(folder / name, mode) as archive:
            for member in TREE:
                archive.add(folder / "tree" / member, member, filter=_anonymous)


def _anonymous(member):
    member.uname = member.gname = ""
    return member


def as_stored(folder):
    """Put back the remote files too."""
    memory = fsspec.filesystem("memory")
    remote = {"meta.csv": CSV, **{f"tree/{name}": text for name, text in TREE.items()}}
    for name, text in remote.items():
        memory.pipe(f"/released/{name}", text.encode())
        file = memory.store[f"/released/{name}"]
        file.created = file.modified = datetime.datetime.fromtimestamp(1e9, datetime.timezone.utc)
    return stored_files.as_stored(folder)


def explicit_fold():
    labels = np.arange(12) % 2
    return partition(12, rank=1, world_size=2, seed=5, epoch=1, rows=range(1, 12), stratify=labels)


def _dataset(*arguments, **options):
    return lambda **cache: PreloadedDataset(*arguments, **options, **cache)


def _keyed(*arguments, **options):
    def build(**cache):
        return PreloadedDataset(*arguments, **options, **cache, cache_key="v1" if cache else None)

    return build


def entries():
    """Return what builds each dataset of one process, given `cache=` or not."""
    dtype = {"id": "int16", "a": "float32", "n": "Int64", "name": str}
    closed_over = {
        "a fold": partition(12, seed=3, rows=[1, 5]),
        "a list": PackedList(["a", "bb"]),
        "a table": Table("data/meta.csv"),
        "files": Files("data/tree"),
        "a dataset": PreloadedDataset(range(5), fold=partition(5)),
    }
    return {
        "table": _dataset(Table("data/meta.csv", dtype=dtype)),
        "vector": _dataset("data/meta.csv", columns={"x": ["a", "n"], "y": "id"}),
        "parquet": _dataset("data/rows.parquet"),
        "hive": _dataset("data/hive"),
        "raw": _dataset(Table("data/rows.jsonl", raw=True)),
        "zipped": _dataset("data/table.zip"),
        "remote": _dataset("memory://released/meta.csv"),
        "folder": _dataset(Files("data/tree"), code.size),
        "zip": _dataset(Files("data/tree.zip/train")),
        "tar": _dataset(Files("data/tree.tar")),
        "remote folder": _dataset(Files("memory://released/tree")),
        "array": _dataset(np.arange(24.0).reshape(12, 2)),
        "function": _dataset(list(range(12)), code.text),
        "fold": _keyed(range(12), code.squared, fold=explicit_fold()),
        "dataset": _keyed(Subset(range(20), range(12)), code.squared),
        **{
            f"closure over {name}": _dataset(range(6), code.closing_over(held))
            for name, held in closed_over.items()
        },
    }


def entries_of_ranks():
    """Return the same for two ranks, each on a machine of its own."""
    return {
        "fixed": _keyed(range(11), code.text),
        "drop_last": _keyed(range(11), code.text, fold=partition(11, drop_last=True)),
        "cooperative": _dataset("data/meta.csv", cooperative=True),
        "shared": _keyed(range(11), code.text, shared=True),
        "job": _keyed(range(11), code.text, shared="job"),
        "batched": _keyed(range(11), code.doubled, batched=True),
        "flatten": _keyed(range(11), code.repeated, flatten=True),
        "max_errors": _keyed(range(11), code.fragile, max_errors=3),
        "build_once": lambda **cache: PreloadedDataset.build_once(
            code.made, **cache, cache_key="v1" if cache else None
        ),
    }


def rows_of(dataset, fold):
    """Return each row of the fold with its sample."""
    is_whole = len(dataset) > len(fold)
    return {row: dataset[row if is_whole else position] for position, row in enumerate(fold)}


def cache_on_ranks(rank, folder):
    """Return what each dataset holds with the cache, and without."""
    on_machines(rank, "ab")
    warnings.filterwarnings("ignore", ".*left out")
    found = {}
    with as_stored(folder):
        for name, build in entries_of_ranks().items():
            pair = build(cache=f"ranks/{name}/{rank}"), build()
            found[name] = [(rows_of(each, each.fold), each.errors.values.tolist()) for each in pair]
            torch.distributed.barrier()
    return found


def _tokens(row):
    return {"id": row, "ids": np.arange(row % 7 + 1), "weight": row % 4}


def _fold(**options):
    return PreloadedDataset(range(41), _tokens, **options)


def _whole(shared=True):
    return PreloadedDataset(range(41), _tokens, shared=shared)


def _loader(dataset, size=4, shuffle=True, **options):
    return FoldLoader(dataset, size, shuffle, pad=0, **options)


def _sampled(dataset, generator):
    return _loader(dataset, shuffle=None, sampler=RandomSampler(dataset, generator=generator))


def _batch_sampled(dataset):
    sampler = RandomSampler(dataset, generator=torch.Generator().manual_seed(dataset.fold.rank))
    return FoldLoader(dataset, batch_sampler=BatchSampler(sampler, 4, False), pad=0)


LOADERS = {
    "fixed": lambda: _loader(_fold()),
    "given fold": lambda: _loader(_fold(fold=partition(41, seed=2, drop_last=True))),
    "unshuffled": lambda: _loader(_fold(fold=partition(41)), shuffle=False),
    "own class": lambda: FoldLoader(Own(41), 4, True),
    "seed": lambda: _loader(_fold(), seed=9),
    "exchange": lambda: _loader(_fold(), exchange=1.0),
    "partial": lambda: _loader(_fold(), exchange=0.3),
    "weights": lambda: _loader(_fold(), weights="weight"),
    "tokens": lambda: _loader(_fold(), 1, max_tokens=16),
    "shared": lambda: _loader(_whole()),
    "shared weights": lambda: _loader(_whole(), weights=np.arange(41) % 4),
    "shared tokens": lambda: _loader(_whole(), 1, max_tokens=16),
    "job": lambda: _loader(_whole("job")),
    "views": lambda: _loader(ConcatDataset([Subset(_whole(), range(5, 30)), _whole()])),
    "sampler": lambda: _sampled(_whole(), torch.Generator().manual_seed(4)),
    "global sampler": lambda: _sampled(_whole(), None),
    "batch sampler": lambda: _batch_sampled(_whole()),
    "table": lambda: FoldLoader(PreloadedDataset("data/meta.csv"), 2, True),
    "files": lambda: FoldLoader(PreloadedDataset(Files("data/tree"), _numbered), 1, True),
}
# The state of a user's sampler belongs to one rank of one world.
OF_ONE_RANK = ("sampler", "global sampler", "batch sampler")


def _numbered(row):
    return len(row["bytes"]) + row["label"]


def save_states(rank, folder):
    on_machines(rank, "abc")
    states = []
    with as_stored(folder):
        for mode, make in LOADERS.items():
            for steps in (2, None):
                torch.manual_seed(rank)
                loader = make()
                for epoch in range(3):
                    loader.set_epoch(epoch)
                list(islice(loader, steps))
                states.append({"mode": mode, "state": loader.state_dict()})
                torch.distributed.barrier()
    return states


def go_on(rank, folder, states):
    """Return this rank's rows in each state's epoch and the next. `states` has each rank's."""
    on_machines(rank, "abc")
    is_same_world = torch.distributed.get_world_size() == len(states)
    rests = []
    with as_stored(folder):
        for saved in states[rank if is_same_world else 0]:
            if is_same_world or saved["mode"] not in OF_ONE_RANK:
                rests.append([saved["mode"], _rest(saved["mode"], saved["state"])])
                torch.distributed.barrier()
    return rests


def _rest(mode, state):
    torch.manual_seed(0)
    loader = LOADERS[mode]()
    try:
        loader.load_state_dict(state)
        return [loader.set_epoch(state["epoch"] + n) or ids(loader) for n in range(2)]
    except ValueError:
        return "refused"


class Tagged(PreloadedDataset):
    """A user's subclass, with an attribute of its own."""

    def __init__(self, tag):
        super().__init__(range(6), fold=partition(6))
        self.tag = tag

    def __getitem__(self, index):
        return super().__getitem__(index) + self.tag


def _read(table):
    table.take([0])
    return table


def tables():
    paths = ["meta.csv", "packed.csv.gz", "table.zip", "german.csv", "totals.csv", "keyed.json"]
    paths += [f"rows.{kind}" for kind in ("jsonl", "parquet", "arrow", "npy", "npz", "pt", "h5")]
    paths += ["splits", "hive", "hive/*/*.csv"]
    return {
        **{f"unread {path}": Table(f"data/{path}") for path in paths},
        **{path: _read(Table(f"data/{path}")) for path in paths},
        "lines": _read(Table("data/blank.txt", format="lines")),
        "raw": _read(Table("data/rows.jsonl", raw=True)),
        "keywords": _read(Table("data/meta.csv", columns=["a", "id"], dtype={"a": "float32"})),
        "one dtype": Table("data/meta.csv", columns=["a"], dtype="float32", sep=",", header=0),
        "list": _read(Table(["data/splits/train.csv", "data/splits/test.csv"])),
        "remote": _read(Table("memory://released/meta.csv", storage_options={"token": "hidden"})),
    }


def files():
    paths = ["tree", "tree/*/1*", "tree.zip/train", "tree.tar", "tree.tar.gz", "strays"]
    return {
        **{path: Files(f"data/{path}") for path in paths},
        "list": Files(["data/tree.tar", "data/tree.zip/train"]),
        "remote": Files("memory://released/tree"),
    }


def sequences():
    """Return folds, lists, datasets and samplers."""
    exchanged = PreloadedDataset(range(12), ragged)
    exchanged.exchange(1, 0.5)
    default = PreloadedDataset(range(12), ragged)
    sampler = FoldSampler(Own(12, rank=0, world_size=2))
    sampler.set_epoch(3)
    return {
        "fold": explicit_fold(),
        "unpadded fold": partition(7, rank=1, world_size=3, pad=False, rows=[6, 0, 2, 3]),
        "exchanged fold": exchanged.fold,
        "list": PackedList([*map(ragged, range(5)), None, [1, "a"], torch.ones(2).bfloat16()]),
        "empty list": PackedList([]),
        "default": default,
        "view": default.with_transform(len),
        "given fold": PreloadedDataset(range(12), ragged, fold=explicit_fold()),
        "table": PreloadedDataset("data/meta.csv"),
        "cached": PreloadedDataset(range(12), ragged, cache="pickled", cache_key="v1"),
        "exchanged": exchanged,
        "shared": PreloadedDataset(range(12), ragged, shared=True),
        "job": PreloadedDataset(range(12), ragged, shared="job"),
        "flatten": PreloadedDataset(range(11), code.repeated, flatten=True),
        "max_errors": PreloadedDataset(range(11), code.fragile, max_errors=3),
        "build_once": PreloadedDataset.build_once(code.made),
        "subclass": Tagged(100),
        "own class": Own(12, rank=0, world_size=2),
        "sampler": sampler,
        "whole sampler": FoldSampler(Subset(_whole(), range(3, 20))),
    }


def loaders():
    """Return a loader of each mode at the start of an epoch, with a state loaded, and in use."""
    found = {}
    for mode, make in LOADERS.items():
        found[mode], saver, found[f"{mode}, resumed"] = make(), make(), make()
        for epoch in range(3):
            found[mode].set_epoch(epoch)
            saver.set_epoch(epoch)
        list(islice(saver, 2))
        found[f"{mode}, resumed"].load_state_dict(saver.state_dict())
        if mode not in OF_ONE_RANK:  # which holds the sampler's iterator
            found[f"{mode}, used"] = saver
    return found


def seen_in(value):
    """Return what a user can see of an object, as plain values, frames and arrays."""
    if isinstance(value, Table):
        taken = value.take(range(len(value)))
        return {name: (str(taken[name].dtype), repr(taken[name].tolist())) for name in taken}
    if isinstance(value, FoldLoader):
        torch.manual_seed(0)
        state = json.dumps(value.state_dict(), sort_keys=True)
        return state, len(value), ids(value), value.set_epoch(3) or ids(value)
    fold = getattr(value, "fold", value if hasattr(value, "is_padding") else None)
    return {
        "items": list(value),
        "fold": None if fold is None else (repr(fold), list(fold), fold.is_padding.tolist()),
        "classes": getattr(value, "classes", None),
        "errors": value.errors.values.tolist() if hasattr(value, "errors") else None,
    }


def write(folder):
    warnings.simplefilter("ignore")
    write_data(folder / "data")
    with as_stored(folder):
        for name, build in entries().items():
            build(cache=f"entries/{name}")
        pickles = {}
        for kind in (tables, files, sequences, loaders):
            for name, value in kind().items():
                pickled = pickle.dumps(value, 4)
                pickles[f"{kind.__name__}: {name}"] = pickled, seen_in(pickle.loads(pickled))
        Path("objects.pickle").write_bytes(pickle.dumps(pickles, 4))
    shutil.rmtree(folder / "pickled")
    on_ranks(2, cache_on_ranks, folder)
    states = on_ranks(2, save_states, folder)
    rests = {world: on_ranks(world, go_on, folder, states) for world in (2, 3)}
    (folder / "states.json").write_text(json.dumps({"states": states, "rests": rests}))


if __name__ == "__main__":
    from support.release_f174433 import write as write_as_imported

    write_as_imported(Path(sys.argv[1]).resolve())
