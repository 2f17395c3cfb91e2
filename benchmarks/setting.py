"""What a section is given: the size of the run, and its data."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import Workload, prepare

# The last word names the workload. A ratio's data is large enough that fixed costs hardly count.
_ROWS = {
    "parquet": 1_000_000,
    "csv": 200_000,
    "images": 10_240,  # whole batches on every rank, or litdata deals unevenly and DDP hangs
    "few images": 2_000,
    "many images": 20_000,
    "photos": 2_000,
    "tokens": 100_000,
    "jsonl": 40_000,
    "strings": 500_000,
    "mixed": 500_000,
    "short mixed": 100_000,
    "1x parquet": 200_000,
    "10x parquet": 2_000_000,
    "1x csv": 50_000,
    "10x csv": 500_000,
    "1x jsonl": 40_000,
    "10x jsonl": 400_000,
    "1x strings": 500_000,
    "10x strings": 5_000_000,
}


def _fewest_rows(name: str) -> int:
    """Return the least data that still gives every rank whole batches."""
    return {"photos": 16, "images": 256, "tokens": 1024, "jsonl": 1024}.get(name, 4096)


@dataclass(frozen=True)
class Setting:
    out: Path
    is_quick: bool
    repeats: int

    @property
    def data(self) -> Path:
        return self.out / "data"

    @property
    def world(self) -> int:
        return 2 if self.is_quick else 4

    @property
    def seconds(self) -> float:
        """How long to serve batches for."""
        return 0.01 if self.is_quick else 0.3

    def rounds(self, count: int) -> int:
        return 1 if self.is_quick else count

    def scaled(self, count: int) -> int:
        return count // 50 if self.is_quick else count

    def workload(self, label: str) -> Workload:
        name = label.split()[-1]
        return prepare(self.data, name, max(self.scaled(_ROWS[label]), _fewest_rows(name)))

    def tiny(self, like: Workload) -> Workload:
        return prepare(self.data, like.name, _fewest_rows(like.name))

    def generate(self) -> None:
        for label in _ROWS:
            self.tiny(self.workload(label))
