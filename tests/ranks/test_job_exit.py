"""With shared="job", a rank that fails exits at once, and none that exits takes rows away."""

import json

import pytest

from support.programs import run

pytestmark = pytest.mark.usefixtures("linux")

# The ranks of each case are forks of one program, which spares their imports.
PROGRAM = """
import json, multiprocessing, os, signal, sys, time
from pathlib import Path
import psutil, torch.distributed as dist
from partition import PreloadedDataset
from support.containers import join, meet
from support.ranks import die, on_machines


def soon(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def train(rank, folder, ending, other, timeout):
    on_machines(rank, (0, 1))
    store = join(rank, 2, folder, seconds=timeout)
    dataset = PreloadedDataset(range(90), shared="job")
    (folder / f"server {rank}").write_text(str(psutil.Process().children()[0].pid))
    meet(store, "built", 2)
    dist.destroy_process_group()
    if rank == 0:
        (folder / "ready").touch()
        return exec(ending)
    soon((folder / "go").exists, 60)
    if other != "idles":
        (folder / "rows").write_text(str(list(dataset)))
    if other == "dies":
        die()


def watch(pids, folder, ending, other, timeout):
    soon((folder / "ready").exists)
    servers = [int((folder / f"server {rank}").read_text()) for rank in (0, 1)]
    is_first = soon(lambda: is_gone(pids[0]), 0.5 if (ending, timeout) == ("", 60) else 20)
    (folder / "go").touch()
    all_end = soon(lambda: all(map(is_gone, pids + servers)))
    has_read = (folder / "rows").exists() and (folder / "rows").read_text() == str([*range(90)])
    return [is_first, has_read, all_end]


for number, (start, *case) in enumerate(json.loads(sys.argv[1])):
    (folder := Path(str(number))).mkdir()
    pids = []
    for rank in (0, 1):
        if start == "multiprocessing":
            process = multiprocessing.get_context("fork").Process(
                target=train, args=(rank, folder, *case)
            )
            process.start()
            pids.append(process.pid)
        elif pid := os.fork():
            pids.append(pid)
        else:
            train(rank, folder, *case)
            break
    else:
        found = watch(pids, folder, *case)
        code = os.waitstatus_to_exitcode(os.waitpid(pids[0], 0)[1])
        print(json.dumps([*found, code]), flush=True)
        continue
    break
"""

# How rank 0 starts and ends, what rank 1 does afterwards, and the timeout. Then whether rank 0
# exits first, whether rank 1 gets all rows, whether every process ends, and rank 0's exit code.
CASES = {
    ("script", "sys.exit(1)", "returns", 60): [True, True, True, 1],
    ("script", "sys.exit(0)", "dies", 60): [True, True, True, 0],
    ("script", "1 / 0", "dies", 60): [True, True, True, 1],
    ("script", "", "returns", 60): [False, True, True, 0],
    ("script", "", "idles", 4): [True, False, True, 0],
    ("multiprocessing", "raise SystemExit(3)", "returns", 60): [True, True, True, 3],
    ("multiprocessing", "", "dies", 60): [False, True, True, 0],
}


def test_a_failing_rank_exits_at_once_and_its_server_stays_while_it_is_needed(write, tmp_path):
    printed = run(write(PROGRAM, "exits.py"), json.dumps(list(CASES)), cwd=tmp_path)
    assert dict(zip(CASES, map(json.loads, printed.splitlines()), strict=True)) == CASES
