"""Every collective call refuses ranks that disagree."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, random_split

from partition import FoldLoader, PreloadedDataset, Table, gather, partition
from support.data import frame, ids, sampler_rows
from support.ranks import failure, on_ranks
from support.samples import Record


class Listed(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.paths[index]


def disagree(rank, meta):
    order = np.random.default_rng(rank).permutation(100).tolist()
    sources = {
        "paths": [f"/data/{n}/image.png" for n in order],
        "Paths": [Path(f"/data/{n}/image.png") for n in order],
        "lists": [[f"{n}.png", n] for n in order],
        "records": [Record(n, 0) for n in order],
        "a Dataset": Listed([f"{n}.png" for n in order]),
        "random_split": random_split(range(100), [80, 20], torch.manual_seed(rank))[0],
    }
    found = {}
    for name, source in sources.items():
        for mode in (
            {"shared": True},
            {"shared": "job"},
            {"flatten": True, "load": lambda row: [row]},
        ):
            found[name, repr(mode)] = failure(PreloadedDataset, source, **mode)
        dataset = PreloadedDataset(source)
        found[name, "exchange"] = failure(dataset.exchange, 1)
        for fold in (dataset.fold, partition(source)):
            found[name, "gather", id(fold)] = failure(gather, fold.indices, fold)
    for name, pair in {
        "columns": [PreloadedDataset(meta, columns={"v": column}) for column in "ab"],
        "Table's columns": [PreloadedDataset(Table(meta, columns=[column])) for column in "ab"],
        "dtype": [
            PreloadedDataset(Table(meta, dtype={"a": kind})) for kind in ("float32", "float64")
        ],
        "loads": [PreloadedDataset(meta, lambda row, c=column: row[c]) for column in "ab"],
    }.items():
        found[name] = failure(pair[rank].exchange, 1)
        pair[0].exchange(1)
    found["shared columns"] = failure(
        PreloadedDataset, Table(meta, columns=["ab"[rank]]), shared=True
    )
    found["shared load"] = failure(PreloadedDataset, meta, (len, dict)[rank], shared=True)
    return found


def test_every_collective_call_refuses_ranks_that_disagree(tmp_path):
    frame(30).to_csv(tmp_path / "a.csv", index=False)
    for found in on_ranks(2, disagree, tmp_path / "a.csv"):
        assert {
            name: error for name, error in found.items() if "to agree on the" not in str(error)
        } == {}


def agree(rank):
    rows = [
        {"image": f"/disk{rank}/{n}/a.png", "mask": f"masks{rank}/{n}.png", "n": {n}}
        for n in range(20)
    ]
    assert len(PreloadedDataset(rows, len, shared=True)) == 20
    if rank == 0:
        PreloadedDataset(Listed(rows), len)  # a look at the data, on one rank
    dataset = PreloadedDataset(Listed(rows), len)
    dataset.exchange(1)
    in_order = PreloadedDataset(range(20), shared=True, fold=partition(20, shuffle=False))
    loader = FoldLoader(in_order, shuffle=True)
    return [loader.set_epoch(epoch) or ids(loader) for epoch in range(2)]


def test_other_folders_are_no_disagreement_and_a_whole_dataset_is_shuffled_when_asked():
    for rank, epochs in enumerate(on_ranks(2, agree)):
        assert epochs == [sampler_rows(20, rank, 2, epoch) for epoch in range(2)]
