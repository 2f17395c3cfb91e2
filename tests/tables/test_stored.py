"""A later default changes the rows of no pickle, cache entry or loader state."""

import copy
import multiprocessing
import pickle
import pickletools
import shutil
import zipfile
from pathlib import Path

import pytest

from partition import PreloadedDataset, Table
from support.internals import forbid
from support.stored_files import as_stored
from support.tables import content

pytest.importorskip("h5py")
pytest.importorskip("numpy._core", reason="NumPy 1.26.0 opens no pickle of NumPy 2")

from support.old_defaults import CASES, REFUSED, loader_of, shown

ARCHIVE = Path(__file__).with_name("old_defaults.zip")
STORED = pickle.loads(zipfile.Path(ARCHIVE, "stored.pickle").read_bytes())


@pytest.fixture
def release(tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    for entry in tmp_path.rglob("*.fold"):
        entry.chmod(0o600)
    with as_stored(tmp_path):
        yield


@pytest.mark.parametrize("name", CASES)
def test_a_released_pickle_keeps_the_defaults_of_its_day(release, name):
    for pickled in STORED[name]["pickles"]:
        table = pickle.loads(pickled)
        unread = pickle.dumps(table)
        assert shown(table) == STORED[name]["shown"]
        for again in (unread, pickle.dumps(table)):
            assert shown(pickle.loads(again)) == STORED[name]["shown"]


@pytest.mark.parametrize("name", CASES)
def test_a_released_entry_answers_only_for_the_old_reading(release, name):
    _, restoring, other = CASES[name]
    path, cache = f"data/{name}", f"entries/{name}"

    def is_found(table):
        before = set(Path(cache).glob("*.fold"))
        assert repr(list(PreloadedDataset(table, cache=cache))) == repr(
            list(PreloadedDataset(table))
        )
        return set(Path(cache).glob("*.fold")) == before

    assert shown(Table(path, **restoring)) == STORED[name]["shown"] != shown(Table(path, **other))
    assert is_found(Table(path, **restoring))
    assert is_found(pickle.loads(STORED[name]["pickles"][0]))
    assert not is_found(Table(path, **other))
    if other:
        with pytest.raises(ValueError, match=r"Pass Table\("):
            PreloadedDataset(path, cache=cache)


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_goes_on_only_over_the_old_rows(release, name):
    _, restoring, other = CASES[name]
    old, new = (Table(f"data/{name}", **keywords) for keywords in (restoring, other))
    loader = loader_of(old)
    loader.load_state_dict(STORED[name]["state"])
    assert list(loader) == STORED[name]["rest"]
    if len(new) != len(old):
        with pytest.raises(ValueError, match="row count"):
            loader_of(new).load_state_dict(STORED[name]["state"])


@pytest.mark.parametrize("name", REFUSED)
def test_a_released_entry_of_what_is_now_refused_opens_with_the_keyword(release, name):
    kind, restoring = REFUSED[name]
    path, cache = f"data/{name}", Path(f"entries/{name}")
    with pytest.raises(ValueError, match=r"twice|parts of the same|several splits"):
        kind(path)
    entries = set(cache.glob("*.fold"))
    for source in (kind(path, **restoring), pickle.loads(STORED[name]["pickle"])):
        for options in ({}, {"cache": cache}):
            assert sorted(map(repr, PreloadedDataset(source, **options))) == STORED[name]["rows"]
    assert set(cache.glob("*.fold")) == entries


class Labelled(Table):
    def __init__(self, path):
        super().__init__(path, dtype={"n": "Int16"})
        self.tag = "mine"


def test_a_pickle_names_nothing_private_and_opens_no_file(write):
    path = write("Report\nn;x;y\n1;1,5;2.5\n;;\n2;2,25;3.5\n")
    expected = {"n": [1, None, 2], "x": [1.5, None, 2.25], "y": [2.5, None, 3.5]}
    for table in (Table(path), Labelled(path)):
        assert content(table) == expected
        pickled = pickle.dumps(table)
        assert not [
            text for _, text, _ in pickletools.genops(pickled) if "partition._" in str(text)
        ]
        for twin in (pickle.loads(pickled), copy.copy(table), copy.deepcopy(table)):
            assert (type(twin), vars(twin).keys()) == (type(table), vars(table).keys())
            assert content(twin) == expected
    path.unlink()
    restored = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    with pytest.raises(FileNotFoundError):
        len(restored)


def test_a_pickle_holds_the_layout_that_was_settled(write, monkeypatch):
    table = Table(write("Report\npath;n\na.jpg;1\nb.jpg;2\n"))
    expected, pickled = content(table), pickle.dumps(table)
    forbid(monkeypatch, "guessing the layout")
    assert content(pickle.loads(pickled)) == expected


def test_a_spawned_process_reads_the_same_rows(write):
    table = Table(write("a,b\n1,2\n3,4\n"))
    context = multiprocessing.get_context("spawn")
    worker = context.Process(target=_check, args=(table, content(table)), daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def _check(table, expected):
    assert content(table) == expected
