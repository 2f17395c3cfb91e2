"""Any sampler over a whole dataset gives what DataLoader does over a list, on any machines."""

import random
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    Subset,
    WeightedRandomSampler,
    random_split,
)

from partition import FoldLoader, PreloadedDataset
from support.data import assert_same, frame, ragged, segments
from support.internals import forbid
from support.loaders import assert_like_stock, assert_resumes, train
from support.ranks import failure, on_machines, on_ranks

COUNT = 53


def sample(row):
    return {"id": row, "x": torch.full((3,), row / 2), "name": f"row {row}"}


def jitter(sample):
    return sample | {"x": sample["x"] + torch.rand(3)}


class Transformed(list):
    def __getitem__(self, index):
        return jitter(super().__getitem__(index))


class Negated(Subset):
    def __getitem__(self, index):
        return -super().__getitem__(index)["id"]

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class AsItGoes(Sampler):
    """Draws from the global generator between the model's own draws."""

    def __len__(self):
        return 24

    def __iter__(self):
        return (int(torch.randint(-COUNT, COUNT, ())) for _ in range(24))


class Counting(Sampler):
    """Counts its own epochs, and shuffles with generators of each kind."""

    def __init__(self, seed=2):
        self.turn, self.numpy, self.python = 0, None, random.Random(seed)

    def __len__(self):
        return 20

    def __iter__(self):
        self.turn += 1
        self.numpy = self.numpy or np.random.default_rng(1)
        order = self.numpy.permutation(COUNT - 9)[:20] + self.turn + self.python.randrange(3)
        return iter(order + np.random.randint(2))


class InPlace(Sampler):
    def __init__(self):
        self.rows = list(range(0, COUNT, 3))

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        random.Random(5).shuffle(self.rows)
        return iter(self.rows)


def orders(rank):
    """Return, by name, what makes a dataset of the plain and the transformed one, and options."""
    weights = torch.arange(COUNT).double()

    def nested(plain, noisy):
        part, _ = random_split(
            ConcatDataset([plain, Subset(noisy, [5, -1, 5]), plain]),
            [0.8, 0.2],
            torch.manual_seed(3),
        )
        return part

    def own(plain, noisy):
        return plain

    return {
        "weighted": (
            own,
            lambda d: {"sampler": WeightedRandomSampler(weights, 30 + 4 * rank), "batch_size": 4},
        ),
        "own generator": (
            lambda p, n: n,
            lambda d: {
                "sampler": RandomSampler(d, generator=torch.Generator().manual_seed(rank)),
                "batch_size": 5,
                "drop_last": True,
            },
        ),
        "nested": (nested, lambda d: {"sampler": DistributedSampler(d, seed=7), "batch_size": 6}),
        "batches": (
            lambda p, n: p + p,
            lambda d: {"batch_sampler": BatchSampler(DistributedSampler(d), 7, False)},
        ),
        "lists": (
            own,
            lambda d: {"batch_sampler": [[3, 3], [COUNT - 1], [0, 40, 20]], "collate_fn": list},
        ),
        "unbatched": (own, lambda d: {"sampler": [9, 50, 1], "batch_size": None}),
        "own getitem": (
            lambda p, n: Negated(p, range(3, 50)),
            lambda d: {"sampler": DistributedSampler(d), "batch_size": 4},
        ),
        "counting": (own, lambda d: {"sampler": Counting(), "batch_size": 3}),
        "in place": (own, lambda d: {"sampler": InPlace(), "batch_size": 5}),
        "as it goes": (own, lambda d: {"sampler": AsItGoes(), "batch_size": 4}),
    }


def loader_of(kind, dataset, options, **workers):
    return kind(dataset, **options(dataset), **workers)


def like_stock(rank, machines, shared):
    on_machines(rank, machines)
    listed = list(map(sample, range(COUNT)))
    ours = PreloadedDataset(range(COUNT), sample, shared=shared)
    for name, (view, options) in orders(rank).items():
        own, stock = view(ours, ours.with_transform(jitter)), view(listed, Transformed(listed))
        persistent = {"num_workers": 2, "persistent_workers": name != "weighted", "timeout": 60}
        for workers in ({}, persistent):
            assert_like_stock(
                partial(loader_of, FoldLoader, own, options, **workers),
                partial(loader_of, DataLoader, stock, options, **workers),
                random_seed=rank,
            )
    part, stock = (Subset(dataset, range(5, 40)) for dataset in (ours, listed))
    for shuffle in (True, False):
        expected = DataLoader(stock, 4, sampler=DistributedSampler(stock, shuffle=shuffle, seed=9))
        found = FoldLoader(part, 4, shuffle, seed=9)
        assert_same(*([batch for _, batch, _ in train(loader)] for loader in (found, expected)))
    assert_same(ours.array("x"), np.stack([each["x"] for each in listed]))
    assert ours.array("name").tolist() == [each["name"] for each in listed]
    assert ours.column("id").tolist() == list(ours.fold)
    assert_same([ours[0], ours[-1]], [listed[0], listed[-1]])
    return True


@pytest.mark.parametrize(("machines", "shared"), [((0, 0), True), ((0, 1, 0), "job")])
def test_batches_and_random_numbers_equal_a_stock_loaders(machines, shared):
    assert all(on_ranks(len(machines), like_stock, machines, shared, timeout=280))


