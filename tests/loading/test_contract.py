"""FoldLoader keeps DataLoader's contract on a bad day too."""

import copy
import gc
import multiprocessing
import os
import pickle
import pickletools
import signal
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Subset, get_worker_info
from torch.utils.data._utils import collate

from partition import CachedDataset, FoldLoader, FoldSampler, PreloadedDataset
from support.data import Own, assert_same, frame, ids, ragged
from support.loaders import assert_like_stock
from support.ranks import in_process
from support.samples import Frozen, Pair, Record


def outcomes(loader):
    batches, found = iter(loader), []
    while True:
        try:
            found.append(next(batches))
        except StopIteration:
            return found
        except BaseException as error:
            found.append(type(error))


def raising(error):
    def transform(row):
        if row == 5:
            raise error
        return row

    return transform


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_counts_the_batch_that_raised(workers):
    dataset = PreloadedDataset(range(12), transform=raising(OSError("corrupt image")))
    loader, later = FoldLoader(dataset, 4, num_workers=workers), FoldLoader(dataset, 4)
    batches = iter(loader)
    assert len(batches) == 3
    next(batches)
    with pytest.raises(OSError, match="corrupt image"):
        next(batches)
    later.load_state_dict(loader.state_dict())
    assert ids(later) == ids(batches) == [8, 9, 10, 11]
    assert list(batches) == []


def test_an_interrupt_or_a_bad_index_costs_one_batch():
    dataset = PreloadedDataset(range(9), transform=raising(KeyboardInterrupt()), shared=True)
    options = {"batch_size": 2, "sampler": [0, 1, 5, 2, 99, 3, 4, 6]}
    found = outcomes(FoldLoader(dataset, **options))
    assert found[1:3] == [KeyboardInterrupt, IndexError]
    assert_same(found, outcomes(DataLoader(dataset, **options)))


def test_a_stop_iteration_of_the_users_does_not_pass_for_the_end():
    found = outcomes(FoldLoader(PreloadedDataset(range(12), transform=raising(StopIteration())), 4))
    assert (len(found), found[1]) == (3, RuntimeError)


def test_a_pass_goes_on_after_a_timeout():
    gate = multiprocessing.get_context("fork").Event()
    dataset = PreloadedDataset(range(8), transform=lambda row: gate.wait() and row)
    batches = iter(FoldLoader(dataset, 4, num_workers=1, timeout=0.5))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    gate.set()
    found = [batch for batch in outcomes(batches) if batch is not RuntimeError]
    assert ids(found) == list(range(8))


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        (float, collate.collate_int_fn),
        (torch.Tensor, lambda batch, *, collate_fn_map: torch.cat(batch)),
        (tuple, lambda batch, *, collate_fn_map: list(batch)),
        (np.int16, lambda batch, *, collate_fn_map: sum(batch)),
        (Record, lambda batch, *, collate_fn_map: len(batch)),
    ],
)
def test_entries_in_the_default_collates_table_count(monkeypatch, kind, function):
    monkeypatch.setitem(collate.default_collate_fn_map, kind, function)
    extra = [Record(1, 2)] * (kind is Record)
    samples = [(torch.ones(2, 3), n / 2, np.int16(n), *extra) for n in range(8)]
    dataset = PreloadedDataset(samples)
    assert_like_stock(lambda: FoldLoader(dataset, 3), lambda: DataLoader(samples, 3))


@pytest.mark.parametrize("size", [3, 8], ids=["several batches", "one batch"])
@pytest.mark.parametrize("kind", [Record, Frozen, Pair])
def test_a_collate_function_counts_when_it_is_registered_after_a_pass(monkeypatch, kind, size):
    samples = [({"inner": kind(torch.full((2,), n), n / 2)}, n) for n in range(8)]
    dataset = PreloadedDataset(samples)
    inner = next(iter(FoldLoader(dataset, size)))[0]["inner"]
    assert type(inner) is kind
    assert inner.x.tolist() == [[n, n] for n in range(size)]
    assert inner.y.tolist() == [n / 2 for n in range(size)]

    def count(batch, *, collate_fn_map):
        return len(batch)

    monkeypatch.setitem(collate.default_collate_fn_map, kind, count)
    assert_like_stock(lambda: FoldLoader(dataset, size), lambda: DataLoader(samples, size))


def test_a_default_device_counts():
    samples = [(torch.ones(2), n, np.ones(2)) for n in range(8)]
    dataset = PreloadedDataset(samples)
    with torch.device("meta"):
        ours = next(iter(FoldLoader(dataset, 4)))
        stock = collate.default_collate(samples[:4])
    assert [part.device for part in ours] == [part.device for part in stock]


class Scaled:
    """Takes the keys of a multi-scale sampler."""

    def __len__(self):
        return 6

    def __getitem__(self, key):
        return torch.full((key[1],), key[0])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (lambda: CachedDataset(Scaled()), {"batch_sampler": [[(0, 2), (5, 2)], [(3, 4)]]}),
        (lambda: _whole(), {"batch_sampler": [[1], [], [2, 3]], "collate_fn": list}),
        (
            lambda: PreloadedDataset(range(9), shared=True),
            {"sampler": BatchSampler(range(9), 4, False), "batch_size": None},
        ),
    ],
    ids=["tuples", "an empty batch", "lists"],
)
def test_a_sampler_may_give_any_key_that_the_dataset_takes(dataset, options, workers):
    assert_like_stock(
        lambda: FoldLoader(dataset(), num_workers=workers, **options),
        lambda: DataLoader(dataset(), num_workers=workers, **options),
        epochs=1,
    )


