"""In the default mode, ranks find out without waiting that they go through different rows."""

import contextlib
import os
import random
import time
from datetime import timedelta
from itertools import islice
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from partition import FoldLoader, FoldSampler, PreloadedDataset, gather, partition
from support.programs import start, torchrun
from support.ranks import on_ranks
from support.splits import Lists

COUNT = 60


class PeerFailedError(Exception):
    pass


def meet(has_failed=False):
    """Stand for the all-reduce of a step, through which a rank also says that it has failed."""
    dist.all_reduce(failures := torch.tensor([int(has_failed)]))
    if failures.item():
        raise PeerFailedError


def train(loader, epochs=2, after=lambda: None, steps=None):
    for _ in range(epochs):
        for _ in islice(loader, steps):
            meet()
        after()


def loader(source=range(COUNT), size=2, shuffle=True, **options):
    return FoldLoader(PreloadedDataset(source, **options), size, shuffle)


def listed(rank):
    return random.Random(rank).sample([f"/data/{n}.png" for n in range(COUNT)], COUNT)


def on_rank_0(rank, make):
    def validate():
        if rank == 0:
            list(make())
        meet()

    return validate


def cut_first(rank):
    frame = pd.DataFrame({"id": range(COUNT)})
    train(loader(frame.iloc[partition(frame).indices]))


def predicted_from_other_orders(rank):
    list(loader(listed(rank), shuffle=False))


def validated_alone(rank, kind=FoldLoader, size=2, **options):
    held_out = PreloadedDataset(range(100, 112), **options)
    train(loader(), after=on_rank_0(rank, lambda: kind(held_out, size)))


def validated_alone_without_collectives(rank):
    training, validate = loader(), on_rank_0(rank, lambda: loader(range(9)))
    for _ in range(2):
        list(training)
        validate()


def one_pass_more(rank):
    training = loader(shared=True)
    on_rank_0(rank, lambda: training)()
    train(training, steps=4)


def other_epochs(rank, is_stock=False):
    data = PreloadedDataset(range(COUNT), shared=True)
    batches = (
        DataLoader(data, 2, sampler=FoldSampler(data)) if is_stock else FoldLoader(data, 2, True)
    )
    batches.sampler.set_epoch(rank)
    list(batches) if is_stock else train(batches, 1, steps=4)


def other_subsets(rank):
    train(FoldLoader(Subset(PreloadedDataset(range(COUNT), shared=True), range(rank, rank + 30))))


def split_again(data):
    train(DataLoader(data, 2, sampler=DistributedSampler(data)))


def kept_no_fold(rank):
    split_again(TensorDataset(torch.arange(COUNT)[list(partition(COUNT))]))


def rounded(rank):
    return np.nextafter(np.linspace(1, 2, 5000), 9 * rank)


MISTAKES = {
    "a fold in disguise": ("as long as a fold", kept_no_fold),
    "a Subset by a fold": (
        "as long as a fold",
        lambda r: split_again(Subset(range(COUNT), partition(COUNT).indices)),
    ),
    "one row": (
        "different sources",
        lambda r: train(loader([n + (n == 1234) * r for n in range(5000)], 500)),
    ),
    "rounding": ("build_once(", lambda r: train(loader(rounded(r), 500))),
    "orders, within a few steps": (
        "different sources",
        lambda r: train(loader(listed(r)), 1, steps=4),
    ),
    "lengths": ("different sources (60 and 59", lambda r: train(loader(range(COUNT - bool(r))))),
    "own class": ("different sources", lambda r: train(FoldLoader(Lists(listed(r)), 2))),
    "stock loader": ("different sources", lambda r: train(DataLoader(Lists(listed(r)), 2))),
    "cut first": ("do not cut it", cut_first),
    "no collective": ("different sources", predicted_from_other_orders),
    "Subsets": ("different sources", other_subsets),
    "seeds": ("about the seed", lambda r: train(loader(fold=partition(COUNT, seed=r)))),
    "epochs": ("about the epoch", other_epochs),
    "epochs, stock loader": ("about the epoch", lambda r: other_epochs(r, True)),
    "one pass more": ("about the epoch", one_pass_more),
    "alone": ("Rank 0 made a whole pass alone", validated_alone),
    "alone, one batch": ("pass alone", lambda r: validated_alone(r, size=99)),
    "alone, one stock batch": ("pass alone", lambda r: validated_alone(r, DataLoader, 99)),
    "alone, whole": ("pass alone", lambda r: validated_alone(r, shared=True)),
    "alone, stock loader": ("pass alone", lambda r: validated_alone(r, DataLoader)),
    "alone, no collective": ("pass alone", validated_alone_without_collectives),
}


def peeks(rank):
    training, held_out = loader(shared=True), loader(range(100, 100 + COUNT))
    stock = DataLoader(Lists(range(12)), 2, num_workers=1)

    def peek():
        for each in (
            training,
            held_out,
            stock,
            loader(range(5), 9),
            DataLoader(Lists(range(4)), 9),
        ) * (rank == 0):
            next(iter(each))
        list(islice(held_out, 5 * (rank == 1)))
        for short in (loader(range(18)), DataLoader(Lists(range(18)), 2)) * (rank == 0):
            list(islice(short, len(short)))

    peek()
    train(training, 3, peek)


def one_after_the_other(rank):
    """Each rank is a whole program behind the one before."""
    training, held_out = loader(shared=True), loader(range(7), shuffle=False)
    for turn in range(dist.get_world_size()):
        for _ in range(3 * (turn == rank)):
            list(training), list(held_out)
        meet()


