import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from partition import FoldLoader, FoldSampler, PreloadedDataset, partition
from support.data import assert_same, frame, ids, ragged, sampler_rows, segments
from support.internals import (
    FOR_GOOD,
    exchange_in_rounds_of,
    intercept,
    shrink,
    without_memory_files,
)
from support.ranks import on_ranks

CASES = [
    (41, {}),
    (2, {}),
    (0, {}),
    (41, {"drop_last": True}),
    (2, {"drop_last": True}),
    (41, {"pad": False}),
    (2, {"pad": False}),
    (41, {"rows": [7, 7, 3, 40, 0, 9, 12], "seed": 5}),
    (41, {"stratify": np.arange(41) % 5, "epoch": 2}),
    (41, {"stratify": np.arange(41) % 5, "drop_last": True}),
]


def even(row):
    return {"id": row, "x": (np.full((3, 5), row, np.int16), None, np.zeros(0))}


def long(row):
    return np.full((5 + row % 7, 300), row, np.float32), f"row {row}", row


def exchange_all(rank, has_memfd, sample, is_drafted):
    exchange_in_rounds_of(FOR_GOOD, 300)
    if is_drafted:  # as large data is: written where it stays, in the order of its arrival
        shrink(FOR_GOOD, telling_bytes=0)
    if not has_memfd:
        without_memory_files(FOR_GOOD)
    for count, options in CASES:
        loads = []
        load = lambda row: loads.append(row) or sample(row)  # noqa: B023, E731
        fold = partition(count, **options)
        dataset = PreloadedDataset(range(count), load, fold=fold, freeze=True)
        first = len(loads)
        for epoch in (1, 7, 7, 0):
            dataset.exchange(epoch)
            assert dataset.fold == partition(count, **options | {"epoch": epoch})
            assert_same(list(dataset), list(map(sample, dataset.fold)))
        assert len(loads) - first <= options.get("drop_last", 0)
        dataset.exchange(9, 0.5)
        assert_same(list(dataset), list(map(sample, dataset.fold)))
    return len(CASES)


@pytest.mark.parametrize(("world", "has_memfd"), [(1, True), (3, True), (4, False)])
@pytest.mark.parametrize(("sample", "is_drafted"), [(ragged, False), (even, False), (long, True)])
def test_after_an_exchange_the_dataset_is_that_epochs_fold(world, has_memfd, sample, is_drafted):
    assert on_ranks(world, exchange_all, has_memfd, sample, is_drafted) == [len(CASES)] * world


def photo(row):
    height, width = np.random.default_rng(row).integers(100, 330, 2)
    return np.full((height, width, 3), row, np.uint8)


def exchange_photos(rank):
    loader = FoldLoader(PreloadedDataset(range(67), photo), 8, exchange=1.0, collate_fn=list)
    for epoch in range(4):
        loader.set_epoch(epoch)
        found = [sample for batch in loader for sample in batch]
        assert_same(found, list(map(photo, sampler_rows(67, rank, 2, epoch))))
    return len(found)


@pytest.mark.quick
def test_large_unequal_samples_are_exchanged_from_a_padded_fold():
    assert on_ranks(2, exchange_photos) == [34, 34]


def trade(rank):
    dataset = PreloadedDataset(range(1001))
    folds = [list(dataset)]
    for epoch in (1, 2, 3):
        dataset.exchange(epoch, fraction=0.2)
        assert (list(dataset), dataset.fold.epoch) == (list(dataset.fold), epoch)
        folds.append(list(dataset))
    return folds


def test_a_fraction_trades_only_that_share_and_keeps_every_row():
    results = on_ranks(4, trade)
    for epoch in (1, 2, 3):
        assert {row for folds in results for row in folds[epoch]} == set(range(1001))
        for folds in results:
            assert len(folds[epoch]) == 251
            assert 20 < len(set(folds[epoch]) - set(folds[epoch - 1])) <= 50


