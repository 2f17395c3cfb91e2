"""With shared="job", ranks go their own ways without hanging or mixing rows."""

import ctypes
import gc
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from partition import FoldLoader, PreloadedDataset, gather, partition
from support.data import ids, sampler_rows
from support.programs import finish, free_port, start, torchrun
from support.ranks import die, failure, on_machines, on_ranks, survivors

MACHINES = (0, 1, 1)


def job(rank, first=0, **options):
    on_machines(rank, MACHINES)
    return PreloadedDataset(range(first, first + 90), shared="job", **options)


def own_ways(rank):
    train, held_out = job(rank), job(rank, 1000)
    assert ids(FoldLoader(train, 4, sampler=range(30 * rank))) == list(range(30 * rank))
    loader, seen = FoldLoader(train, 4, shuffle=True), []
    list(islice(loader, 1 + rank))
    loader.set_epoch(1)
    for step, batch in enumerate(loader):
        seen += batch.tolist()
        if step == 2:
            values = torch.cat(list(FoldLoader(held_out, 7)))
            assert gather(values, held_out.fold).tolist() == list(range(1000, 1090))
    assert seen == sampler_rows(90, rank, 3, 1)
    assert [train[0], train[89], train[[0, 89]].tolist()] == [0, 89, [0, 89]]
    assert [train[-1], train[[-90, -1]].tolist()] == [89, [0, 89]]
    assert all("IndexError" in failure(train.__getitem__, row) for row in (90, -91, [0, 90]))
    assert ids(DataLoader(train, 45)) == list(range(90))
    assert "Use FoldLoader" in failure(list, DataLoader(train, 45, num_workers=1))
    if rank == 0:  # alone, after the others have dropped the dataset and finished
        dist.barrier()
        assert ids(FoldLoader(held_out, 8, sampler=range(90))) == list(range(1000, 1090))
    else:
        del held_out
        gc.collect()
        dist.barrier()
    return True


def test_ranks_may_read_as_much_as_they_like_whenever_they_like():
    assert all(on_ranks(3, own_ways))


def in_groups(rank):
    on_machines(rank, (0, 0, 1, 1))
    group, first = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2], 100 * (rank % 2)
    dataset = PreloadedDataset(
        range(first, first + 20), fold=partition(20, process_group=group), shared="job"
    )
    return [row - first for row in ids(FoldLoader(dataset, 3, shuffle=True))]


def test_each_data_parallel_group_has_its_own_copy():
    assert on_ranks(4, in_groups) == [sampler_rows(20, rank // 2, 2) for rank in range(4)]


def with_the_gil_held(rank, fifo):
    on_machines(rank, (0, 1))
    dataset = PreloadedDataset(range(4000), lambda row: torch.full((500,), row), shared="job")
    pipe = os.open(fifo, os.O_RDWR)
    batches = iter(FoldLoader(dataset, 8, shuffle=True))
    rows = next(batches)[:, 0].tolist()  # rank 0's next windows are on their way
    if rank == 0:  # as a CUDA call does that waits for an all-reduce
        ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1)
    rows += [row for batch in batches for row in batch[:, 0].tolist()]
    os.write(pipe, b"x")
    return rows


def test_rows_are_served_while_their_rank_holds_the_gil(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    found = on_ranks(2, with_the_gil_held, tmp_path / "fifo", timeout=60)
    assert found == [sampler_rows(4000, rank, 2) for rank in range(2)]


def interrupted(rank):
    dataset = job(rank)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for attempt in range(40):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.002 + attempt / 1e4)
            for row in itertools.cycle(range(90)):
                assert dataset[row] == row
        except KeyboardInterrupt:
            assert [dataset[row] for row in (0, 89, 1)] == [0, 89, 1]
    # A terminal's Ctrl-C and a scheduler's notice go to the whole process group.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
        os.killpg(0, number)
    dist.barrier()
    return list(dataset)


def test_after_a_caught_interrupt_the_next_read_is_right():
    assert on_ranks(3, interrupted, timeout=60) == [list(range(90))] * 3


def one_goes(rank, how):
    dataset = job(rank)

    def train():
        for step, _ in enumerate(FoldLoader(dataset, 4, sampler=(n % 90 for n in count()))):
            if rank == 0 and step == 5:
                die() if how == "killed" else os.killpg(0, signal.SIGSTOP)

    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())
    error = failure(train)
    if how == "frozen" and rank == 1:
        time.sleep(1)
        os.killpg(pids[0], signal.SIGKILL)
    return error


