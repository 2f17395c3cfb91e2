"""Passes, breaks, errors and resumes, in any order, give what they give under DataLoader."""

import itertools
import json
import random
import types

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from partition import FoldLoader, FoldSampler, PreloadedDataset
from partition._serve import iterator
from support.data import assert_same, ids
from support.loaders import assert_like_stock, assert_resumes, seed, set_epoch, train
from support.ranks import on_machines, on_ranks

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


class Odd:
    """Its batches come from any function."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return self.batches()


def stateful_samplers(losses):
    """Return batch samplers whose state lies anywhere but in their attributes."""
    generator, counter, queue = random.Random(0), itertools.count(), list(range(COUNT)) * 3
    helper, streams = types.SimpleNamespace(at=0), [itertools.count(), itertools.count(9)]

    def shuffled_as_it_goes():  # so that a forecast fails
        rows = list(range(COUNT))
        for at in range(0, 60, 4):
            yield rows[at : at + 4]
            generator.shuffle(rows)

    def with_a_helper():
        for _ in range(12):
            helper.at += 1
            yield [helper.at % COUNT, 0]

    functions = [
        shuffled_as_it_goes,
        with_a_helper,
        lambda: ([generator.randrange(COUNT), 69] for _ in range(12)),
        lambda: ([random.randrange(COUNT), next(counter) % COUNT] for _ in range(12)),
        lambda: ([queue.pop(), queue.pop()] for _ in range(12)),
        lambda: ([next(each) % COUNT for each in streams] for _ in range(12)),
        lambda: ([int(losses[-1] * COUNT), 1] for _ in range(12)),
        lambda: iter([[3, 60], [4, 999], [5, 61], [6, 62], [7, 63]]),
    ]
    one_shot = BatchSampler(itertools.cycle(range(COUNT)), 3, False)
    return [*map(Odd, functions), one_shot]


def left_early(kind, dataset, workers):
    seed(0)
    random.seed(0)
    seen = [0.5]
    for sampler in stateful_samplers(seen):
        loader = kind(dataset, batch_sampler=sampler, num_workers=workers)
        for steps in (4, 14, 3)[: 3 - workers]:
            batches = iter(loader)
            for _ in range(steps):
                try:
                    seen.append(next(batches).tolist())
                except (IndexError, StopIteration) as error:
                    seen.append(type(error).__name__)
                seen.append(random.random())
            getattr(batches, "_shutdown_workers", int)()
    return seen


def waits_and_batches(dataset, options):
    """Return how many batches were drawn before their rows were asked for, and the batches."""
    waits, fetch = [], iterator.with_rows
    iterator.with_rows = lambda *given, **named: waits.append(1) or fetch(*given, **named)
    seed(0)
    try:
        batches = [batch.tolist() for batch in FoldLoader(dataset, **options)]
    finally:
        iterator.with_rows = fetch
    return len(waits), batches


def usual_samplers(data):
    order = np.random.default_rng(0).permutation(COUNT)
    lists = [part.tolist() for part in np.split(order, [3, 4, 9, 20, 22, 30, 41, 50])]
    samplers = [
        RandomSampler(data),
        RandomSampler(data, True, 200),
        SequentialSampler(data),
        SubsetRandomSampler(range(5, 60)),
        WeightedRandomSampler(range(1, COUNT + 1), 90),
        DistributedSampler(data),
        order,
        torch.from_numpy(order),
    ]
    functions = [
        lambda: (batch for batch in lists),
        lambda: (lists[place] for place in [4, 2, 7, 0, 1, 3]),
        lambda: (order[at : at + 4] for at in range(0, COUNT, 4)),
        lambda: iter(torch.from_numpy(order).split(4)),
        lambda: itertools.islice(BatchSampler(order.tolist(), 4, True), 2, None, 3),
    ]
    return [
        *({"sampler": each, "batch_size": 4} for each in samplers),
        {"sampler": RandomSampler(data), "batch_size": 4, "drop_last": True},
        *({"batch_sampler": Odd(each)} for each in functions),
    ]


def over_two_machines(rank):
    on_machines(rank, (0, 1))
    dataset, listed = PreloadedDataset(range(COUNT), shared="job"), list(range(COUNT))
    for ours, workers in ((dataset, 0), (dataset.with_transform(int) if rank else dataset, 1)):
        assert left_early(FoldLoader, ours, workers) == left_early(DataLoader, listed, workers)
    waits = []
    for options in usual_samplers(listed):
        count, batches = waits_and_batches(dataset, options)
        seed(0)
        assert batches == [batch.tolist() for batch in DataLoader(listed, **options)]
        waits.append(count)
    with pytest.warns(UserWarning, match="cannot foresee"):
        list(FoldLoader(dataset, sampler=(random.randrange(COUNT) for _ in range(99))))
    return waits


def test_fetching_ahead_changes_no_sampler_and_foresees_the_usual_ones():
    for waits in on_ranks(2, over_two_machines):
        assert set(waits) == {1}, str(waits)


HIDDEN = {"generator": random.Random()}


class Hiding(Sampler):
    def __len__(self):
        return 60

    def __iter__(self):
        return iter([*range(40), *HIDDEN["generator"].sample(range(COUNT), 20)])


class Telling(Hiding):
    def state_dict(self):
        return {"generator": HIDDEN["generator"].getstate()}

    def load_state_dict(self, state):
        HIDDEN["generator"].setstate(state["generator"])


def resumed(sampler, epochs, steps):
    """Return the rest of a run, and what a new process makes of it."""
    dataset = PreloadedDataset(range(COUNT), shared=True)
    HIDDEN["generator"].seed(0)
    loader = FoldLoader(dataset, 2, sampler=sampler())
    run = train(loader, epochs=4)
    list(itertools.islice(run, 30 * epochs + (steps or 0)))
    if steps == 0:
        loader.set_epoch(epochs)
        run = train(loader, epochs, 4)
    state = json.loads(json.dumps(loader.state_dict()))
    expected = ids(batch for _, batch, _ in run)
    HIDDEN["generator"].seed(0)
    later = FoldLoader(dataset, 2, sampler=sampler())
    later.load_state_dict(state)
    return expected, ids(batch for _, batch, _ in train(later, state["epoch"], 4))


@pytest.mark.parametrize("steps", [None, 0, 25])
def test_a_sampler_with_hidden_state_resumes_right_or_is_refused(steps):
    assert_same(*resumed(Hiding, int(not steps), steps))
    with pytest.raises(ValueError, match="give it a state_dict"):
        resumed(Hiding, 2, steps)
    assert_same(*resumed(Telling, 2, steps))


class Hardest:
    def __init__(self):
        self.losses = np.ones(COUNT)

    def __iter__(self):
        return iter(np.argsort(-self.losses, kind="stable")[:6].tolist())


def test_a_sampler_that_follows_the_losses_or_is_unseeded_resumes_between_epochs():
    def epoch(loader):
        rows = ids(loader)
        loader.sampler.losses[rows] /= 2
        return rows

    dataset = PreloadedDataset(range(COUNT), shared=True)
    first, later = (FoldLoader(dataset, 2, sampler=Hardest()) for _ in range(2))
    epoch(first), epoch(first)
    later.load_state_dict(first.state_dict())
    later.sampler.losses = first.sampler.losses.copy()
    assert [epoch(later), epoch(later)] == [list(range(12, 18)), list(range(18, 24))]

    unseeded = Odd(lambda: iter(np.random.default_rng().permutation(COUNT)))
    first, later = (FoldLoader(dataset, 2, sampler=unseeded) for _ in range(2))
    ids(first), ids(first)
    later.load_state_dict(first.state_dict())
    assert sorted(ids(later)) == list(range(COUNT))


class Curriculum:
    share = 0.1

    def __iter__(self):
        return iter(random.sample(range(int(self.share * COUNT)), 6))


def test_what_the_program_sets_on_a_sampler_holds_after_a_resume():
    def epoch(loader, share):
        loader.sampler.share = share
        random.seed(share)
        return ids(loader)

    dataset = PreloadedDataset(range(COUNT), shared=True)
    first, *later = (FoldLoader(dataset, size, sampler=Curriculum()) for size in (2, 2, 3))
    epoch(first, 0.2), epoch(first, 0.5)
    state, expected = first.state_dict(), epoch(first, 0.9)
    for loader in later:
        loader.load_state_dict(state)
        assert epoch(loader, 0.9) == expected


class Eager:
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return iter([self.generator.sample(range(COUNT), 2) for _ in range(3)])


@pytest.mark.parametrize("persistent", [False, True])
def test_a_batch_sampler_that_draws_in_iter_resumes_with_workers(persistent):
    dataset = PreloadedDataset(range(COUNT), shared=True)
    options = {"num_workers": 1, "persistent_workers": persistent}
    assert_resumes(lambda: FoldLoader(dataset, batch_sampler=Eager(), **options))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_shares_the_loaders_generator_resumes(workers):
    def build(kind=FoldLoader):
        generator = torch.Generator().manual_seed(1)
        sampler = RandomSampler(dataset, generator=generator)
        return kind(dataset, 20, sampler=sampler, generator=generator, num_workers=workers)

    dataset = PreloadedDataset(range(COUNT), shared=True)
    assert_like_stock(build, lambda: build(DataLoader))
    assert_resumes(build, every_step=True)
