"""Only a loader shuffles, and it does so in every pass."""

from functools import partial
from itertools import islice, product

import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, DistributedSampler, Subset

from partition import CachedDataset, FoldLoader, FoldSampler, PreloadedDataset, partition
from support.data import Own, ids, sampler_rows
from support.loaders import assert_resumes
from support.ranks import failure, on_machines, on_ranks

COUNT = 41


def orders(rank, world):
    on_machines(rank, (0, 1, 1))
    dealt = sampler_rows(COUNT, rank, world)
    real = len(range(rank, COUNT, world))
    fold = PreloadedDataset(range(COUNT))
    assert ids(FoldLoader(fold, 4)) == sorted(dealt[:real]) + dealt[real:]
    assert ids(FoldLoader(fold, 4, shuffle=True)) == dealt
    for options, exchange in (({"shared": True}, 0), ({"shared": "job"}, 0), ({}, 1.0)):
        dataset = PreloadedDataset(range(COUNT), **options)
        if not exchange:
            assert ids(FoldLoader(dataset, 4)) == sampler_rows(COUNT, rank, world, shuffle=False)
        loader = FoldLoader(dataset, 4, shuffle=True, exchange=exchange)
        for epoch in range(3):  # with no set_epoch
            assert ids(loader) == sampler_rows(COUNT, rank, world, epoch)
    for options, fraction in product(({}, {"shared": True}), (1.0, 0.5)):
        dataset = PreloadedDataset(range(COUNT), **options)
        dataset.exchange(2, fraction)
        rows = list(dataset.fold)
        expected = sorted(rows[:real]) + rows[real:]
        if options:
            expected = sampler_rows(COUNT, rank, world, shuffle=False)
        assert ids(FoldLoader(dataset, 4)) == expected
    found = {}
    for exchange in (0, 1.0):
        unshuffled = PreloadedDataset(range(COUNT), fold=partition(COUNT, shuffle=False))
        loader = FoldLoader(unshuffled, 4, shuffle=True, exchange=exchange)
        found[exchange] = [ids(loader) for _ in range(3)]
    return found


@pytest.mark.parametrize("world", [1, 2, 3])
def test_orders_are_the_sources_or_the_samplers_and_unshuffled_folds_are_shuffled(world):
    results = on_ranks(world, orders, world)
    for exchange in (0, 1.0):
        for epoch in range(3):
            assert {row for own in results for row in own[exchange][epoch]} == set(range(COUNT))
        for epochs in (own[exchange] for own in results):
            assert len({tuple(rows) for rows in (*epochs, sorted(epochs[0]))}) == 4
            assert (set(epochs[1]) != set(epochs[2])) == (exchange and world > 1)


class KFold(list):
    fold = 2


def over_cached(rank, world):
    cached = CachedDataset(KFold(range(COUNT)))
    joined = ConcatDataset([Subset(cached, range(20)), Subset(cached, range(20, COUNT))])
    dealt = sampler_rows(COUNT, rank, world)
    for dataset in (cached, joined):
        assert ids(FoldLoader(dataset, 4)) == sampler_rows(COUNT, rank, world, shuffle=False)
        loader = FoldLoader(dataset, 4, shuffle=True)
        first, second = ids(loader), ids(loader)
        assert first == dealt != second
        assert sorted(second) == sorted(dealt)
        drawn = ids(FoldLoader(dataset, 4, weights=[row % 2 for row in range(COUNT)]))
        assert set(drawn) <= {row for row in dealt if row % 2}
        loader = FoldLoader(dataset, 4, sampler=DistributedSampler(dataset))
        assert (loader.set_epoch(1) or ids(loader)) == sampler_rows(COUNT, rank, world, 1)
        assert_resumes(partial(FoldLoader, dataset, 4, True))
    texts = CachedDataset([{"id": row, "ids": [0] * (row % 7 + 1)} for row in range(COUNT)])
    batches = list(FoldLoader(texts, max_tokens=12, pad=0))
    assert max(batch["ids"].numel() for batch in batches) <= 12
    assert sorted(ids(batches)) == sorted(dealt[: len(range(rank, COUNT, world))])
    return True


@pytest.mark.parametrize("world", [1, 3])
def test_over_a_cached_dataset_each_rank_keeps_to_its_fold(world):
    assert all(on_ranks(world, over_cached, world))


def test_a_cached_dataset_may_grow_between_epochs():
    rows = list(range(5))
    loader = FoldLoader(CachedDataset(rows), 2, shuffle=True)
    assert sorted(ids(loader)) == rows
    rows += [5, 6]
    assert (len(loader), sorted(ids(loader))) == (4, rows)


def test_a_number_named_fold_is_no_fold():
    with pytest.raises(TypeError, match=r"KFold has no \.fold from partition"):
        FoldLoader(KFold(range(5)))


LOADERS = {
    "ours": lambda dataset: FoldLoader(dataset, 4, True),
    "stock": lambda dataset: DataLoader(dataset, 4, sampler=FoldSampler(dataset)),
    "batch sampler": lambda dataset: FoldLoader(
        dataset, batch_sampler=BatchSampler(FoldSampler(dataset), 4, False)
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_only_a_finished_pass_begins_the_next_epoch_and_only_without_set_epoch(kind):
    told, untold = (LOADERS[kind](Own(COUNT)) for _ in range(2))
    sampler = told.batch_sampler.sampler
    epochs = [sampler.set_epoch(epoch) or ids(told) for epoch in range(3)]
    assert ids(told) == epochs[2]
    next(iter(untold))
    iter(untold)
    assert ids(islice(untold, len(untold))) == epochs[0]
    assert [ids(untold), ids(untold)] == epochs[1:]


def peek_alone(rank):
    loader = FoldLoader(PreloadedDataset(range(COUNT)), 4, True, exchange=1.0)
    ids(loader)
    return failure(next, iter(loader)) if rank == 0 else None


def test_a_lone_look_into_an_epoch_that_exchanges_names_set_epoch():
    assert "call set_epoch on all" in on_ranks(2, peek_alone, group_timeout=3)[0]


def test_epochs_go_on_from_a_loaded_state():
    first, later = (FoldLoader(Own(COUNT), 4, True) for _ in range(2))
    ids(first)
    batches = iter(first)
    next(batches)
    later.load_state_dict(first.state_dict())
    assert [ids(later), ids(later)] == [ids(batches), ids(first)]


def test_a_generator_or_the_samplers_seed_seeds_the_order():
    dataset = PreloadedDataset(range(COUNT), shared=True)
    generator = torch.Generator().manual_seed(7)
    sampler = FoldSampler(dataset)
    sampler.seed = 7
    expected = sampler_rows(COUNT, 0, 1, seed=7)
    assert ids(FoldLoader(dataset, 4, True, generator=generator)) == list(sampler) == expected
    assert ids(FoldLoader(dataset, 4, True, generator=torch.Generator(), seed=7)) == expected
    assert ids(FoldLoader(dataset, 4, generator=generator)) == list(range(COUNT))


def with_own_generator(rank):
    dataset = PreloadedDataset(range(COUNT), shared=True)
    return ids(FoldLoader(dataset, 4, True, generator=torch.Generator().manual_seed(1 + rank)))


def test_the_generators_of_several_ranks_leave_the_order_alone():
    assert on_ranks(2, with_own_generator) == [sampler_rows(COUNT, rank, 2) for rank in range(2)]


def test_a_subclass_of_the_sampler_keeps_its_own_iteration():
    class Backwards(FoldSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    dataset = Own(COUNT)
    assert ids(FoldLoader(dataset, 4, sampler=Backwards(dataset))) == list(dataset.fold)[::-1]