@pytest.mark.parametrize("how", ["killed", "frozen"])
def test_a_killed_rank_or_a_frozen_machine_ends_the_others(how):
    errors = survivors(3, 0, one_goes, how, group_timeout=5)
    assert all("lost contact with rank 0" in error for error in errors)


def a_mate_goes(rank, victim):
    def read():
        while True:
            assert list(dataset) == list(range(90))
            if victim == 2:  # whose rows stay on its machine
                return

    dataset = job(rank)
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())
    if rank == victim:
        time.sleep(0.2)
        die()
    while psutil.pid_exists(pids[victim]):
        time.sleep(0.01)
    return failure(read)


def test_a_machine_is_lost_with_its_first_rank_and_with_no_other():
    assert survivors(3, 2, a_mate_goes, 2) == [None, None]
    assert all("lost contact with rank 1" in error for error in survivors(3, 1, a_mate_goes, 1))


TRAIN = """
import sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from partition import FoldLoader, PreloadedDataset


def sample(row):
    return torch.rand(row % 9 + 1, 4, generator=torch.Generator().manual_seed(row)), row % 3


def augment(sample):
    return sample[0] + torch.randn_like(sample[0]) / 10, sample[1]


def padded(samples):
    x, y = zip(*samples)
    return torch.nn.utils.rnn.pad_sequence(x, batch_first=True), torch.tensor(y)


class Stock(list):
    def __getitem__(self, index):
        return augment(super().__getitem__(index))


class Repeated(DistributedSampler):
    def __iter__(self):
        order = torch.randperm(61, generator=torch.Generator().manual_seed(self.epoch))
        return iter(order.repeat_interleave(3)[rank::world][: len(self)].tolist())


class Grouped(DistributedSampler):
    def __iter__(self):
        return iter(sorted(super().__iter__(), key=lambda row: row % 9))


def train(loader):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    torch.manual_seed(1 + rank)
    for epoch in range(3):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x).mean(1), y).backward()
            optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    stock = Stock(map(sample, range(61)))
    ours = PreloadedDataset(range(61), sample, transform=augment, shared="job")
    for make in (lambda data: WeightedRandomSampler(range(1, 62), 24), Repeated, Grouped):
        for workers in (0, 1):
            options = {"collate_fn": padded, "num_workers": workers}
            theirs = train(DataLoader(stock, 4, sampler=make(stock), **options))
            mine = train(FoldLoader(ours, 4, sampler=make(ours), pad=0, num_workers=workers))
            print(torch.equal(mine, theirs), flush=True)
    dist.destroy_process_group()
    if rank == 0:  # the others have reached their exit
        print("alone", sum(len(y) for _, y in FoldLoader(ours, 8, sampler=range(61), pad=0)))
"""


def test_training_on_two_machines_equals_stock_ddp_bit_for_bit(write, tmp_path):
    script, port = write(TRAIN, "train.py"), free_port()
    agents = [
        start(*torchrun(2 - node, nodes=2, node=node, port=port), script, cwd=tmp_path)
        for node in (0, 1)
    ]
    with ThreadPoolExecutor(2) as pool:
        printed = "".join(pool.map(finish, agents))
    assert (printed.count("True"), printed.count("False")) == (3 * 3 * 2, 0)
    assert "alone 61" in printed
