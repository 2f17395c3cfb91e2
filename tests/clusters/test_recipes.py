"""The commands of docs/clusters.md, with two real agents on loopback and one rank on each."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.data import frame, sampler_rows
from support.programs import ROOT, finish, free_port, start
from support.ranks import LOOPBACK

PAGE = (ROOT / "docs/clusters.md").read_text()
BY_HAND, SBATCH = re.findall(r"^```sh\n(.*?)^```", PAGE, re.M | re.S)
(TRAIN,) = re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)

COMMANDS = {
    "torchrun": f'exec "{sys.executable}" -m torch.distributed.run "$@"',
    "scontrol": "echo 127.0.0.1; echo the-second-node",
    "srun": """
        export SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE='1(x2)' SLURM_LOCALID=0
        SLURM_PROCID=0 SLURM_NODEID=0 "$@" & first=$!
        SLURM_PROCID=1 SLURM_NODEID=1 "$@" && wait $first
    """,
}

# The fake backend is like NCCL: rank 0 does not notice the crash, so its agent counts no restart.
CRASHES_ONCE = """
import datetime, json, os, pathlib, time
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from partition import PreloadedDataset, gather, partition

store, rank, size = next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=60)))
dist.init_process_group("fake", store=store, rank=rank, world_size=size)
is_first_life = not os.path.exists("crashed")
data = PreloadedDataset(range(20))
data.exchange(1)
restarts = gather([int(os.environ["TORCHELASTIC_RESTART_COUNT"])], partition(2))
if is_first_life and rank == 1:
    pathlib.Path("crashed").touch()
    os._exit(1)
if is_first_life:
    time.sleep(200)
pathlib.Path(f"{rank}.json").write_text(json.dumps([list(data), sorted(restarts)]))
dist.destroy_process_group()
"""


@pytest.fixture
def launch(write, tmp_path):
    for name, text in COMMANDS.items():
        write(f"#!/bin/sh\n{text}\n", f"bin/{name}").chmod(0o755)
    local = {"eth0": LOOPBACK, "node0": "127.0.0.1", "29400": free_port(), "node=8": "node=1"}

    def launch(recipe):
        for theirs, ours in local.items():
            recipe = recipe.replace(theirs, str(ours))
        path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
        variables = {"PATH": path, "PET_LOCAL_ADDR": "127.0.0.1", "SLURM_JOB_ID": "7"}
        return start("-ec", recipe, python="bash", cwd=tmp_path, **variables)

    return launch


def test_the_slurm_recipe_trains_on_two_machines(launch, write, tmp_path):
    write(TRAIN, "train.py")
    frame(50).to_csv(tmp_path / "table.csv", index=False)
    printed = finish(launch(SBATCH))
    assert sorted(re.findall(r"rank (\d) of 2 holds 25 rows", printed)) == ["0", "1"]


def test_the_ranks_reconnect_after_a_restart_that_only_one_agent_counts(launch, write, tmp_path):
    write(CRASHES_ONCE, "train.py")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(finish, [launch(BY_HAND), launch(BY_HAND)]))
    for rank in range(2):
        rows, restarts = json.loads((tmp_path / f"{rank}.json").read_text())
        assert (rows, restarts) == (sampler_rows(20, rank, 2, 1), [0, 1])
