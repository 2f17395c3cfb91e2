import os
import pty
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from partition import PreloadedDataset, partition
from support.internals import place_on_machine, pretend_memory
from support.programs import ROOT
from support.ranks import on_ranks

# As SLURM 22.05 sets them for the first task of `srun -n 8 --pty`.
PTY_TASK = {
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_TASKS_PER_NODE": "8",
    "SLURM_PTY_PORT": "43225",
    "SLURM_JOB_NAME": "bash",
}
PMI = "PMI_RANK=0 PMI_SIZE=8"

# The package's own __init__ is left out, since importing torch for each case would take a minute.
ASK = f"""
import runpy, sys
found = runpy.run_path({str(ROOT / "partition/_order/launchers.py")!r})
rank = found["launched_rank"]()
size = rank[1] if rank else 1
open("answer", "w").write(f"{{size}} {{found['launched_here'](size) or 1}}")
"""
PYTHON = f"{shlex.quote(sys.executable)} ask.py"
NEW_TASK = "sh -c 'export SLURM_TASK_PID=$$; exec \"$@\"' task"


@pytest.mark.parametrize(
    ("task", "typed", "answer"),
    [
        ("bash --norc", PYTHON, "1 1"),
        ("bash --rcfile /dev/null -i", f"sh -c '{PYTHON}; true'", "1 1"),
        ("sh -c 'bash --norc; true'", PYTHON, "1 1"),  # as in a container
        ("bash --norc", f"{PMI} {PYTHON}", "1 1"),  # srun --mpi=pmi2
        (f"{shlex.quote(sys.executable)} -I", "exec(open('ask.py').read())", "1 1"),
        ("bash --norc", f"{PMI} MPI_LOCALNRANKS=4 {PYTHON}", "8 4"),  # mpiexec
        ("bash --norc", f"RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 {PYTHON}", "2 2"),
        ("bash --norc", f"{NEW_TASK} {PYTHON}", "8 8"),  # srun, typed at the prompt
        (PYTHON, None, "8 8"),
        (f"bash -c '{PYTHON}; true'", None, "8 8"),
    ],
)
def test_what_is_typed_into_an_interactive_slurm_shell_is_one_rank(
    linux, write, tmp_path, task, typed, answer
):
    write(ASK, "ask.py")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{typed}\nexit\nexit()\n".encode())  # ends a shell, or Python
    subprocess.run(
        shlex.split(f"setsid --ctty --wait {NEW_TASK} {task}"),
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), **PTY_TASK},
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        timeout=60,
    )
    os.close(keyboard)
    os.close(terminal)
    assert (tmp_path / "answer").read_text() == answer


def test_a_dataset_at_a_prompt_has_all_rows_and_the_whole_budget(monkeypatch):
    for name, value in PTY_TASK.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert sorted(PreloadedDataset(range(16))) == list(range(16))
    assert place_on_machine() == (0, 1)


def xla(monkeypatch, *, started=True, replicas=8, devices_here=1):
    """Stand in for torch_xla, whose runtime starts at the first question about devices."""

    def asked(answer):
        return lambda: answer if started else pytest.fail("This started XLA's runtime.")

    bindings = SimpleNamespace(
        _xla_runtime_is_initialized=lambda: started,
        _xla_get_replication_devices_count=asked(replicas),
    )
    runtime = SimpleNamespace(
        global_ordinal=asked(5),
        global_device_count=asked(8),
        addressable_device_count=asked(devices_here),
    )
    monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(_XLAC=bindings))
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", runtime)


def test_xlas_launcher_gives_the_rank(monkeypatch):
    xla(monkeypatch)
    inherited = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    local = {"PJRT_LOCAL_PROCESS_RANK": "1", "PJRT_LOCAL_PROCESS_COUNT": "4"}
    for name, value in (inherited | local).items():
        monkeypatch.setenv(name, value)
    assert partition(99) == partition(99, rank=5, world_size=8)
    assert place_on_machine() == (1, 4)


@pytest.mark.parametrize("state", [{"started": False}, {"replicas": 0}])
def test_xla_without_its_launcher_is_one_rank(monkeypatch, state):
    xla(monkeypatch, **state)
    assert partition(9).world_size == 1


def test_xlas_threads_must_say_their_rank(monkeypatch):
    xla(monkeypatch, devices_here=2)
    with pytest.raises(ValueError, match=r"rank=xr.global_ordinal\(\)"):
        partition(9)
    assert len(PreloadedDataset(range(16), fold=partition(16, rank=5, world_size=8))) == 2


def slurm(tasks, listed):
    return f"SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS={tasks} {TASKS_HERE}={listed}"


def mpi(prefix, size, here):
    return f"{prefix}_RANK=0 {prefix}_LOCAL_RANK=0 {prefix}_SIZE={size} {prefix}_LOCAL_SIZE={here}"


TASKS_HERE = "SLURM_STEP_TASKS_PER_NODE"
SPAWNED = {  # the variables that four ranks inherit, and how many of them share a machine
    slurm(1, "1"): 4,
    slurm(2, "1(x2)"): 2,
    mpi("OMPI_COMM_WORLD", 1, 1): 4,
    mpi("MV2_COMM_WORLD", 2, 1): 2,
    "PMI_RANK=0 PMI_SIZE=1 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1": 4,
}


def count_neighbours(rank):
    del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
    before, found = dict(os.environ), []
    for variables in SPAWNED:
        os.environ.clear()
        os.environ.update(before, **dict(pair.split("=") for pair in variables.split()))
        found.append(place_on_machine())
    dist.barrier()
    return found


def test_ranks_that_a_task_spawns_are_all_counted():
    for rank, found in enumerate(on_ranks(4, count_neighbours)):
        assert found == [(rank % here, here) for here in SPAWNED.values()]


@pytest.mark.parametrize(
    ("variables", "here"),
    [
        ("LOCAL_SIZE=8 CROSS_SIZE=2", 8),  # DeepSpeed
        (f"LOCAL_SIZE=8 {slurm(2, '1(x2)')}", 8),
        (f"LOCAL_WORLD_SIZE=6 GROUP_WORLD_SIZE=2 {slurm(2, '1(x2)')}", 6),
        (f"LOCAL_WORLD_SIZE=4 GROUP_WORLD_SIZE=4 {slurm(4, '2(x2)')}", 8),  # two agents a machine
        (f"LOCAL_WORLD_SIZE=8 {slurm(16, '8(x2)')}", 8),  # copied from SLURM's by a script
    ],
)
def test_the_budget_counts_every_rank_of_the_machine(monkeypatch, variables, here):
    for pair in f"RANK=0 WORLD_SIZE=16 {variables}".split():
        monkeypatch.setenv(*pair.split("="))
    pretend_memory(monkeypatch, 40 * 10**6)
    with pytest.raises(MemoryError, match=f"for the {here} ranks on this machine"):
        PreloadedDataset(range(16_000), lambda row: bytes(10_000))
