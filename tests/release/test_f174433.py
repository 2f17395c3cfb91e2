"""What was stored with release f174433 opens, whole, and no entry is built again."""

import json
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from support.data import assert_same
from support.ranks import on_ranks

pytest.importorskip("h5py")
pytest.importorskip("numpy._core", reason="NumPy 1.26.0 opens no pickle of NumPy 2")

from support import release_f174433 as release

ARCHIVE = Path(__file__).with_name("f174433.zip")
SAVED = json.loads(zipfile.Path(ARCHIVE, "states.json").read_text())
PICKLES = pickle.loads(zipfile.Path(ARCHIVE, "objects.pickle").read_bytes())
ENTRIES = sorted(each.name for each in zipfile.Path(ARCHIVE, "entries/").iterdir())
OTHER_KEYS = "code and Datasets may have other keys than under Python 3.11, which stored these"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ARCHIVE, folder)
    for entry in folder.rglob("*.fold"):
        entry.chmod(0o600)
    return folder


@pytest.mark.parametrize("name", ENTRIES)
def test_a_cache_entry_is_found(stored, name):
    has_code = name.startswith("closure") or name in ("function", "folder", "dataset")
    if has_code and sys.version_info[:2] != (3, 11):
        pytest.skip(OTHER_KEYS)
    before = sorted((stored / "entries" / name).glob("*.fold"))
    with release.as_stored(stored):
        build = release.entries()[name]
        found, expected = build(cache=f"entries/{name}"), build()
    assert found.fold == expected.fold
    assert_same(list(found), list(expected))
    assert sorted((stored / "entries" / name).glob("*.fold")) == before


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason=OTHER_KEYS)
def test_the_entries_of_ranks_are_found(stored):
    before = sorted((stored / "ranks").rglob("*.fold"))
    for datasets in on_ranks(2, release.cache_on_ranks, stored):
        assert len(datasets) == 9
        for found, expected in datasets.values():
            assert_same(found, expected)
    assert sorted((stored / "ranks").rglob("*.fold")) == before


@pytest.mark.parametrize("world", [2, 3])
def test_a_loader_state_of_any_mode_goes_on_as_it_did(stored, world):
    assert {saved["mode"] for saved in SAVED["states"][0]} == set(release.LOADERS)
    assert on_ranks(world, release.go_on, stored, SAVED["states"]) == SAVED["rests"][str(world)]


@pytest.mark.parametrize("name", PICKLES)
@pytest.mark.filterwarnings("ignore")
def test_a_pickle_opens_and_can_be_pickled_again(stored, name):
    pickled, expected = PICKLES[name]
    if name.startswith("tables") and pd.__version__ < "3":  # which holds text as objects
        as_held = {"str": "object"}
        expected = {
            key: (as_held.get(kind, kind), cells) for key, (kind, cells) in expected.items()
        }
    with release.as_stored(stored):
        assert_same(release.seen_in(pickle.loads(pickled)), expected)
        again = pickle.dumps(pickle.loads(pickled))
        assert_same(release.seen_in(pickle.loads(again)), expected)
