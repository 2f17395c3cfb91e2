"""Stock idioms mean what they do in stock PyTorch, or are refused. Outputs land on their rows."""

import gc

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    random_split,
)

from partition import (
    FoldLoader,
    FoldSampler,
    PreloadedDataset,
    describe,
    gather,
    partition,
    value_counts,
)
from support.data import Own, assert_same, ids, ragged, sampler_rows
from support.ranks import failure, on_ranks
from support.splits import Lists

COUNT = 23
ROWS = list(range(COUNT))


def dataset(**options):
    return PreloadedDataset(range(COUNT), ragged, **options)


def outputs(loader):
    return torch.cat([batch["id"] for batch in loader])


def unshuffled(rank, world):
    own, stock = ids(FoldLoader(dataset(), 4, pad=0)), sampler_rows(COUNT, rank, world)
    real = len(range(rank, COUNT, world))
    assert own == sorted(stock[:real]) + stock[real:]
    for shared in (True, "job"):
        whole = dataset(shared=shared)
        in_order = sampler_rows(COUNT, rank, world, shuffle=False)
        assert ids(FoldLoader(whole, 4, pad=0)) == whole.column("id").tolist() == in_order


def weights_by_source_row(rank, world):
    weights = pd.Series([float(row % 4 > 0) for row in ROWS])
    for shared in (False, True):
        loader = FoldLoader(dataset(shared=shared), 4, weights=weights, pad=0)
        drawn = np.concatenate([ids(loader) for _ in range(60)])
        assert set(drawn) == {row for row in drawn if row % 4}
        reachable = ROWS if shared else sampler_rows(COUNT, rank, world)
        assert set(drawn) == {row for row in reachable if row % 4}


def epochs_without_set_epoch(rank, world):
    stock = [sampler_rows(COUNT, rank, world, epoch) for epoch in range(3)]
    for data, exchange in [(dataset(shared=True), 0), (dataset(), 1)]:
        loader = FoldLoader(data, 4, shuffle=True, exchange=exchange, pad=0)
        assert [ids(loader) for _ in range(3)] == stock
    loader = FoldLoader(dataset(fold=partition(COUNT, shuffle=False)), 4, True, exchange=1, pad=0)
    assert len({tuple(ids(loader)) for _ in range(3)}) == 3


def subsets(rank, world):
    def split(data):
        parts = random_split(data, [0.8, 0.2], torch.Generator().manual_seed(0))
        return [list(part) for part in (*parts, Subset(data, range(7, 10)))]

    assert split(PreloadedDataset(ROWS, shared=True)) == split(ROWS)
    folds = PreloadedDataset(ROWS), Own(COUNT, shuffle=False)
    for data in (*folds, folds[0] + folds[1]):
        if world == 1:
            assert split(data) == split(list(data))
        else:
            assert "rows=...), or make the datasets whole, with shared=" in failure(split, data)
    for some in (SubsetRandomSampler([0, 1, 2]), range(3), np.arange(3)):
        loader = DataLoader(folds[0], sampler=some)
        assert sorted(ids(loader)) == [0, 1, 2] if world == 1 else "rows=" in failure(ids, loader)
    every = SubsetRandomSampler(range(len(folds[0])))
    assert sorted(ids(DataLoader(folds[0], sampler=every))) == sorted(folds[0])
    for data in (Lists(ROWS), PreloadedDataset(ROWS, fold=partition(ROWS))):
        assert "rows=" in failure(split, data)


def subsets_and_exchanges(rank, world):
    data = PreloadedDataset(ROWS, fold=partition(ROWS, rank=0, world_size=1, shuffle=False, seed=1))
    held_out = Subset(data, range(7, 10))
    assert "indices of this dataset's Subset" in failure(data.exchange, 1, 0.5)
    assert list(held_out) == [7, 8, 9]
    del held_out
    data.exchange(1, 0.5)
    assert "not in the order of the source" in failure(Subset, data, range(7, 10))


