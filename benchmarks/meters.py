"""Memory and CPU of processes and their workers, from Linux's /proc."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from pathlib import Path

MIB = 2**20


def _counts(path: str) -> Counter[str]:
    """Return the sizes in a file of lines such as 'Pss: 12 kB', in bytes."""
    with contextlib.suppress(OSError):  # a worker may have just ended
        lines = [line.split() for line in Path(path).read_text().splitlines()]
        return Counter({w[0][:-1]: 1024 * int(w[1]) for w in lines if w and w[-1] == "kB"})
    return Counter()


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):  # a thread may have just ended
        return path.read_text()
    return ""


def family(pid: int) -> list[int]:
    """Return a process and its descendants."""
    with contextlib.suppress(OSError):
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [child for each in lists for child in _text(each).split()]
        return [pid, *(member for child in children for member in family(int(child)))]
    return []


def shared_memory() -> int:
    return _counts("/proc/meminfo")["Shmem"]


def cpu_seconds() -> float:
    """Return the CPU time of this process and its living workers or server."""
    # Linux numbers the CPU clock of a process like this; see clock_getcpuclockid(3).
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in family(os.getpid()))


def resident(ranks: list[int], shared_before: int) -> dict[str, float]:
    """Return the machine's RAM, and a rank's with its workers, in MiB."""
    total: Counter[str] = Counter()
    for pid in (member for rank in ranks for member in family(rank)):
        total += _counts(f"/proc/{pid}/smaps_rollup")
    # The process that forks the ranks shares their imports, and its part shrinks as they multiply.
    parent = Path(f"/proc/{ranks[0]}/stat").read_text().rpartition(")")[2].split()[1]
    whole = total + _counts(f"/proc/{parent}/smaps_rollup")
    # PSS misses shared memory that nobody has touched, so the kernel's own count stands for it.
    ram = whole["Pss"] - whole["Pss_Shmem"] + shared_memory() - shared_before
    each = MIB * len(ranks)
    return {
        "ram": ram / MIB,
        "pss": total["Pss"] / each,
        "uss": (total["Private_Clean"] + total["Private_Dirty"]) / each,
        "peak_rss": max(_counts(f"/proc/{rank}/status")["VmHWM"] for rank in ranks) / MIB,
    }


def _memory_files(pid: int) -> int:
    sizes = {}
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(link).startswith("/memfd:"):
                    status = link.stat()
                    sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())


class Peak:
    """The most that the machine, and any one rank, has held above what it began with."""

    def __init__(self, ranks: list[int]) -> None:
        self._ranks = ranks
        self._first = self._most = self._now()

    def _now(self) -> list[int]:
        own, anonymous, files = [], 0, 0
        for rank in self._ranks:
            status = _counts(f"/proc/{rank}/status")
            # RSS leaves out the part of a memory file that is written but not mapped.
            own.append(status["RssAnon"] + status["RssFile"] + _memory_files(rank))
            anonymous += sum(_counts(f"/proc/{pid}/status")["RssAnon"] for pid in family(rank))
            files = max(files, status["RssFile"])
        return [anonymous + files + shared_memory(), *own]

    def sample(self) -> None:
        self._most = list(map(max, self._most, self._now()))

    def result(self) -> dict[str, float]:
        self.sample()
        machine, *ranks = (most - was for most, was in zip(self._most, self._first, strict=True))
        return {"peak": machine / MIB, "rank_peak": max(ranks) / MIB}
