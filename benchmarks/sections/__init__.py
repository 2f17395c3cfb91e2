"""The parts of the benchmark, each of which can be run alone."""

from collections.abc import Callable
from functools import partial

from benchmarks.report import Findings
from benchmarks.sections import (
    accuracy,
    agreement,
    augmentation,
    batches,
    cache,
    end_to_end,
    extremes,
    growth,
    job,
    loading,
    memo,
    preparing,
    ranks,
    side_by_side,
)
from benchmarks.setting import Setting

SECTIONS: dict[str, Callable[[Setting], Findings]] = {
    **{
        name: partial(side_by_side.run, name)
        for name in ("parquet", "csv", "images", "tokens", "strings")
    },
    "end-to-end": end_to_end.run,
    "augmentation": augmentation.run,
    "batches": batches.run,
    "job": job.run,
    "growth": growth.run,
    "loading": loading.run,
    "preparing": preparing.run,
    "extremes": extremes.run,
    "ranks": ranks.run,
    "cache": cache.run,
    "cached-dataset": memo.run,
    "agreement": agreement.run,
    "accuracy": accuracy.run,
}
