"""What it costs an epoch that the ranks compare their sources, epochs and passes."""

from __future__ import annotations

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from benchmarks.launch import Figures, Rank, launch
from benchmarks.report import AT_MOST, Findings, Topic
from benchmarks.runs import values
from benchmarks.setting import Setting
from partition import FoldLoader, PreloadedDataset

_WORLD, _BATCH, _STEPS = 4, 8, 200


def _join(rank: Rank) -> None:
    """Make a process group whose store is reached over TCP, as under torchrun."""
    wait = timedelta(seconds=300)
    host = None if rank.number else TCPStore("127.0.0.1", 0, None, True, wait, False)
    port = rank.pool(host and host.port)[0]
    store = host or TCPStore("127.0.0.1", port, None, False, wait)
    dist.init_process_group("gloo", None, wait, rank.world, rank.number, store)


def _in_loader(loader: FoldLoader) -> float:
    """Return the seconds that an epoch spends in the loader, with an all-reduce in each step."""
    spent, start = 0.0, time.perf_counter()
    for _ in loader:
        spent += time.perf_counter() - start
        dist.all_reduce(torch.zeros(1))
        start = time.perf_counter()
    return spent


def _added(rank: Rank, epochs: int) -> Figures:
    _join(rank)
    loader = FoldLoader(PreloadedDataset(range(_WORLD * _BATCH * _STEPS)), _BATCH, shuffle=True)
    spent = {"0": 0.0, "1": 0.0}
    for switch in "01" * epochs:
        os.environ["PARTITION_GUARDS"] = switch
        spent[switch] += _in_loader(loader)
    off, on = (1000 * max(rank.pool(seconds)) / epochs for seconds in spent.values())
    return {"off": off, "on": on, "added": max(0.0, on - off)}


def run(setting: Setting) -> Findings:
    findings = Findings()
    runs = [launch(_WORLD, _added, setting.rounds(10)) for _ in range(setting.repeats)]
    headings = {"off": "ms in the loader, without", "on": "ms in the loader, with"}
    findings.add("Comparing the ranks' passes", {f"An epoch of {_STEPS} steps": runs}, headings)
    figure = f"ms that comparing passes adds to an epoch on {_WORLD} ranks"
    findings.hold(Topic.RANKS, figure, values(runs, "added"), AT_MOST, 20)
    return findings
