"""Entries in format 2 have no record of what `load` read, and must not be taken on trust."""

import functools
import os
import struct
from pathlib import Path

import pytest
import torch

from partition import PreloadedDataset, partition
from support.entries import ODD, ROWS, as_text, entries, from_text, here  # noqa: F401


def released(load, source=range(ROWS), **options):
    """Store an entry as format 2, which differs only in the evidence that nothing then reads."""
    fold = partition(ROWS, shuffle=False)
    build = functools.partial(PreloadedDataset, source, load, fold=fold, cache="cache")
    first = list(build(**options))
    (path,) = Path("cache").iterdir()
    with open(path, "r+b") as file:
        file.seek(8)
        file.write(struct.pack("<q", 2))
    path.rename(str(path).replace(".3.", ".2."))
    return first, build


def test_a_released_entry_whose_load_reads_files_is_built_again_once():
    as_text("one", 1)
    _, build = released(lambda row: from_text("one") * (row == ODD))
    as_text("one", 2)
    assert [(build()[ODD], entries()) for _ in range(2)] == [(2, 2)] * 2
    os.unlink("one")
    with pytest.raises(RuntimeError, match="FileNotFoundError"):
        build()


def test_a_released_entry_whose_files_are_gone_is_kept_until_they_are_back():
    as_text("one", 1)
    first, build = released(lambda row: from_text("one"))
    os.unlink("one")
    assert [(list(build()), entries()) for _ in range(2)] == [(first, 1)] * 2
    as_text("one", 2)
    assert build()[0] == 2


def test_a_released_entry_is_compared_once_and_then_follows_its_variables(monkeypatch):
    def load(row):
        with open("log", "a") as log:
            log.write("x")
        return os.environ["VALUE"]

    first, build = released(load)
    calls = []
    for _ in range(2):
        os.unlink("log")
        Path("log").touch()
        assert (list(build()), entries()) == (first, 1)
        calls.append(os.path.getsize("log"))
    assert 0 < calls[0] <= 16
    assert calls[1] == 0
    monkeypatch.setenv("VALUE", "new")
    assert build()[0] == "new"


def test_a_released_entry_of_a_random_load_needs_freeze():
    first, build = released(lambda row: torch.rand(1).item(), freeze=True)
    with pytest.raises(ValueError, match="freeze=True"):
        build()
    assert (list(build(freeze=True)), entries()) == (first, 1)


@pytest.mark.parametrize("load", [None, lambda row: {"ids": row["ids"]}])
def test_a_list_in_a_released_entry_is_not_added_to(load, monkeypatch):
    Path("ids.jsonl").write_text('{"ids": [1, 2]}\n' * ROWS)
    with monkeypatch.context() as patch:
        patch.setattr("partition._load.pipeline.Pipeline.list_paths", lambda _: [])
        patch.setattr("partition._sources.tables.TableReader.defaults", 1)
        _, build = released(load, "ids.jsonl")
    for _ in range(2):
        with pytest.raises(TypeError, match="raw=True"):
            [101] + build()[0]["ids"]
    assert entries() == 1
