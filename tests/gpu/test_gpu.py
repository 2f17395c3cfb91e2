"""What only a GPU can show. The checks also run with the CPU in its place."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from partition import FoldLoader, PackedList, PreloadedDataset, gather
from support.data import assert_same
from support.ranks import failure, in_process, on_machines, on_ranks
from support.samples import Record

GPUS = torch.cuda.device_count()
needs_a_gpu = pytest.mark.skipif(not GPUS, reason="there is no CUDA GPU")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])


def sample(row):
    return torch.full((5,), row / 50, device="cpu"), row % 3


def train(loader, device):
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 8), torch.nn.Dropout(), torch.nn.Linear(8, 3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            (model(x.to(device)) - y.to(device)[:, None]).square().mean().backward()
            optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


def in_every_mode(rank, device):
    on_machines(rank, range(8))
    samples, pins = list(map(sample, range(50))), device == "cuda"
    stock = train(DataLoader(samples, 4, sampler=DistributedSampler(samples)), device)
    modes = [
        ({"shared": True}, 0),
        ({"shared": "job"}, 0),
        ({"flatten": True}, 1),
        ({}, 1),
        ({}, 0),
    ]
    equal = []
    for options, exchange in modes:
        dataset = PreloadedDataset(
            [[s] for s in samples] if "flatten" in options else samples, **options
        )
        loader = FoldLoader(dataset, 4, shuffle=True, exchange=exchange, pin_memory=pins)
        equal.append(torch.equal(train(loader, device), stock))
    in_order = FoldLoader(dataset, 4)
    list(in_order)
    rows = gather(torch.tensor(dataset.fold.indices, device=device), in_order)
    assert (rows.device.type, rows.tolist()) == (device, list(range(50)))
    dist.barrier()
    return equal


@DEVICES
def test_every_mode_trains_as_stock_ddp_does(device):
    world, backend = (min(GPUS, 2), "nccl") if device == "cuda" else (2, "gloo")
    assert on_ranks(world, in_every_mode, device, backend=backend) == [[True] * 4 + [False]] * world


def pinned(rank):
    dataset = PreloadedDataset(range(50), sample, shared=True)
    loaders = [
        FoldLoader(view, 4, pin_memory=True, num_workers=workers, **options)
        for view in (dataset, dataset.with_transform(tuple))
        for workers in (0, 2)
        for options in ({}, {"sampler": range(50)})
    ]
    return {part.is_pinned() for loader in loaders for batch in loader for part in batch}


@needs_a_gpu
def test_batches_are_pinned():
    assert in_process(pinned) == {True}


def pinned_records(rank):
    dataset = PreloadedDataset(range(50), lambda row: Record(sample(row)[0], row))
    loaders = [
        FoldLoader(view, 4, pin_memory=True, num_workers=workers)
        for view in (dataset, dataset.with_transform(copy.copy))
        for workers in (0, 2)
    ]
    return {batch.x.is_pinned() for loader in loaders for batch in loader}


@needs_a_gpu
def test_dataclass_batches_are_pinned():
    assert in_process(pinned_records) == {True}


def capture_inside_a_pass(rank):
    dataset = PreloadedDataset(range(400), sample)
    static, sums = torch.zeros(4, 5, device="cuda"), []
    for x, _ in FoldLoader(dataset, 4, pin_memory=True):
        static.copy_(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = static * 2
        graph.replay()
        sums.append(torch.equal(doubled.cpu(), x * 2))
    return sums


@needs_a_gpu
def test_pinning_without_workers_breaks_no_graph_capture():
    assert in_process(capture_inside_a_pass) == [True] * 100


def gathered_under_a_default_device(rank, device):
    samples = [(*sample(row), np.ones(2)) for row in range(50)]
    dataset = PreloadedDataset(samples)
    torch.set_default_device(device)
    expected = [default_collate(samples[at : at + 4]) for at in range(0, 50, 4)]
    assert_same(list(FoldLoader(dataset, 4)), expected)
    return True


@DEVICES
def test_gathered_batches_lie_where_default_collate_puts_them(device):
    assert in_process(gathered_under_a_default_device, device)


def noisy(pair):
    return pair[0] + torch.rand(5, device="cpu"), pair[1]


def under_a_default_device(rank, device):
    samples = list(map(sample, range(50)))
    torch.set_default_device(device)
    dataset = PreloadedDataset(samples, transform=noisy, shared=True)
    for options in (
        {},
        {"num_workers": 1, "multiprocessing_context": "fork"},
        {"pin_memory": device == "cuda"},
    ):
        found = []
        for kind in (FoldLoader, DataLoader):
            torch.manual_seed(0)
            loader, batches = kind(dataset, 4, sampler=range(50), **options), []
            found.append((failure(batches.extend, loader) is None, batches))
        if found[1][0]:  # where stock works
            assert_same(*found)
    assert (
        len(list(FoldLoader(dataset, 4, shuffle=True)))
        == len(list(FoldLoader(dataset, 4, weights=[1] * 50)))
        == 13
    )
    return True


@DEVICES
def test_a_default_device_changes_nothing_that_it_would_not_for_stock(device):
    assert in_process(under_a_default_device, device)


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor


def load_on(rank, device):
    def load(row):
        tensor = torch.full((2,), row, device=device)
        return tensor, [tensor], Record(tensor, 0), Holder(tensor)

    for stored in (
        PreloadedDataset(range(4), load, shared=True, threads=2),
        PackedList(map(load, range(4))),
    ):
        plain, listed, record, holder = stored[3]
        assert_same([plain, *listed, record.x, holder.tensor], [torch.full((2,), 3)] * 4)
    return True


@DEVICES
def test_a_load_may_return_tensors_on_a_device(device):
    assert in_process(load_on, device)
