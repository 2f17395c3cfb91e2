import json
import runpy
import sys
from unittest import mock

import numpy as np
import pytest

from partition import PreloadedDataset, Table, partition
from support.data import frame

READER = "def read(row):\n    print('noise')\n    return bytes(100 + 10 * row['id'])\n"


def main(arguments):
    """Return the exit code of `python -m partition`, run in this process."""
    with mock.patch.object(sys, "argv", ["", *arguments]), pytest.raises(SystemExit) as ending:
        runpy.run_module("partition", run_name="__main__")
    return ending.value.code


@pytest.fixture
def meta(tmp_path):
    frame(3001).to_csv(tmp_path / "meta.csv", sep=";", index=False)
    return str(tmp_path / "meta.csv")


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.syspath_prepend("")  # --load adds to the path, which this puts back

    def plan(*arguments):
        assert main(["plan", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def test_it_shows_how_the_file_is_read_and_dealt(meta, plan):
    report = plan(meta, "--world-size", 16, "--ranks-per-node", 8)
    assert (report["rows"], report["dialect"]["sep"]) == (3001, ";")
    assert report["columns"] == {"id": "int64", "a": "float64", "b": "float64", "name": "text"}
    folds = [partition(3001, rank=rank, world_size=16) for rank in range(16)]
    assert report["rows_per_rank"] == len(folds[0])
    assert report["padding_per_rank"] == [fold.is_padding.sum() for fold in folds]


def test_the_estimates_are_near_a_real_load(meta, plan, write):
    load = f"{write(READER, 'sized.py')}:read"
    report = plan(meta, "--world-size", 4, "--ranks-per-node", 2, "--load", load, "--memory=60MB")
    whole = np.sum(100 + 10 * np.arange(3001))
    shares = {"full": (1, 2, False), "folds": (1 / 4, 1 / 2, True), "shared": (1 / 2, 1, True)}
    shares["job"] = shares["folds"]
    assert report["job_bytes_fetched_per_epoch"] == pytest.approx(whole / 8, rel=0.1)
    for mode, (rank, machine, fits) in shares.items():
        assert report["modes"][mode] == {
            "bytes_per_rank": pytest.approx(rank * whole, rel=0.1),
            "bytes_per_machine": pytest.approx(machine * whole, rel=0.1),
            "fits": fits,
        }


def test_columns_and_types_change_the_estimate(meta, plan):
    report = plan(meta, "--columns", "a", "b", "--dtype", "*=float32")
    real = PreloadedDataset(Table(meta, columns=["a", "b"], dtype="float32")).nbytes
    assert report["modes"]["full"]["bytes_per_rank"] == pytest.approx(real, rel=0.1)


def test_the_text_says_what_fits(meta, capsys):
    assert main(["plan", meta, "--world-size=8", "--memory=300KB"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith("3,001 rows, 4 columns")
    assert [line.split()[-1] for line in lines[-3:]] == ["no", "yes", "yes"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ranks-per-node=2"], "more than --world-size 1"),
        (["--load=nowhere:read"], "No module named 'nowhere'"),
        (["--load=os:sep"], "Name a function"),
        (["--load=os:listdir"], "could not load row"),
        (["--columns", "lable"], "lable"),
        (["--memory=much"], "--memory='much' is not a size"),
    ],
)
def test_bad_input_gets_one_line_and_no_traceback(meta, capsys, options, message):
    assert main(["plan", meta, *options]) == 1
    out, error = capsys.readouterr()
    assert (out, len(error.splitlines())) == ("", 1)
    assert message in error
