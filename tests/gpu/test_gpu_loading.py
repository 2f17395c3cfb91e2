"""Loading and lending rows beside a GPU. The checks also run with the CPU in its place."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from partition import FoldLoader, PreloadedDataset
from support.data import sampler_rows
from support.ranks import failure, in_process, on_machines, on_ranks

GPUS = torch.cuda.device_count()
needs_a_gpu = pytest.mark.skipif(not GPUS, reason="there is no CUDA GPU")
needs_two_gpus = pytest.mark.skipif(GPUS < 2, reason="there are no two CUDA GPUs")
BACKENDS = pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=needs_two_gpus)])


def under_a_default_device(rank, device):
    torch.set_default_device(device)
    torch.ones(1)  # enters CUDA, which a fork cannot do again
    dataset = PreloadedDataset(range(20), lambda row: torch.full((2,), row), num_workers=2)
    return [(sample.device.type, sample.tolist()) for sample in dataset]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])
def test_workers_load_under_a_default_device(device):
    found = in_process(under_a_default_device, device)
    assert sorted(found) == [("cpu", [row, row]) for row in range(20)]


def on_the_gpu(rank):
    scale = torch.ones(1, device="cuda")
    load = lambda row: scale * torch.tensor([row], device="cuda")  # noqa: E731
    error = failure(PreloadedDataset, range(4), load, num_workers=2)
    return error, sorted(sample.item() for sample in PreloadedDataset(range(4), load, threads=2))


@needs_a_gpu
def test_a_load_that_needs_the_gpu_is_sent_from_workers_to_threads():
    error, values = in_process(on_the_gpu)
    assert "needs threads= in place of num_workers=" in error
    assert values == [0, 1, 2, 3]


def wait_with_the_gil(rank, backend):
    on_machines(rank, (0, 1))
    device = "cuda" if backend == "nccl" else "cpu"
    patient = dist.new_group(backend="gloo", timeout=timedelta(hours=2))
    dataset = PreloadedDataset(range(400), shared="job")
    rows = []
    for batch in FoldLoader(dataset, 8, shuffle=True):
        total = batch.to(device).sum()
        dist.all_reduce(total)
        total.numpy(force=True)  # on a GPU, this holds the GIL until the all-reduce is over
        rows += batch.tolist()
    alone = [dataset[row] for row in range(400)] if rank == 0 else None
    dist.barrier(patient)
    return rows, alone


@BACKENDS
def test_rows_are_served_during_an_all_reduce_and_a_long_barrier(backend):
    found = on_ranks(2, wait_with_the_gil, backend, backend=backend)
    assert found == [(sampler_rows(400, 0, 2), list(range(400))), (sampler_rows(400, 1, 2), None)]
