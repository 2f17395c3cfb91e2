"""A killed rank takes with it all that it has started."""

import ctypes
import os
import signal
import time

import numpy as np

from partition import FoldLoader, PreloadedDataset
from support.ranks import die, survivors


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def killed_in_a_load(rank):
    parent = os.getpid()

    def load(row):
        if row % 2:
            os.kill(parent, signal.SIGKILL)
            hold_the_gil()
        return np.zeros(1 << 20)  # more than a pipe holds

    PreloadedDataset(range(50), load, num_workers=3, freeze=True)


def test_the_workers_of_load_end_with_their_rank_even_inside_a_call(linux):
    assert survivors(1, 0, killed_in_a_load, group=False) == []


def large_batches():
    return PreloadedDataset(np.zeros((2000, 1000), np.float32), transform=np.negative)


def killed_in_a_pass(rank):
    dataset = large_batches()
    methods = "fork", "spawn", "forkserver"
    loaders = [FoldLoader(dataset, 32, num_workers=1, multiprocessing_context=m) for m in methods]
    passes = list(map(iter, loaders))
    assert all(len(next(batches)) == 32 for batches in passes)
    die()


def test_the_workers_of_a_loader_end_with_their_rank_under_every_start_method():
    assert survivors(1, 0, killed_in_a_pass, group=False) == []


def killed_beside_a_stranger(rank, file):
    batches = iter(FoldLoader(large_batches(), 32, num_workers=1))
    next(batches)
    if not os.fork():  # it holds all the rank's pipes, and is not of the rank's process group
        os.setsid()
        deadline = time.monotonic() + 20
        while not file.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        os._exit(0)
    die()


def test_a_worker_ends_although_another_child_of_the_rank_lives_on(tmp_path):
    assert survivors(1, 0, killed_beside_a_stranger, tmp_path / "done", group=False) == []
    (tmp_path / "done").touch()
