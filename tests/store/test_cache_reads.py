"""An entry is used only while all that `load` has read is as it was."""

import base64
import contextlib
import functools
import json
import linecache
import marshal
import os
import sqlite3
import subprocess
import threading
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset

from partition import PreloadedDataset
from support.entries import ODD, ROWS, as_text, entries, from_text, here  # noqa: F401
from support.ranks import in_process, on_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def as_remembered_line(path, value):
    as_text(path, value)
    linecache.clearcache()
    linecache.getline(path, 1)


def as_image(path, value):
    Image.new("L", (9, 9), value).save(path, "PNG")


def as_sound(path, value):
    pytest.importorskip("soundfile").write(path, np.full(500, value, np.int16), 8000, format="WAV")


def from_sound(path):
    import soundfile

    return soundfile.read(path, dtype="int16")[0][0]


def by_opencv(path):
    import cv2

    return cv2.imread(path)[0, 0, 0]


def as_database(path, value):
    with contextlib.closing(sqlite3.connect(path)) as database:
        pd.DataFrame({"n": [value]}).to_sql("t", database, if_exists="replace")


def from_database(path):
    with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database:
        return database.execute("select n from t").fetchone()[0]


def as_link(path, value):
    as_text(f"{path}{value}", value)
    Path(path).unlink(missing_ok=True)
    Path(path).symlink_to(f"{path}{value}")


def as_count(path, value):
    os.makedirs(path, exist_ok=True)
    Path(path, str(value)).touch()


def as_presence(path, value):
    if value == 2:
        Path(path).touch()


def by_trying(path):
    try:
        open(path).close()
    except FileNotFoundError:
        return 1
    return 2


def in_a_pool(path):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(from_text, path).result()


def in_a_thread(path):
    found = []
    thread = threading.Thread(target=lambda: found.append(from_text(path)))
    thread.start(), thread.join()
    return found[0]


def as_array(path, value):
    with open(path, "wb") as file:
        np.save(file, [value])


KINDS = {
    "text": (as_text, from_text),
    "linecache": (as_remembered_line, lambda path: linecache.getline(path, 1)),
    "numpy": (as_array, lambda path: np.load(path)[0]),
    "mapped": (as_array, lambda path: np.load(path, mmap_mode="r+")[0]),
    "torch": (lambda path, value: torch.save([value], path), lambda path: torch.load(path)[0]),
    "pandas": (as_text, lambda path: pd.read_csv(path, header=None).iloc[0, 0]),
    "parquet": (
        lambda path, value: pd.DataFrame([value], columns=["n"]).to_parquet(path),
        lambda path: pd.read_parquet(path).iloc[0, 0],
    ),
    "pillow": (as_image, lambda path: np.array(Image.open(path))[0, 0]),
    "opencv": (as_image, by_opencv),
    "soundfile": (as_sound, from_sound),
    "sqlite": (as_database, from_database),
    "a link": (as_link, lambda path: from_text(Path(path).resolve())),
    "a listing": (as_count, lambda path: len(os.listdir(path))),
    "a glob": (as_count, lambda path: len(list(Path(path).glob("*")))),
    "a failed open": (as_presence, by_trying),
    "exists": (as_presence, lambda path: 1 + os.path.exists(path)),
    "a variable": (
        lambda _, value: os.environ.update(VALUE=str(value)),
        lambda _: os.getenv("VALUE"),
    ),
    "a known program": (as_text, lambda path: subprocess.check_output(["cat", path])),
    "a shell": (as_text, lambda path: subprocess.check_output(f"cat '{path}'", shell=True)),
    "a pool": (as_text, in_a_pool),
    "a thread": (as_text, in_a_thread),
}


def follow(write, build):
    """Return the odd row's sample and the number of entries, twice before a change and after."""
    seen = []
    for value in (1, 2):
        write("one", value)
        seen += [(build()[ODD], entries()) for _ in range(2)]
    return seen


FOLLOWED = [(1, 1), (1, 1), (2, 2), (2, 2)]