def in_worker(row):
    return (
        get_worker_info().id,
        get_worker_info().seed,
        isinstance(get_worker_info().dataset, PreloadedDataset),
    )


def test_workers_see_the_users_dataset_and_the_seeds_of_its_generator():
    dataset = PreloadedDataset(range(8), transform=in_worker)

    def build(kind):
        return kind(dataset, 2, num_workers=2, generator=torch.Generator().manual_seed(5))

    assert_like_stock(lambda: build(FoldLoader), lambda: build(DataLoader), epochs=2)


@pytest.mark.parametrize("how", ["dropped", "torn down", "raised"])
def test_workers_end_with_their_use(how):
    before = set(multiprocessing.active_children())
    dataset = PreloadedDataset(range(40), transform=raising(OSError()))
    loader = FoldLoader(dataset, 4, num_workers=1, persistent_workers=how == "torn down")
    gc.disable()
    try:
        try:
            list(islice(loader, 1 + (how == "raised")))
        except OSError:
            assert how == "raised"
        assert (set(multiprocessing.active_children()) > before) == (how == "torn down")
        loader._iterator = None  # all that Lightning does
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


def test_an_older_pass_says_that_its_persistent_workers_have_gone():
    dataset = PreloadedDataset(range(12), transform=int)
    loader = FoldLoader(dataset, 4, num_workers=1, persistent_workers=True)
    older = iter(loader)
    next(older)
    assert ids(loader) == list(range(12))
    with pytest.raises(RuntimeError, match="newer pass"):
        next(older)
    loader._iterator = None


def doomed(pipe):
    rows = [np.full(1000, n, np.float32) for n in range(2000)]
    batches = iter(FoldLoader(PreloadedDataset(rows, transform=np.negative), 64, num_workers=2))
    next(batches)
    pipe.send([child.pid for child in multiprocessing.active_children()])
    time.sleep(60)


def kill_a_rank(rank):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=doomed, args=(theirs,))
    process.start()
    workers = list(map(psutil.Process, ours.recv()))
    os.kill(process.pid, signal.SIGKILL)

    def is_alive(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(map(is_alive, workers))


def test_a_killed_rank_takes_its_workers_with_it():
    assert in_process(kill_a_rank) == [False, False]


class Pinned(torch.Tensor):
    pass


@pytest.fixture
def pins(monkeypatch):
    """Feign an accelerator other than CUDA. Collect each pinning thread's device and threads."""
    if not hasattr(torch, "accelerator"):
        pytest.skip("torch.accelerator came with torch 2.6")
    found, devices = set(), {}

    def pin_memory(tensor, *device):
        thread = threading.current_thread()
        is_apart = thread is not threading.main_thread()
        found.add((devices.get(thread), torch.get_num_threads()) if is_apart else "in step")
        return tensor.as_subclass(Pinned)

    for name, function in {
        "is_available": lambda: True,
        "current_accelerator": lambda **_: torch.device("mtia"),
        "current_device_index": lambda: 3,
        "set_device_index": lambda index: devices.update({threading.current_thread(): index}),
    }.items():
        monkeypatch.setattr(torch.accelerator, name, function)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    return found


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_by_a_thread_only_where_stock_has_one(pins, workers, transform):
    dataset = PreloadedDataset(range(20), lambda n: {"id": n, "record": Record(n, n)})
    loader = FoldLoader(dataset.with_transform(transform), 4, pin_memory=True, num_workers=workers)
    batches = list(loader)
    assert ids(batches) == list(range(20))
    assert {type(part) for batch in batches for part in (batch["id"], batch["record"].x)} == {
        Pinned
    }
    assert pins == {(3, 1) if workers else "in step"}


def test_a_batch_that_fails_ends_no_pinned_pass(pins):
    dataset = PreloadedDataset([1, 1, 1, 2, 3, 3], np.ones)
    found = outcomes(FoldLoader(dataset, 2, pin_memory=True, num_workers=1))
    assert [type(found[0]), found[1], type(found[2])] == [Pinned, RuntimeError, Pinned]


def _whole():
    return PreloadedDataset(range(30), ragged, shared=True)


def _batch_sampled(dataset):
    return FoldLoader(dataset, batch_sampler=BatchSampler(FoldSampler(dataset), 4, False))


LOADERS = {
    "fold": lambda: FoldLoader(PreloadedDataset(frame(30)), 4, True, exchange=0.5, seed=3),
    "own class": lambda: FoldLoader(Own(30), 4, True),
    "weights": lambda: FoldLoader(PreloadedDataset(frame(30)), 4, weights="a"),
    "tokens": lambda: FoldLoader(_whole(), max_tokens=20, pad=0, weights=np.arange(30)),
    "view": lambda: FoldLoader(Subset(_whole(), range(3, 25)), 4, True, pad=0),
    "cached": lambda: FoldLoader(CachedDataset(list(range(30))), 4, True),
    "sampler": lambda: FoldLoader(_whole(), 4, sampler=range(9), pad=0),
    "batch sampler": lambda: _batch_sampled(Own(30)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_pickle_or_copy_goes_on_alike_and_names_nothing_private(name):
    loader = LOADERS[name]()
    ids(loader)
    pickled = pickle.dumps(loader)
    texts = {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}
    assert not [text for text in texts if text.startswith("partition._")]
    twins = pickle.loads(pickled), copy.deepcopy(loader)
    expected = [ids(loader), ids(loader)]
    assert [[ids(twin), ids(twin)] for twin in twins] == [expected] * 2
