"""What was stored with release 9c5761a opens, whole, and nothing is loaded again."""

import json
import pickle
import shutil
import sys
import warnings
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from partition import FoldLoader, PreloadedDataset
from support import release_9c5761a as release
from support.data import assert_same, ids, ragged
from support.ranks import on_ranks

ARCHIVE = Path(__file__).with_name("9c5761a.zip")
STATES = json.loads(zipfile.Path(ARCHIVE, "states.json").read_text())
ENTRIES = [
    "table",
    "one dtype",
    "vector",
    "frame",
    "array",
    "function",
    "closure",
    "fold",
    "shared",
]


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    for entry in tmp_path.rglob("*.fold"):
        entry.chmod(0o600)
    return tmp_path


@pytest.mark.parametrize("name", ENTRIES)
def test_a_cache_entry_is_found(stored, monkeypatch, name):
    if name in ("function", "closure") and sys.version_info[:2] != (3, 11):
        pytest.skip("the key holds the bytecode of Python 3.11")
    if name == "frame" and pd.__version__ < "3":
        pytest.skip("the key holds pandas 3's name for the type of text")
    with release.on_one_machine(stored) as meta:
        source, load, options = release.entries(meta)[name]
        with monkeypatch.context() as patch:
            patch.setenv("MAY_LOAD", "1")
            uncached = {key: value for key, value in options.items() if key != "cache_key"}
            expected = PreloadedDataset(source, load, **uncached)
        monkeypatch.setattr("partition._load.pipeline.Pipeline.run", None)
        for _ in range(2):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                found = PreloadedDataset(source, load, cache=stored / name, **options)
            assert found.fold == expected.fold
            assert_same(list(found), list(expected))


def go_on_from_all(rank):
    return [release.go_on(rank, saved["mode"], saved["state"]) for saved in STATES]


@pytest.mark.parametrize("world", [2, 3])
def test_a_loader_state_of_any_mode_goes_on_as_it_did(world):
    assert {saved["mode"] for saved in STATES} == set(release.MODES)
    for rank, rests in enumerate(on_ranks(world, go_on_from_all)):
        assert rests == [saved["rests"][str(world)][rank] for saved in STATES]


@pytest.fixture
def where_it_was_pickled(stored, monkeypatch):
    monkeypatch.chdir(stored)
    with release.on_one_machine(stored), monkeypatch.context() as patch:
        patch.setattr("os.getcwd", lambda: "")
        yield


def test_pickles_open_and_can_be_pickled_again(where_it_was_pickled):
    pytest.importorskip("numpy._core", reason="NumPy 1.26.0 opens no pickle of NumPy 2")
    old = pickle.loads(Path("objects.pickle").read_bytes())
    for found in (old, pickle.loads(pickle.dumps(old))):
        new = release.pickled("meta.csv")
        assert list(found) == list(new)
        for name, value in found.items():
            assert type(value) is type(new[name])
            assert getattr(value, "fold", None) == getattr(new[name], "fold", None)
            if name != "loader":
                assert_same(list(value), list(new[name]))
        assert found["fold"].is_padding.tolist() == new["fold"].is_padding.tolist()
        assert found["own class"].meta.take([3, 1]).equals(new["own class"].meta.take([3, 1]))
        assert found["loader"].state_dict() == new["loader"].state_dict()
    assert ids(old["loader"]) == ids(new["loader"])
    assert ids(FoldLoader(old["shared"])) == list(old["shared"].fold)
    old["exchanged"].exchange(2, 0.5), new["exchanged"].exchange(2, 0.5)
    assert_same(list(old["exchanged"]), list(map(ragged, new["exchanged"].fold)))
