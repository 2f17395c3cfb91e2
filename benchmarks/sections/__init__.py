"""The parts of the benchmark, each of which can be run alone."""

from functools import partial

from benchmarks.report import Section
from benchmarks.sections import (
    accuracy,
    batches,
    cache,
    extremes,
    growth,
    job,
    loading,
    preparing,
    ranks,
    side_by_side,
)

SECTIONS: dict[str, Section] = {
    **{name: partial(side_by_side.run, name) for name in ("parquet", "csv", "images", "strings")},
    "batches": batches.run,
    "job": job.run,
    "growth": growth.run,
    "loading": loading.run,
    "preparing": preparing.run,
    "extremes": extremes.run,
    "ranks": ranks.run,
    "cache": cache.run,
    "accuracy": accuracy.run,
}
