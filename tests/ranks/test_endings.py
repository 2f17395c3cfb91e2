"""What one rank does alone ends the job with its cause, however and in whatever order ranks end."""

import itertools
import json
import time
from unittest import mock

import torch
import torch.distributed as dist

from partition import FoldLoader, PreloadedDataset
from support.data import sampler_rows
from support.programs import free_port, run
from support.ranks import failure, in_process, on_ranks

JOB = """
import contextlib, json, os, sys, time
from pathlib import Path
from unittest import mock
import psutil, torch, torch.distributed as dist
from partition import FoldLoader, PreloadedDataset

def await_exit(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)

def job(rank, name, port, store, ending, first, program):
    os.dup2(os.open(f"{name}.err", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    address = f"file://{Path(name).absolute()}" if store == "file" else f"tcp://127.0.0.1:{port}"
    with mock.patch("socket.gethostname", lambda: str(rank * (store == "apart"))):
        dist.init_process_group("gloo", address, rank=rank, world_size=2)
    dist.all_gather_object(pids := [0, 0], os.getpid())
    if store == "file":  # all take a look first, as in Lightning's sanity check
        next(iter(FoldLoader(PreloadedDataset(range(100)), 10)))
        dist.barrier()
    has_part = rank == 0 or program == "both"
    loader = has_part and FoldLoader(PreloadedDataset(range(100)), 10)
    if ending == "early":
        dist.destroy_process_group()
    if rank == 0 and first == 1:
        await_exit(pids[1])
    if rank == 1 and first == 0:
        await_exit(pids[0])
    if has_part:
        next(iter(loader)) if program == "peek" else list(loader)
    if ending == "late":
        dist.destroy_process_group()

if __name__ == "__main__":
    found = []
    for name, (method, *case) in enumerate(json.loads(sys.argv[1])):
        try:
            torch.multiprocessing.start_processes(job, (str(name), *case), 2, start_method=method)
            error = None
        except Exception as raised:
            error = str(raised)
        found.append([error, Path(f"{name}.err").read_text()])
    print(json.dumps(found))
"""
ENDINGS = ("early", "late", "never")  # when the group is destroyed
CASES = [
    *itertools.product(["fork"], ["tcp", "file"], ENDINGS, [0, 1], ["alone", "both", "peek"]),
    *itertools.product(["fork"], ["apart"], ["late", "never"], [1], ["alone", "both", "peek"]),
    ("spawn", "tcp", "late", 0, "alone"),
]


def test_a_last_pass_alone_fails_the_job_and_a_slow_rank_or_a_peek_does_not(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    cases = [(method, free_port(), *rest) for method, *rest in CASES]
    found = json.loads(run("job.py", json.dumps(cases), cwd=tmp_path))
    for case, (error, printed) in zip(CASES, found, strict=True):
        if case[-1] == "alone":
            assert error, case
            assert "Rank 0 made a whole pass alone" in error + printed, case
        else:
            assert error is None, (case, printed)


def in_a_fake_group(_):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    return torch.cat(list(FoldLoader(PreloadedDataset(range(20))))).tolist()


def test_a_group_whose_store_holds_nothing_starts_and_ends_as_ever():
    assert in_process(in_a_fake_group) == sorted(sampler_rows(20, 1, 4))


def between_epochs(rank, is_peek):
    mock.patch("partition._peers.standstill.TICK", 0.2).start()
    loader = FoldLoader(PreloadedDataset(range(30)), 2, shuffle=True, exchange=1.0)
    for _ in loader:
        dist.all_reduce(torch.zeros(1))
    if is_peek:
        refusal = failure(next, iter(loader)) if rank == 0 else None
        dist.barrier()
        return refusal
    dist.monitored_barrier()  # in which rank 0 makes more calls than the others
    time.sleep(2 * (rank == 0))
    return torch.cat(list(loader)).tolist()


def test_a_peek_that_would_begin_an_exchange_alone_raises_and_does_not_wait_for_the_timeout():
    refusal, *_ = on_ranks(2, between_epochs, True, group_timeout=600)
    assert "call set_epoch on all first" in refusal
    assert "rank 1 has gone on" in refusal


def test_an_exchange_waits_for_a_slow_rank():
    assert sorted(itertools.chain(*on_ranks(3, between_epochs, False))) == list(range(30))
