import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

from partition import FoldLoader, FoldSampler, PreloadedDataset, partition
from support.data import Own, assert_same, frame, ids, ragged, sampler_rows
from support.internals import forbid
from support.loaders import assert_like_stock

FOLD = partition(45, rank=1, world_size=2)
SAMPLES = {
    "number": lambda n: n,
    "text": lambda n: "é" * n,
    "tuple of one shape": lambda n: (torch.full((2,), n), torch.full((2,), -n)),
    "mixed": lambda n: {"a": (n / 2, n > 9, f"{n}", bytes(n)), "b": {"c": np.float32(n)}},
    "bfloat16": lambda n: torch.full((2, 2), n, dtype=torch.bfloat16),
    "empty": lambda n: (np.zeros((0, 2)), np.array(n)),
    "list": lambda n: [n, n + 1],
    "surrogate": lambda n: "\ud800",
}


def assert_like_its_sampler(dataset, **options):
    assert_like_stock(
        lambda: FoldLoader(dataset, shuffle=True, **options),
        lambda: DataLoader(dataset, sampler=FoldSampler(dataset), **options),
        epochs=2,
    )


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5},
        {"batch_size": 5, "drop_last": True},
        {"batch_size": None},
        {"collate_fn": tuple},
    ],
    ids=range(4),
)
def test_batches_equal_a_stock_loaders(kind, options):
    assert_like_its_sampler(PreloadedDataset(range(45), SAMPLES[kind], fold=FOLD), **options)


def noisy(sample):
    return sample + torch.rand(1)


def do_nothing(worker):
    pass


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (lambda: PreloadedDataset(frame(45), fold=FOLD), {}),
        (lambda: PreloadedDataset(frame(45), fold=FOLD), {"worker_init_fn": do_nothing}),
        (lambda: PreloadedDataset(range(45), lambda n: np.full(50_000, n), fold=FOLD), {}),
        (lambda: PreloadedDataset(range(45), fold=FOLD, transform=noisy), {}),
        (lambda: PreloadedDataset(range(45), SAMPLES["bfloat16"], fold=FOLD), {"collate_fn": list}),
        (lambda: Own(45, rank=0, world_size=2), {}),
    ],
    ids=range(6),
)
def test_with_workers_batches_and_random_numbers_equal_a_stock_loaders(
    dataset, options, persistent
):
    assert_like_its_sampler(
        dataset(), batch_size=4, num_workers=2, persistent_workers=persistent, timeout=60, **options
    )


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_load_may_be_a_lambda_under_any_start_method(method):
    dataset = PreloadedDataset(range(45), lambda n: n, fold=FOLD)
    loader = FoldLoader(
        dataset, 4, num_workers=1, collate_fn=list, multiprocessing_context=method, timeout=100
    )
    assert ids(loader) == sampler_rows(45, 1, 2)


def test_plain_batches_are_gathered_without_making_samples(monkeypatch):
    dataset = PreloadedDataset(frame(45), fold=FOLD)
    forbid(monkeypatch, "making one sample", "making a list of samples")
    assert ids(FoldLoader(dataset, 8)) == sampler_rows(45, 1, 2)


def test_an_overridden_getitem_is_not_bypassed():
    class Negated(PreloadedDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert ids(FoldLoader(Negated(range(45), fold=FOLD), 8)) == [-n for n in FOLD]


def test_samples_of_unequal_shape_need_a_collate_function():
    dataset = PreloadedDataset(range(45), ragged, fold=FOLD)
    assert_like_its_sampler(dataset, batch_size=1)
    with pytest.raises(RuntimeError, match="equal size"):
        list(FoldLoader(dataset, 8))


def test_the_reshuffle_stays_inside_the_fold_and_differs_by_epoch_rank_and_seed():
    orders = set()
    for rank, seed in [(0, 0), (1, 0), (0, 1)]:
        sampler = FoldSampler(Own(60, rank=rank, world_size=2, seed=seed, epoch=2))
        assert isinstance(sampler, DistributedSampler)
        for epoch in range(4):
            sampler.set_epoch(epoch)
            order = list(sampler)
            assert sorted(order) == list(range(30))
            assert (order == sorted(order)) == (epoch == 2)
            orders.add(tuple(order))
    assert len(orders) == 3 * 3 + 1


@pytest.mark.parametrize("count", [1, 3, 17, 64])
@pytest.mark.parametrize("drop_last", [False, True])
def test_every_rank_takes_the_same_number_of_steps(count, drop_last):
    loaders = [
        FoldLoader(Own(count, rank=r, world_size=4), 2, drop_last=drop_last) for r in range(4)
    ]
    assert len({len(list(loader)) for loader in loaders} | {len(loaders[0])}) == 1


@pytest.mark.parametrize("shared", [False, True, "job"])
def test_a_load_that_returns_nothing_is_pointed_out(shared):
    dataset = PreloadedDataset(range(4), lambda row: None, shared=shared)
    with pytest.raises(TypeError, match=r"Every sample is None.*return"):
        list(FoldLoader(dataset, 2))


def test_misuse_is_named():
    dataset = Own(10)
    with pytest.raises(TypeError, match=r"Subset has no \.fold"):
        FoldLoader(Subset(Own(10, shuffle=False), [0]))
    with pytest.raises(ValueError, match="orders the rows itself"):
        FoldLoader(dataset, sampler=range(3))
    with pytest.raises(TypeError, match="exchange= moves a PreloadedDataset"):
        FoldLoader(dataset, exchange=1.0)
    with pytest.raises(ValueError, match=r"from 0.0 to 1.0"):
        FoldLoader(dataset, exchange=2)
    dataset.samples = dataset.samples[:9]
    with pytest.raises(ValueError, match="9 samples, but its fold has 10"):
        FoldSampler(dataset)


def vector(row):
    return {"id": row, "x": np.arange(row, row + 601, dtype=np.int32)}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "worker_init_fn": do_nothing}])
def test_batches_gathered_together_stay_apart(options):
    dataset = PreloadedDataset(range(5000), vector)
    loader = FoldLoader(dataset, 7, shuffle=True, **options)
    stock = DataLoader(list(map(vector, dataset.fold)), 7, sampler=loader.sampler)
    loader.set_epoch(1)
    expected = list(stock)
    loader.set_epoch(1)
    for batch, theirs in zip(loader, expected, strict=True):
        assert_same(batch, theirs)
        assert batch["x"].untyped_storage().nbytes() == batch["x"].nbytes
        batch["x"].zero_()
    assert_same(list(dataset), list(map(vector, dataset.fold)))


def test_only_the_batch_that_is_ragged_fails_to_stack():
    lengths = [2] * 4 + [3] * 4 + [4, 5, 4, 5, 6]
    dataset = PreloadedDataset(lengths, np.ones, fold=partition(lengths, shuffle=False))
    batches = iter(FoldLoader(dataset, 4))
    assert [next(batches).shape for _ in range(2)] == [(4, 2), (4, 3)]
    with pytest.raises(RuntimeError, match="equal size"):
        next(batches)
    assert next(batches).shape == (1, 6)