def leftover_samplers(rank, world):
    for data in (Lists(ROWS), Own(COUNT), PreloadedDataset(ROWS)):
        if world == 1:
            assert sorted(data[index] for index in DistributedSampler(data)) == ROWS
        else:
            assert f"only 1/{world} of them" in failure(DistributedSampler, data)


def gathered_by_loader(rank, world):
    fold, whole = dataset(), dataset(shared="job")
    drawn = RandomSampler(ROWS, generator=torch.Generator().manual_seed(0))
    loaders = [
        *(FoldLoader(data, 4, mixed, pad=0) for data in (fold, whole) for mixed in (False, True)),
        *(FoldLoader(data, max_tokens=14, pad=0) for data in (fold, whole)),
        FoldLoader(dataset(), 4, True, exchange=1.0, pad=0),
        FoldLoader(whole, 4, sampler=DistributedSampler(whole, seed=3), pad=0),
        FoldLoader(whole, batch_sampler=BatchSampler(list(drawn)[rank::world], 3, False), pad=0),
        DataLoader(fold, 1, sampler=FoldSampler(fold), num_workers=1),
    ]
    for loader in loaders:
        assert "no pass" in failure(gather, [], loader)
        for epoch in range(2):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            assert gather(outputs(loader), loader).tolist() == ROWS
    for rows in ([20, 7, 12, 3], [5]):
        for loader in (
            FoldLoader(Subset(whole, rows), 2, shuffle=True, pad=0),
            FoldLoader(dataset(fold=partition(COUNT, rows=rows)), 2, pad=0),
        ):
            assert gather(outputs(loader), loader).tolist() == sorted(rows)
    own = Subset(whole, range(rank, COUNT, world))
    loader = FoldLoader(own, 4, sampler=RandomSampler(own), pad=0)
    assert gather(outputs(loader), loader).tolist() == ROWS
    assert "a FoldSampler" in failure(gather, ROWS, DataLoader(ROWS))


def gathered_kinds(rank, world):
    def kinds(rows):
        names, frame = [f"r{row}" for row in rows], pd.DataFrame({"id": rows})
        return {"pair": (torch.tensor(rows), np.array(rows)), "names": names, "frame": frame}

    loader = FoldLoader(PreloadedDataset(ROWS), 4, shuffle=True)
    batches = list(loader)
    found, expected = gather(kinds(ids(batches)), loader), kinds(ROWS)
    pd.testing.assert_frame_equal(found.pop("frame"), expected.pop("frame"))
    assert_same(found, expected)
    assert gather(tuple(ids(batches)), loader) == ROWS
    assert "torch.cat" in failure(gather, batches, loader)


def gathered_by_fold(rank, world):
    gc.collect()
    data, whole = dataset(), dataset(shared=True)
    by_index = [sample["id"] for sample in data]
    assert gather(by_index, data.fold) == ROWS
    assert "holds these rows in another order" in failure(gather, by_index, partition(COUNT))
    for each in (data, whole):
        assert gather(outputs(FoldLoader(each, 4, pad=0)), each.fold).tolist() == ROWS
        for other in (FoldLoader(each, 4, True, pad=0), FoldLoader(each, max_tokens=14, pad=0)):
            assert "gather(values, loader)" in failure(gather, outputs(other), each.fold)
        assert gather(each.column("id"), each.fold).tolist() == ROWS
        assert gather(list(each.fold), each.fold, by_position=True) == ROWS
    for shuffle in (False, True):
        refusal = failure(gather, outputs(DataLoader(data, shuffle=shuffle)), data.fold)
        assert (refusal is not None) == shuffle
    before = data.column("id")
    moving = FoldLoader(data, 4, True, exchange=1.0, pad=0)
    moving.set_epoch(1)
    list(moving)
    assert "before an exchange" in failure(gather, before, data.fold)
    own = Lists(ROWS)  # whose first shuffled epoch is in the order of its fold
    assert gather(ids(FoldLoader(own, 4, shuffle=True)), own.fold) == ROWS
    part = Subset(whole, [20, 7, 12, 3, 9, 1, 15])
    fold = partition(part, shuffle=False)
    assert gather(outputs(FoldLoader(part, pad=0)), fold).tolist() == part.indices
    assert "another order" in failure(gather, outputs(FoldLoader(part, 2, True, pad=0)), fold)


