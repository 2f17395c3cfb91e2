"""Ranks that disagree are refused, and so is a second split."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, random_split

from partition import FoldLoader, PreloadedDataset, Table, gather, partition
from support.data import Own, frame, ids, sampler_rows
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


@pytest.fixture
def launched(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner, self.length = inner, len(inner)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.inner[index]


WRAPPERS = [
    lambda d: Subset(d, range(16)),
    lambda d: d + d,
    Wrapper,
    lambda d: Subset(d + d, range(16)),
]


@pytest.mark.parametrize("wrap", WRAPPERS, ids=range(4))
@pytest.mark.parametrize("build", [Own, lambda n: PreloadedDataset(range(n))], ids=range(2))
def test_a_wrapped_fold_is_not_split_again(launched, build, wrap):
    wrapped = wrap(build(64))
    with pytest.raises(ValueError, match="split again"):
        PreloadedDataset(wrapped)
    assert len(list(DataLoader(wrapped, shuffle=True))) == len(wrapped)
    for workers in (0, 1):
        with pytest.raises(RuntimeError, match="only 1/2 of them"):
            list(
                DataLoader(
                    wrapped, 4, sampler=DistributedSampler(wrapped, 2, 1), num_workers=workers
                )
            )


def test_a_spawned_worker_is_refused_before_it_starts(launched):
    subset = Subset(PreloadedDataset(range(64)), range(16))
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    with pytest.raises(RuntimeError, match="only 1/2 of them"):
        iter(DataLoader(subset, sampler=DistributedSampler(subset, 2, 1), **options))


def test_a_frame_of_a_folds_rows_is_not_split_again_and_the_advice_is_no_trap(launched, tmp_path):
    frame(64).to_csv(tmp_path / "a.csv", index=False)
    table = Table(tmp_path / "a.csv")
    own = table.take(partition(table))
    for source in (own, own[own["id"] > 3].reset_index(drop=True), own["name"]):
        for split in (PreloadedDataset, partition):
            with pytest.raises(ValueError, match="split again"):
                split(source)
    kept = PreloadedDataset(own, fold=partition(own, rank=0, world_size=1, shuffle=False))
    assert ids(FoldLoader(kept, 8)) == sampler_rows(64, 1, 2)
    with pytest.raises(RuntimeError, match="is splitting"):
        DistributedSampler(kept, 2, 1)
    assert len(PreloadedDataset(table.take(range(64)))) == 32
    assert "DataLoader" not in failure(FoldLoader, kept, sampler=range(3))
