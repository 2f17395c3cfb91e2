"""What launchers tell a process about its rank and its machine, before there is a process group."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import psutil


class _Variables(NamedTuple):
    rank: str
    size: str
    local_size: str


_MPICH = _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
_SLURM = _Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE")
_SUFFIXES = ("RANK", "SIZE", "LOCAL_SIZE")
# Innermost first: torchrun inside one MPI or SLURM task inherits "rank 0 of 1".
_LAUNCHERS = (
    _Variables("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Variables("RANK", "WORLD_SIZE", "LOCAL_SIZE"),  # DeepSpeed
    _Variables(*(f"OMPI_COMM_WORLD_{suffix}" for suffix in _SUFFIXES)),
    _MPICH,
    _Variables(*(f"MV2_COMM_WORLD_{suffix}" for suffix in _SUFFIXES)),
    _SLURM,
)
_SHELL = re.compile(r"-?(a|ba|c|da|fi|k|tc|z)?sh")


def launched_rank() -> tuple[int, int, str] | None:
    """Return the rank, the world size and who said so, if a launcher started this process."""
    if found := _xla_rank():
        return *found, "torch_xla"
    for launcher in _launchers():
        names = launcher.rank, launcher.size
        missing = [name for name in names if name not in os.environ]
        if not missing:
            return _variable(launcher.rank), _variable(launcher.size), " and ".join(names)
        # sbatch without srun sets SLURM_PROCID for its one process, and starts no step.
        if len(missing) == 1 and missing != [_SLURM.size]:
            (present,) = set(names) - set(missing)
            raise ValueError(
                f"{present}={os.environ[present]} is set but {missing[0]} is not, so the rank is "
                "unknown. Set both, pass rank= and world_size=, or build the dataset once the "
                "process group is up (in Lightning, in setup())."
            )
    return None


def launched_here(world_size: int) -> int | None:
    """Return how many of the job's ranks run on this machine, if a launcher says."""
    if "PJRT_LOCAL_PROCESS_COUNT" in os.environ and world_size > 1:
        return max(1, _variable("PJRT_LOCAL_PROCESS_COUNT"))
    for launcher in _launchers():
        if launcher.local_size not in os.environ:
            continue
        here = _slurm_tasks_here() if launcher is _SLURM else _variable(launcher.local_size)
        if launcher is _SLURM and (world_size == 1 or not here):
            return None
        if launcher.local_size == "LOCAL_WORLD_SIZE" and _is_one_agent_a_task():
            here *= _slurm_tasks_here() or 1
        # Where the job has more ranks than the launcher started, each of those spawned its share.
        started = _variable(launcher.size) if launcher.size in os.environ else world_size
        return max(1, here, -(-here * world_size // max(1, started)))
    return None


def _launchers() -> Iterator[_Variables]:
    for launcher in _LAUNCHERS:
        # srun --mpi=pmi2 sets MPICH's rank too, but only mpiexec sets its local size.
        is_srun = launcher is _SLURM or (launcher is _MPICH and _MPICH.local_size not in os.environ)
        if not (is_srun and _is_typed_into_slurm()):
            yield launcher


def _variable(name: str) -> int:
    text = os.environ[name]
    if not re.fullmatch(r"\s*-?[0-9]+\s*", text):
        raise ValueError(f"{name}={text!r} is not an integer. Correct it or unset it.")
    return int(text)


def _xla_rank() -> tuple[int, int] | None:
    """Ask XLA's runtime, whose launcher sets no RANK."""
    xla, runtime = sys.modules.get("torch_xla"), sys.modules.get("torch_xla.runtime")
    # Any other question would start the runtime, after which its launcher refuses to spawn.
    if xla is None or runtime is None or not xla._XLAC._xla_runtime_is_initialized():
        return None
    if not xla._XLAC._xla_get_replication_devices_count():  # not spawned, or SPMD
        return None
    if runtime.addressable_device_count() > 1:
        raise ValueError(
            "torch_xla runs several ranks as threads of this process, so the rank is unknown. Pass "
            "rank=xr.global_ordinal() and world_size=xr.world_size() to partition()."
        )
    size = runtime.global_device_count()
    return (runtime.global_ordinal(), size) if size > 1 else None


def _slurm_tasks_here() -> int:
    """Read this node's entry from a list such as "8(x2),4"."""
    node = int(os.environ.get("SLURM_NODEID", "0"))
    listed = os.environ.get(_SLURM.local_size, "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return 0


def _is_one_agent_a_task() -> bool:
    agents = os.environ.get("GROUP_WORLD_SIZE")
    return agents is not None and agents == os.environ.get(_SLURM.size)


def _is_typed_into_slurm() -> bool:
    """Whether someone started this at the prompt of `srun --pty`, whose other tasks have exited.

    The variables cannot tell: `srun --pty python train.py` has the same ones and real ranks, and
    so has every srun that is typed at such a prompt.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get(_SLURM.rank) != "0":
        return False
    return hasattr(sys, "ps1") or _has_prompt(os.environ.get("SLURM_TASK_PID", ""))


@cache  # a program can outlive its shell, and must keep its rank
def _has_prompt(task: str) -> bool:
    """Whether the task, or a process between it and this one, is an interactive shell."""
    processes = []
    with contextlib.suppress(psutil.Error):
        for process in (psutil.Process(), *psutil.Process().parents()):
            if process.name().startswith("slurmstepd"):
                break
            processes.append(process)
            if str(process.pid) == task:
                break
        if task.isdigit():  # no ancestor of a program that has detached itself
            processes.append(psutil.Process(int(task)))
    return any(map(_is_prompt, processes))


def _is_prompt(process: psutil.Process) -> bool:
    try:
        program, *arguments = process.cmdline() or [""]
        if not _SHELL.fullmatch(os.path.basename(program)) or process.terminal() is None:
            return False
    except psutil.Error:
        return False
    # A script, or the command after -c, is a word that is no option and no option's value.
    return all(
        word.startswith("-") or before in ("--rcfile", "--init-file", "-o", "-O")
        for before, word in zip([program, *arguments], arguments, strict=False)
    )