def resume_anywhere(rank, machines):
    on_machines(rank, machines)
    ours = PreloadedDataset(range(COUNT), sample, shared="job")
    for name, (view, options) in orders(rank).items():
        if name != "as it goes":
            dataset = view(ours, ours.with_transform(jitter))
            assert_resumes(partial(loader_of, FoldLoader, dataset, options), random_seed=rank)
    for sampler in (
        Counting(rank),
        RandomSampler(ours, generator=torch.Generator().manual_seed(rank)),
    ):
        loader = FoldLoader(ours, 4, sampler=sampler)
        next(iter(loader))
        states = [None] * len(machines)
        dist.all_gather_object(states, loader.state_dict())
        if rank:
            loader.load_state_dict(states[0])
            with pytest.raises(ValueError, match="Save a state on each rank"):
                next(iter(loader))
    return states[0]


@pytest.mark.parametrize("machines", [(0,), (0, 1)])
def test_a_users_sampler_resumes_exactly_and_only_on_as_many_ranks(machines):
    state = on_ranks(len(machines), resume_anywhere, machines)[0]
    dataset = PreloadedDataset(range(COUNT), sample, shared=True)
    loader = FoldLoader(dataset, 4, sampler=range(COUNT))
    with pytest.raises(ValueError, match="does not repeat" if len(machines) == 1 else "on 2 ranks"):
        loader.load_state_dict(state), next(iter(loader))
    with pytest.raises(ValueError, match="saved with sampler"):
        FoldLoader(dataset).load_state_dict(state)


def test_a_sampler_that_draws_as_it_goes_resumes_only_between_epochs():
    dataset = PreloadedDataset(range(COUNT), shared=True)
    first, inside, after = (FoldLoader(dataset, 4, sampler=AsItGoes()) for _ in range(3))
    steps = train(first)
    list(islice(steps, 3))
    inside.load_state_dict(first.state_dict())
    assert "Give it a generator of its own" in failure(list, inside)
    list(islice(steps, 3))
    after.load_state_dict(first.state_dict())
    generator = torch.get_rng_state()
    expected = list(steps)
    torch.set_rng_state(generator)
    assert_same(list(train(after, 1)), expected)


def held_once(rank, path, cache):
    on_machines(rank, (0, 1, 0, 2))
    found = []
    for options in ({}, {"cooperative": True}, {"cache": cache}, {"cache": cache}):
        loads = []
        load = lambda row: loads.append(row["id"]) or ragged(row["id"])  # noqa: B023, E731
        dataset = PreloadedDataset(
            path,
            load,
            shared="job",
            freeze=True,
            **options,
            cache_key="v1" if "cache" in options else None,
        )
        loader = FoldLoader(dataset, 7, sampler=range(200), collate_fn=list)
        assert_same([each for batch in loader for each in batch], list(map(ragged, range(200))))
        found.append(loads)
    del dataset, loader
    before = segments()
    large = PreloadedDataset(range(400), lambda n: np.full(10_000, n), shared="job")
    sizes = {inode: size for inode, size in segments().items() if inode not in before}
    assert [
        int(batch[0, -1]) for batch in islice(FoldLoader(large, sampler=range(0, 400, 7)), 99)
    ] == list(range(0, 400, 7))
    return found, sizes


def test_the_job_loads_and_holds_each_row_once(linux, tmp_path):
    frame(200).to_csv(tmp_path / "a.csv", index=False)
    results = on_ranks(4, held_once, tmp_path / "a.csv", tmp_path / "cache")
    for turn in range(4):
        assert sorted(row for found, _ in results for row in found[turn]) == list(
            range(200 * (turn < 3))
        )
    files = {inode: size for _, sizes in results for inode, size in sizes.items()}
    assert len(files) == 3
    assert 1 <= sum(files.values()) / (400 * 80_000) < 1.01


def test_an_array_is_a_read_only_view_that_outlives_an_exchange(tmp_path):
    frame(5000).to_parquet(tmp_path / "a.parquet")
    for options in ({}, {"shared": True}, {"shared": "job"}):
        dataset = PreloadedDataset(
            tmp_path / "a.parquet",
            columns={"x": ["a", "b"], "id": "id", "name": "name"},
            transform=len,
            **options,
        )
        views = []
        for epoch in range(3):
            rows, x = np.array(dataset.array("id")), dataset.array("x")
            assert np.shares_memory(x, dataset.array("x"))
            assert not x.flags.writeable
            assert_same(x[17], dataset.with_transform(None)[17]["x"])
            views.append((x, np.stack([rows / 4, -rows / 8], axis=1)))
            dataset.exchange(epoch + 1)
        for x, expected in views:
            assert_same(x, expected)


def test_a_subset_keeps_the_one_call_gather_under_a_batch_transform(monkeypatch):
    dataset = PreloadedDataset(range(COUNT), sample, shared=True)
    forbid(monkeypatch, "making a list of samples")
    loader = FoldLoader(
        Subset(dataset + dataset, [60, 2, 5]),
        2,
        sampler=[2, 0, 1],
        batch_transform=lambda b: b["id"].tolist(),
    )
    assert list(loader) == [[5, 7], [2]]


def test_arguments_that_clash_are_named():
    dataset = PreloadedDataset(range(9), shared=True)
    for options, message in (
        ({"sampler": [0], "weights": [1] * 9}, "weights= is for FoldLoader's own order"),
        ({"sampler": [0], "shuffle": True}, "mutually exclusive"),
        ({"pad": 0, "collate_fn": list}, "batch_transform="),
        ({"max_tokens": 9, "drop_last": True}, "leaves no row out"),
    ):
        with pytest.raises(ValueError, match=message):
            FoldLoader(dataset, **options)
    with pytest.raises(ValueError, match="no mode"):
        PreloadedDataset(range(9), shared="machine")
    with pytest.raises(TypeError, match=r"ConcatDataset has no \.fold"):
        FoldLoader(dataset + PreloadedDataset(range(9)))