def assert_each_row_once(values, order, **options):
    assert value_counts(values, order, **options).sort_index().to_dict() == dict.fromkeys(ROWS, 1)
    expected = pd.Series(ROWS).describe().to_numpy()
    np.testing.assert_allclose(describe(values, order, **options).iloc[:, 0], expected)


def summaries(rank, world):
    gc.collect()
    for data in (dataset(), dataset(shared=True)):
        assert_each_row_once(outputs(FoldLoader(data, 4, pad=0)), data.fold)
        assert_each_row_once(data.column("id") + 0, data.fold)
        for loader in (FoldLoader(data, 4, True, pad=0), FoldLoader(data, max_tokens=14, pad=0)):
            loader.set_epoch(1)
            found = outputs(loader)
            for values in (found, found.tolist(), pd.Series(found)):
                assert_each_row_once(values, loader)
            for summary in (describe, value_counts) * (world > 1 and loader.max_tokens is None):
                assert "(values, loader)" in failure(summary, found, data.fold)
            assert "Pass dataset.fold" in failure(gather, data.column("id"), loader)
        for values in (data.column("id"), data.column("id").tolist()):
            assert_each_row_once(values, data.fold)
        assert_each_row_once(torch.tensor(data.fold.indices), data.fold, by_position=True)
    even = PreloadedDataset(ROWS, fold=partition(ROWS, pad=False))
    loader = FoldLoader(even, 4, shuffle=True)
    loader.set_epoch(1)
    assert_each_row_once(ids(loader), even.fold)
    drawn = FoldLoader(even, 4, weights=np.ones(COUNT))
    assert set(value_counts(ids(drawn), drawn)) == {1}


def copies_from_before_an_exchange(rank, world):
    for shared in (False, True):
        data = loader = None  # or their last pass would be taken for the new dataset's
        data = dataset(shared=shared)
        column, old = data.column("id"), data.fold
        copies = np.array(column), column.tolist(), column + 1.0
        assert gather(copies[2], old).tolist() == [row + 1 for row in ROWS]
        loader = FoldLoader(data, 4, True, exchange=1.0, pad=0)
        loader.set_epoch(1)
        found, now = outputs(loader), data.column("id")
        for stale in copies:
            assert "exchange" in failure(gather, stale, data.fold)
        assert "exchange" in failure(gather, np.array(now), old)
        for fresh in (now, np.array(now), now.tolist(), torch.tensor(now)):
            assert list(gather(fresh, data.fold)) == ROWS
        assert gather(found, loader).tolist() == ROWS
        assert gather(now * 1.0 + 1, data.fold, by_position=True).tolist()[0] == 1
        assert_each_row_once(copies[0], data.fold)  # whose padding is last, as it was
    data = PreloadedDataset([row % 2 for row in ROWS])
    stale = np.array(data.column(None))
    data.exchange(1)
    assert "name of that field" in failure(FoldLoader, data, weights=stale)
    fresh = data.column(None), np.array(data.array(None)), [row % 2 for row in ROWS]
    for weights in fresh * (world > 1):
        assert set(ids(FoldLoader(data, weights=weights))) == {1}


CASES = (
    *(summaries, copies_from_before_an_exchange),
    *(unshuffled, weights_by_source_row, epochs_without_set_epoch, subsets, subsets_and_exchanges),
    *(leftover_samplers, gathered_by_loader, gathered_kinds, gathered_by_fold),
)


def every_case(rank):
    for case in CASES:
        case(rank, dist.get_world_size())
    return len(CASES)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_every_row_is_where_stock_pytorch_has_it_or_the_program_is_refused(world):
    assert on_ranks(world, every_case) == [len(CASES)] * world
