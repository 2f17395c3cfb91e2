"""Passes, breaks, errors and resumes, in any order, give what they give under DataLoader."""

import itertools
import json
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Sampler

from partition import FoldLoader, FoldSampler, PreloadedDataset
from support.data import assert_same, ids
from support.loaders import seed, set_epoch
from support.ranks import failure, on_machines, on_ranks

COUNT = 70
WORKERS = [{}, {"num_workers": 1, "persistent_workers": True}]


def uneven(row):
    """Return a sample that sometimes cannot be stacked with others."""
    return torch.full((2 + (row % 23 == 5),), row)


def fragile(sample):
    if sample[0] % 17 == 3:
        raise OSError("corrupt image")
    return sample[:2] + torch.rand(1)


class Transformed(list):
    def __getitem__(self, index):
        return fragile(super().__getitem__(index))


class Drifting(Sampler):
    """Changes all that it has as it goes, and shuffles in place at its end."""

    def __init__(self):
        self.rows, self.count = list(range(COUNT)), 0
        self.python, self.numpy = random.Random(1), np.random.default_rng(2)

    def __len__(self):
        return 40

    def __iter__(self):
        for _ in range(40):
            self.count += 1
            place = self.count + self.python.randrange(9) + self.numpy.integers(9)
            yield self.rows[place % COUNT]
        self.python.shuffle(self.rows)


SAMPLERS = {
    "distributed": lambda data: DistributedSampler(data, seed=3),
    "generator": lambda data: RandomSampler(data, generator=torch.Generator().manual_seed(1)),
    "drawing": lambda data: RandomSampler(data, True, 90, torch.Generator().manual_seed(2)),
    "drifting": lambda data: Drifting(),
}


def walk(build, number, may_resume):
    """Return all that a program sees. It saves and loads only if it has a FoldLoader."""
    choose, seen = random.Random(number), []
    seed(number)
    loader = build()
    for epoch in range(6):
        set_epoch(loader, epoch)
        batches = iter(loader)
        steps = choose.choice([0, 1, 3, len(loader) - 1, len(loader), len(loader) + 1])
        resumes_at = choose.randrange(1, len(loader)) if may_resume else None
        for step in range(steps):
            if step == resumes_at and isinstance(loader, FoldLoader):
                state, loader = json.loads(json.dumps(loader.state_dict())), build()
                loader.load_state_dict(state)
                loader.set_epoch(epoch)
                batches = iter(loader)
            try:
                seen.append(next(batches))
            except (OSError, RuntimeError, StopIteration) as error:
                seen.append(type(error).__name__)
            seen.append(torch.rand(1))
    if not isinstance(loader, FoldLoader) and loader.num_workers:
        batches._shutdown_workers()  # an error has left it to the collector, which takes seconds
    return seen


def compare_walks(rank, mode):
    on_machines(rank, (0, 1))
    shared = {"shared": True, "job": "job"}.get(mode, False)
    plain, listed = (
        PreloadedDataset(range(COUNT), uneven, shared=shared),
        [*map(uneven, range(COUNT))],
    )
    pairs = (plain, listed), (plain.with_transform(fragile), Transformed(listed))
    orders, kinds = [None, *SAMPLERS] if shared else [None], set()
    for number, ((ours, stock), workers, order) in enumerate(
        itertools.product(pairs, WORKERS, orders)
    ):
        if workers and order != ("drawing" if shared else None):
            continue

        def build(ours=ours, workers=workers, order=order):
            if order is None:
                return FoldLoader(ours, 4, True, exchange=float(mode == "exchange"), **workers)
            return FoldLoader(ours, 4, sampler=SAMPLERS[order](ours), **workers)

        def build_stock(ours=ours, stock=stock, workers=workers, order=order):
            if mode == "fixed":
                return DataLoader(ours, 4, sampler=FoldSampler(ours), **workers)
            return DataLoader(
                stock, 4, sampler=SAMPLERS.get(order, DistributedSampler)(stock), **workers
            )

        may_resume = not (workers and ours.transform)  # workers are seeded anew
        found = walk(build, number, may_resume)
        assert_same(found, walk(build_stock, number, may_resume))
        kinds |= {each for each in found if isinstance(each, str)}
    return kinds


def in_every_mode(rank):
    return [compare_walks(rank, mode) for mode in ("fixed", "exchange", "shared", "job")]


def test_a_random_walk_equals_a_stock_loaders():
    for kinds in zip(*on_ranks(2, in_every_mode), strict=True):
        assert set.union(*kinds) >= {"OSError", "RuntimeError"}


class FromGlobal(Sampler):
    def __iter__(self):
        return (random.randrange(COUNT) for _ in range(40))


def beyond_hiding(rank):
    on_machines(rank, (0, 1))
    dataset, found = PreloadedDataset(range(COUNT), shared="job"), []
    generator = torch.Generator()

    def sharing_a_generator():
        for _ in FoldLoader(dataset, 4, sampler=RandomSampler(dataset, True, 400, generator)):
            torch.rand(1, generator=generator)

    def going_on():
        loader = FoldLoader(dataset, 4, sampler=itertools.cycle(range(COUNT)))
        assert ids(itertools.islice(loader, 2)) == list(range(8))
        next(iter(loader))

    def from_global():
        ids(FoldLoader(dataset, 4, sampler=FromGlobal()))

    for program in (from_global, sharing_a_generator, going_on):
        found.append(failure(program))
        dist.barrier()
    return found


def test_a_sampler_that_reading_ahead_would_change_is_refused():
    for from_global, shared, going_on in on_ranks(2, beyond_hiding):
        assert "draws from a global generator as it goes" in from_global
        assert "other code change RandomSampler.generator" in shared
        assert "iterator of a pass that was left early" in going_on
