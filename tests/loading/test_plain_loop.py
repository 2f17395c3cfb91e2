"""Loading gives what a plain loop would, on any executor."""

import contextlib
import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch

from partition import PreloadedDataset, partition
from partition._load import pipeline, progress
from partition._store.writer import Writer
from support.data import assert_same, frame, ragged
from support.programs import finish, start
from support.ranks import failure, in_process


def seed():
    torch.manual_seed(0), np.random.seed(0), random.seed(0)


def noisy(row):
    return row["id"], torch.rand(1).item(), np.random.rand(), random.random()


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"rank": 1, "world_size": 3}])
@pytest.mark.parametrize("kind", ["list", "frame", "file"])
def test_a_seeded_load_equals_a_loop_in_the_sources_order(tmp_path, kind, options):
    data = frame(600)
    data.to_parquet(tmp_path / "a.parquet", row_group_size=50)
    rows, fold = data.to_dict("records"), partition(600, **options)
    seed()
    samples = {row: noisy(rows[row]) for row in sorted(fold)}
    expected = [samples[row] for row in fold], noisy(rows[0])
    seed()
    source = {"list": rows, "frame": data}.get(kind, tmp_path / "a.parquet")
    dataset = PreloadedDataset(source, noisy, fold=fold, freeze=True)
    assert (list(dataset), noisy(rows[0])) == expected


def test_a_second_look_at_the_sizes_draws_no_random_number():
    def load(row):
        return torch.rand(1).item(), bytes(10_000 if row < 1000 else 10)

    torch.manual_seed(0)
    fold = partition(5000, shuffle=False)
    dataset = PreloadedDataset(range(5000), load, fold=fold, max_memory="25MB", freeze=True)
    torch.manual_seed(0)
    assert list(dataset) == list(map(load, range(5000)))


def test_load_runs_in_the_callers_thread():
    assert set(PreloadedDataset(range(300), lambda row: threading.get_ident())) == {
        threading.get_ident()
    }


@pytest.mark.parametrize("options", [{}, {"threads": 3}, {"num_workers": 2}])
def test_the_callers_modes_reach_load(options):
    layer = torch.nn.Linear(2, 2)

    def load(row):
        out = layer(torch.ones(1, 2))
        return str(out.dtype), out.requires_grad, out.is_inference(), torch.empty(0).device.type

    for modes in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16)):
        with modes:
            assert set(PreloadedDataset(range(40), load, **options)) == {load(0)}
    with torch.device("meta"):
        assert set(
            PreloadedDataset(range(40), lambda row: torch.empty(0).device.type, **options)
        ) == {"meta"}


class Refilling:
    def __init__(self, buffers):
        self.buffers, self.calls = np.zeros((buffers, 4)), 0

    def __len__(self):
        return 500

    def __getitem__(self, row):
        self.calls += 1
        buffer = self.buffers[self.calls % len(self.buffers)]
        buffer[:] = row
        time.sleep(0)
        return {"x": buffer}


def slowly(item):
    time.sleep(1e-5)
    return {"x": item["x"] * 1}


@pytest.mark.parametrize("buffers", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"load": slowly},
        {"load": slowly, "threads": 4},
        {"threads": 4},
        {"load": slowly, "num_workers": 2},
        {"load": lambda items: {"x": np.stack([item["x"] for item in items])}, "batched": True},
    ],
    ids=range(5),
)
def test_a_reused_buffer_never_shows_another_row(buffers, options):
    dataset = PreloadedDataset(Refilling(buffers), **options)
    assert dataset.column("x")[:, 0].tolist() == list(dataset.fold)


def test_a_long_load_says_once_what_would_use_the_idle_cores(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LONG", -1)
    monkeypatch.setattr(pipeline, "share_of_cores", lambda ranks: 8)
    for options, count in (({"progress": True}, 1), ({}, 0), ({"progress": True, "threads": 2}, 0)):
        PreloadedDataset(range(50), ragged, **options)
        printed = capsys.readouterr().err
        assert printed.count("Try threads=32.") + printed.count("Try num_workers=8.") == count


def test_workers_keep_the_order_repeat_when_seeded_and_draw_apart(tmp_path):
    frame(300).to_csv(tmp_path / "a.csv", index=False)

    def run():
        seed()
        dataset = PreloadedDataset(
            tmp_path / "a.csv", lambda row: (*noisy(row), os.getpid()), num_workers=2, freeze=True
        )
        assert dataset.column(0).tolist() == list(dataset.fold)
        assert len(set(dataset.column(4)) - {os.getpid()}) == 2
        return [sample[:4] for sample in dataset], noisy({"id": 0})

    first, after = run()
    assert run() == (first, after)
    assert len({number for sample in first for number in sample[1:]}) == 900
    seed()
    assert after == noisy({"id": 0})
    assert_same(
        list(PreloadedDataset(range(99), ragged, num_workers=3)),
        list(PreloadedDataset(range(99), ragged)),
    )


def faults_in_workers(rank):
    def dies(row):
        return os.kill(os.getpid(), signal.SIGKILL) if row == 7 else row

    found = [
        failure(PreloadedDataset, range(50), load, num_workers=2)
        for load in (dies, lambda row: 1 / (row - 7))
    ]
    return found, psutil.Process().children()


def test_a_worker_that_dies_or_fails_is_named_and_none_is_left():
    (died, failed), children = in_process(faults_in_workers)
    assert "Load worker" in died
    assert "was killed by SIGKILL" in died
    assert "could not load row 7: ZeroDivisionError" in failed
    assert children == []


def killed_during(rank, owner, name):
    original = getattr(owner, name)

    def kill_a_worker(*args, **options):
        setattr(owner, name, original)
        result = original(*args, **options)
        worker = multiprocessing.active_children()[0]
        worker.kill()
        with contextlib.suppress(ChildProcessError):  # the load has already seen it die
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        signal.raise_signal(signal.SIGCHLD)
        return result

    setattr(owner, name, kill_a_worker)
    return failure(PreloadedDataset, range(500), ragged, num_workers=2), psutil.Process().children()


def test_a_dead_worker_is_named_whatever_its_parent_was_doing():
    died, children = in_process(killed_during, Writer, "append")
    assert "Load worker" in died
    assert "was killed by SIGKILL" in died
    assert children == []


SLOW = """
import sys, time, psutil
from partition import PreloadedDataset

def load(row):
    print(row, flush=True)
    time.sleep(600)

try:
    PreloadedDataset(range(99), load, num_workers=2, cache=sys.argv[1], max_errors=99)
except KeyboardInterrupt:
    sys.exit(7 + len(psutil.Process().children()))
"""


def test_ctrl_c_ends_the_workers_and_leaves_nothing(write, tmp_path):
    process = start(write(SLOW, "slow.py"), tmp_path / "cache")
    assert process.stdout.readline()
    process.send_signal(signal.SIGINT)
    finish(process, timeout=30, succeeds=False)
    assert (process.returncode, os.listdir(tmp_path / "cache")) == (7, [])


def test_the_budget_counts_the_bookkeeping_of_tiny_samples(tmp_path):
    tokens = np.ones(1_000_000, np.uint16)
    np.save(tmp_path / "a.npy", tokens)
    for source in (tokens, tmp_path / "a.npy"):
        for fold in (None, partition(len(tokens))):
            with pytest.raises(MemoryError, match=r"max_memory allows 10\.0 MB"):
                PreloadedDataset(source, fold=fold, max_memory="10MB")
        assert len(PreloadedDataset(source, max_memory="25MB")) == len(tokens)