def reading(read):
    return lambda row: int(read("one")) if row == ODD else 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_to_what_one_row_reads_is_noticed(kind):
    if kind == "opencv":
        pytest.importorskip("cv2")
    write, read = KINDS[kind]
    build = functools.partial(PreloadedDataset, range(ROWS), reading(read), cache="cache")
    assert follow(write, build) == FOLLOWED


def importing_late(rank, folder):
    os.chdir(folder)
    build = functools.partial(PreloadedDataset, range(ROWS), reading(by_opencv), cache="cache")
    return follow(as_image, build)


def test_a_reader_that_load_itself_imports_is_watched_from_its_first_call(tmp_path):
    pytest.importorskip("cv2")
    assert in_process(importing_late, tmp_path) == FOLLOWED


LOAD = reading(from_text)


class Reading(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        return LOAD(row)


def yielding(row):
    yield LOAD(row)


def loading(*arguments, **options):
    return lambda: PreloadedDataset(*arguments, cache="cache", **options)


def made_by(make):
    return lambda: PreloadedDataset.build_once(make, cache="cache")


WAYS = {
    "threads": loading(range(ROWS), LOAD, threads=3),
    "workers": loading(range(ROWS), LOAD, num_workers=2),
    "a key": loading(range(ROWS), LOAD, cache_key="v1"),
    "frozen": loading(range(ROWS), LOAD, freeze=True),
    "a generator": loading(range(ROWS), yielding, flatten=True),
    "a Dataset": loading(Reading(), cache_key="v1"),
    "a Dataset in workers": loading(Reading(), cache_key="v1", num_workers=2),
    "batched": lambda: loading(
        range(ROWS), lambda rows: {"n": list(map(LOAD, rows))}, batched=True
    )().column("n"),
    "make": made_by(lambda: list(map(LOAD, range(ROWS)))),
    "a stream": made_by(lambda: map(LOAD, range(ROWS))),
    "a class that is built once": made_by(Reading),
}


@pytest.mark.parametrize("way", WAYS)
def test_reads_count_however_load_runs(way):
    assert follow(as_text, WAYS[way]) == FOLLOWED


def with_another_rank(rank, folder):
    os.chdir(folder)
    seen = []
    for options in (
        {},
        {"cooperative": True},
        {"shared": True},
        {"shared": "job"},
        {"max_errors": 1},
    ):
        for value in (1, 1, 2, 2):
            torch.distributed.barrier()
            if rank == 0 and not (os.path.exists("one") and from_text("one") == value):
                as_text("one", value)
            torch.distributed.barrier()
            cache = f"cache{len(seen) // 4}"
            data = PreloadedDataset("meta.csv", lambda row: LOAD(row["n"]), cache=cache, **options)
            torch.distributed.barrier()
            seen.append((sum(data), len(os.listdir(cache))))
    return seen


def test_what_one_rank_has_read_counts_for_all_that_hold_its_samples(tmp_path):
    pd.DataFrame({"n": range(ROWS)}).to_csv("meta.csv", index=False)
    one, other = (np.reshape(seen, (5, 4, 2)) for seen in on_ranks(2, with_another_rank, tmp_path))
    assert np.maximum(one, other)[:, :, 0].tolist() == [[1, 1, 2, 2]] * 5
    assert one[:, :, 1].tolist() == [[2, 2, 3, 3], [2, 2, 4, 4], *[[1, 1, 2, 2]] * 2, [2, 2, 4, 4]]
    # One process answers for the reads of both.
    whole = functools.partial(PreloadedDataset, "meta.csv", cache="cache2", shared=True)
    as_text("one", 3)
    assert sum(whole(lambda row: LOAD(row["n"]))) == 3


@pytest.mark.quick
def test_one_changed_file_among_many_is_noticed_though_it_keeps_its_size_and_time():
    paths = [f"{n}.txt" for n in range(3000)]
    for path in paths:
        as_text(path, 1)
    assert sum(PreloadedDataset(paths, from_text, cache="cache")) == 3000
    before = os.stat(paths[1234])
    as_text(paths[1234], 2)
    os.utime(paths[1234], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sum(PreloadedDataset(paths, from_text, cache="cache")) == 3001


def rewrite(path):
    as_text(path, 2)


def replace_by_an_older_file(path):
    os.replace("b/250", path)


def swap_the_folder(path):
    os.rename("a", "old"), os.rename("b", "a")


def point_elsewhere(path):
    os.unlink(path), os.symlink("../b/250", path)


@pytest.mark.parametrize(
    "change", [rewrite, replace_by_an_older_file, swap_the_folder, point_elsewhere, os.unlink]
)
def test_a_file_that_changes_during_the_load_that_has_read_it_is_noticed(change, monkeypatch):
    for folder, value in (("a", 1), ("b", 2)):
        os.mkdir(folder)
        for row in range(300):
            as_text(f"{folder}/{row}", value)
    asked, done = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: (asked.wait(60), change("a/250"), done.set()))
    other.start()
    monkeypatch.setattr(time, "pause", lambda: (asked.set(), done.wait(60)), raising=False)

    def load(row):
        if row == 100:
            time.sleep(0.03)
        if row == 260:
            time.pause()
        try:
            return from_text(f"a/{row}")
        except FileNotFoundError:
            return 2

    build = functools.partial(PreloadedDataset, range(300), load, cache="cache", freeze=True)
    assert [build()[250] for _ in range(3)] == [1, 2, 2]
    assert entries() == 2


@pytest.mark.parametrize("options", [{}, {"threads": 3}, {"num_workers": 2}], ids=str)
def test_a_long_load_of_files_links_and_missing_files_is_kept_until_one_changes(options):
    warnings.filterwarnings("ignore", "The samples are loaded again")
    os.mkdir("a")
    for row in range(3000):
        as_text(f"a/{row}", 1)
    os.unlink("a/2000"), os.unlink("a/2500"), os.symlink("../one", "a/2500"), as_text("one", 1)
    load = lambda row: by_trying(f"a/{row}") == 2 and from_text(f"a/{row}")  # noqa: E731
    seen = []
    for changed in ("unread", "unread", "a/2900", "one", "a/2000", "unread"):
        as_text(changed, 2)
        seen.append((sum(PreloadedDataset(range(3000), load, cache="cache", **options)), entries()))
    assert seen == [(2999, 1), (2999, 1), (3000, 2), (3001, 3), (3003, 4), (3003, 4)]


def test_a_chmod_at_every_start_costs_one_rebuild():
    as_text("one", 1)
    counts = []
    for mode in (0o600, 0o640, 0o644, 0o664):
        os.chmod("one", mode)
        WAYS["threads"]()
        counts.append(entries())
    assert counts == [1, 2, 2, 2]


def test_a_file_that_a_memo_had_read_before_the_load_counts():
    remembered = functools.cache(lambda: from_text("one"))
    for value in (1, 2):
        as_text("one", value)
        remembered.cache_clear()
        remembered()
        assert PreloadedDataset(range(3), lambda row: remembered(), cache="cache")[0] == value


def test_the_value_of_a_variable_is_not_stored(monkeypatch):
    monkeypatch.setenv("VALUE", "hunter2")
    PreloadedDataset(range(3), lambda row: len(os.environ["VALUE"]), cache="cache")
    (path,) = Path("cache").iterdir()
    label = path.read_bytes().rpartition(b'{"key"')[2]
    (part,) = json.loads(b'{"key"' + label)["evidence"]["reads"]
    names, values = marshal.loads(base64.b64decode(part))[0]["environment variable"]
    text = zlib.decompress(names) + b"".join(values)
    assert b"VALUE" in text
    assert b"hunter2" not in text + label


def test_a_variable_that_differs_at_every_start_is_named(monkeypatch):
    def start(value):
        monkeypatch.setenv("VALUE", value)
        PreloadedDataset(range(3), lambda row: bool(os.environ["VALUE"]), cache="cache")

    for value in "abcab":
        start(value)
    with pytest.warns(UserWarning, match="environment variable VALUE has changed"):
        start("d")


def test_a_frozen_entry_does_not_pass_for_a_checked_one():
    build = functools.partial(PreloadedDataset, range(3), lambda row: torch.rand(1), cache="cache")
    assert list(build(freeze=True)) == list(build(freeze=True))
    with pytest.raises(ValueError, match="random"):
        build()