def slow(rank):
    held_out = loader(range(7))
    train(loader(), 3, lambda: (time.sleep(0.05 * rank), list(held_out)))


def for_one_rank(rank):
    alone = loader(range(9), fold=partition(9, rank=0, world_size=1))
    train(loader(), after=on_rank_0(rank, lambda: alone))


def for_every_rank_in_turn(rank):
    size = dist.get_world_size()
    folds = [partition(9, rank=each, world_size=size) for each in range(size)]
    train(loader(), after=on_rank_0(rank, lambda: [list(loader(range(9), fold=f)) for f in folds]))


def alone_with_a_sampler(rank):
    whole = PreloadedDataset(range(9), shared=True)
    train(loader(), after=on_rank_0(rank, lambda: FoldLoader(whole, sampler=range(9))))


def leaves_a_pass(rank):
    training, uneven = loader(), loader(range(7), 1, fold=partition(7, pad=False))
    for _ in range(3):
        list(islice(training, 1 if rank else None)), list(islice(uneven, 3))
        train(loader(range(20)), 1)


def peeks_and_leaves_a_pass(rank):
    training = loader()
    for _ in range(3):
        list(islice(training, 2 * (rank == 0)))
        meet()
        list(islice(training, 1 if rank else None))
        train(loader(range(20)), 1)


def without_a_row(rank):
    data = PreloadedDataset([0], fold=partition(1, pad=False))
    train(loader(), after=lambda: (list(FoldLoader(data)), list(DataLoader(data))))


def nested(rank):
    held_out, other = loader(range(8)), loader(range(COUNT, 2 * COUNT))
    for _ in zip(loader(), other, strict=True):
        meet()
        train(held_out, 1)


def whole_and_as_long_as_a_fold(rank):
    train(loader(), after=lambda: split_again(TensorDataset(torch.arange(len(partition(COUNT))))))


def computed_once(rank):
    for options in ({}, {"shared": True}):
        data = PreloadedDataset.build_once(lambda: rounded(rank), **options)
        batches = FoldLoader(data, 500, True, exchange=1.0)
        train(batches)
        assert gather(torch.cat(list(batches)), batches).tolist() == rounded(0).tolist()


RIGHTFUL = {
    "other folders": lambda r: train(loader([f"/disk{r}/{n}.png" for n in range(COUNT)])),
    **{
        case.__name__: case
        for case in (
            *(peeks, one_after_the_other, slow, for_one_rank, for_every_rank_in_turn),
            *(alone_with_a_sampler, leaves_a_pass, without_a_row, nested),
            *(whole_and_as_long_as_a_fold, computed_once, peeks_and_leaves_a_pass),
        )
    },
}


def outcome(case, rank):
    with contextlib.suppress(PeerFailedError):
        try:
            case(rank)
        except RuntimeError as error:
            with contextlib.suppress(PeerFailedError):
                meet(has_failed=True)
            return str(error)
        meet()
    return None


def every_case(rank, world, folder):
    def in_new_group(name, case):
        store = dist.FileStore(str(folder / name), world)
        dist.init_process_group("gloo", None, timedelta(seconds=30), world, rank, store)
        found = outcome(case, rank)
        dist.barrier()
        dist.destroy_process_group()
        return found

    cases = RIGHTFUL | {name: case for name, (_, case) in MISTAKES.items()}
    found = {name: in_new_group(name, case) for name, case in cases.items()}
    with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world)):
        predicted_from_other_orders(rank)  # there is no process group
    with mock.patch.dict(os.environ, PARTITION_GUARDS="0"):
        return found | {"off": in_new_group("off", validated_alone)}


@pytest.fixture(scope="module", params=[1, 2, 3])
def ranks(request, tmp_path_factory):
    world = request.param
    return on_ranks(world, every_case, world, tmp_path_factory.mktemp("stores"), group=False)


@pytest.mark.parametrize("name", MISTAKES)
def test_ranks_that_would_miss_rows_get_an_error_that_names_the_cause(ranks, name):
    errors = [found[name] for found in ranks if found[name]]
    assert bool(errors) == (len(ranks) > 1)
    assert all(MISTAKES[name][0] in error for error in errors), errors


@pytest.mark.parametrize("name", [*RIGHTFUL, "off"])
def test_no_false_alarm(ranks, name):
    assert [found[name] for found in ranks] == [None] * len(ranks)


RESTARTED = """
import os, time, torch.distributed as dist
from partition import FoldLoader, PreloadedDataset
from torch.distributed.rendezvous import rendezvous

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, world = next(rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=world)
dist.distributed_c10d._get_default_store = lambda: store  # that of the attempt before
for turn in range(world):
    if turn == rank:
        list(FoldLoader(PreloadedDataset(range(10 + int(attempt)))))
    dist.barrier()
if attempt == "0":
    os._exit(1)
if rank == 0:
    list(FoldLoader(PreloadedDataset(range(99))))
dist.barrier()
dist.destroy_process_group()
time.sleep(100 * (rank == 0))  # until torchrun ends it
log = open("log", "w")
log.write("not lost")
"""


def test_a_restart_is_no_disagreement_and_a_last_pass_alone_fails_the_job(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    job = start(*torchrun(2), "--max-restarts=1", "job.py", cwd=tmp_path)
    errors = job.communicate(timeout=200)[1]
    assert "only its 1/2 of the 99 rows" in errors
    assert "different sources" not in errors
    assert job.returncode
    assert (tmp_path / "log").read_text() == "not lost"