def train(loader, set_epoch):
    torch.manual_seed(0)
    layers = (
        torch.nn.Linear(5, 8),
        torch.nn.BatchNorm1d(8),
        torch.nn.Dropout(),
        torch.nn.Linear(8, 3),
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for epoch in range(3):
        set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return torch.cat([value.flatten().double() for value in model.state_dict().values()])


def train_every_way(rank):
    samples = [(torch.rand(5, generator=torch.manual_seed(n)), n % 3) for n in range(103)]
    sampler = DistributedSampler(samples)
    stock = train(DataLoader(samples, 8, sampler=sampler), sampler.set_epoch)
    shared = PreloadedDataset(samples, shared=True)
    loaders = {
        "exchange": FoldLoader(PreloadedDataset(samples), 8, shuffle=True, exchange=1.0),
        "shared": FoldLoader(shared, 8, shuffle=True),
        "shared, stock sampler": DataLoader(shared, 8, sampler=DistributedSampler(shared)),
        "fixed": FoldLoader(PreloadedDataset(samples), 8, shuffle=True),
    }
    return [
        name for name, it in loaders.items() if torch.equal(train(it, it.sampler.set_epoch), stock)
    ]


def test_training_equals_stock_ddp_bit_for_bit():
    assert on_ranks(4, train_every_way) == [["exchange", "shared", "shared, stock sampler"]] * 4


def row_of_worker(samples):
    fold = torch.utils.data.get_worker_info().dataset.fold
    assert set(samples) <= set(fold)
    return samples


def with_workers(rank, method):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}
    dataset = PreloadedDataset(range(50))
    collate = row_of_worker if method == "fork" else list
    loader = FoldLoader(dataset, 4, exchange=1.0, collate_fn=collate, **options)
    return [loader.set_epoch(epoch) or ids(loader) for epoch in (1, 2, 3, 0)]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_workers_see_the_new_rows(method):
    for rank, epochs in enumerate(on_ranks(2, with_workers, method)):
        assert epochs == [sampler_rows(50, rank, 2, epoch) for epoch in (1, 2, 3, 0)]


def old_iterators(rank):
    for epoch, (is_stock, workers) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)]):
        dataset = PreloadedDataset(range(200), fold=partition(200, epoch=epoch))
        options = {"num_workers": workers, "collate_fn": list}
        if is_stock:
            loader = DataLoader(dataset, 4, sampler=FoldSampler(dataset), **options)
        else:
            loader = FoldLoader(dataset, 4, **options)
        batches = iter(loader)
        seen = next(batches)
        dataset.exchange(9)
        with pytest.raises(RuntimeError, match="exchange"):  # noqa: PT012
            for batch in batches:
                seen += batch
        assert seen == sampler_rows(200, rank, 2, epoch)[: len(seen)]
    return True


def test_an_iterator_from_the_old_epoch_raises_and_never_yields_wrong_rows():
    assert all(on_ranks(2, old_iterators))


def held_while_exchanging(rank, spread):
    dataset = PreloadedDataset(range(4000), lambda n: np.full(2500 + n % spread, n, float))
    held = []

    def watched(call, *args):
        held.append(sum(segments().values()))
        return call(*args)

    intercept(FOR_GOOD, "write segment", watched)
    intercept(FOR_GOOD, "exchange round", watched)
    for epoch in range(1, 5):
        dataset.exchange(epoch)
    return max(held) / dataset.nbytes, sum(segments().values()) / dataset.nbytes


@pytest.mark.parametrize("spread", [1, 9])
def test_ranks_free_what_they_have_sent(linux, spread):
    for during, after in on_ranks(2, held_while_exchanging, spread):
        assert during < 1.2
        assert after < 1.02


def in_subgroups(rank):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    count = 20 + rank % 2
    fold = partition(count, process_group=group)
    dataset = PreloadedDataset(range(count), fold=fold)
    dataset.exchange(1 + rank % 2)
    shared = PreloadedDataset(range(count), fold=fold, shared=True)
    return list(dataset), list(shared)


def test_each_data_parallel_group_works_on_its_own():
    for rank, (exchanged, shared) in enumerate(on_ranks(4, in_subgroups)):
        assert exchanged == sampler_rows(20 + rank % 2, rank // 2, 2, 1 + rank % 2)
        assert shared == list(range(20 + rank % 2))


def in_order(count, rank, world):
    """Return DistributedSampler's rows, ascending and with the padding last."""
    rows, real = sampler_rows(count, rank, world), len(range(rank, count, world))
    return sorted(rows[:real]) + rows[real:]


def own_and_given_folds(rank, world, path):
    for count in (0, 1, 41):
        own = path / f"{count}.parquet"
        for options in ({}, {"cooperative": True}, {"max_errors": 1}, {"cache": path / "cache"}):
            dataset = PreloadedDataset(own, **options)
            found = [row["id"] for row in dataset]
            assert found == list(dataset.fold) == in_order(count, rank, world)
            given = PreloadedDataset(own, fold=partition(count), **options)
            assert [row["id"] for row in given] == sampler_rows(count, rank, world)
            dataset.exchange(1)
            copied = pickle.loads(pickle.dumps(dataset))
            for each in (dataset, copied):
                assert [row["id"] for row in each] == sampler_rows(count, rank, world, 1)
    whole = PreloadedDataset(range(41), shared=True)
    assert list(whole.fold) == list(DistributedSampler(range(41), shuffle=False))
    return True


@pytest.mark.parametrize("world", [1, 3])
def test_an_own_fold_ascends_and_a_given_or_exchanged_one_has_the_samplers_order(tmp_path, world):
    for count in (0, 1, 41):
        frame(count).to_parquet(tmp_path / f"{count}.parquet", row_group_size=9)
    assert all(on_ranks(world, own_and_given_folds, world, tmp_path))
