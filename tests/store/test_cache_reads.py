"""An entry is used only while all that `load` has read is as it was."""

import base64
import contextlib
import ctypes
import functools
import glob
import http.server
import json
import linecache
import os
import sqlite3
import subprocess
import tempfile
import threading
import traceback
import urllib.request
import zipfile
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
from support.ranks import in_process, on_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = 40
ODD = 17  # a row that no check looks at


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VALUE", "")


def entries():
    return len(glob.glob("cache/*.fold"))


def as_text(path, value):
    Path(path).write_text(str(value))


def from_text(path):
    return int(Path(path).read_text())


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


def with_scratch_files(row):
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", [row])
        with open("log", "a") as log:
            print(row, file=log)
        return np.load(f"{folder}/x.npy")


def with_an_archive(row, held={}):  # noqa: B006
    return held.setdefault(os.getpid(), zipfile.ZipFile("all.zip")).read(str(row))


def with_parquet(row):
    return pd.read_parquet("all.parquet").iloc[row, 0]


def computing(row):
    import colorsys

    traceback.format_stack()
    images = torch.nn.functional.conv2d(torch.ones(1, 3, 64 + row, 64), torch.ones(4, 3, 3, 3))
    return images.sum(), colorsys.rgb_to_hsv(row, 1, 1), os.cpu_count()


@pytest.mark.parametrize("load", [with_scratch_files, with_an_archive, with_parquet, computing])
@pytest.mark.parametrize("workers", [0, 1])
def test_what_is_no_input_neither_needs_a_key_nor_costs_the_entry(load, workers):
    pd.DataFrame({"n": range(ROWS)}).to_parquet("all.parquet")
    with zipfile.ZipFile("all.zip", "w") as archive:
        for row in range(ROWS):
            archive.writestr(str(row), bytes(20_000))
    for _ in range(2):
        with_an_archive.__defaults__[0].clear()
        PreloadedDataset(range(ROWS), load, cache="cache", num_workers=workers)
    with_an_archive.__defaults__[0].clear()
    assert entries() == 1


def by_h5py(row):
    import h5py

    with h5py.File("one.h5") as file:
        return file["x"][row]


def by_safetensors(row):
    from safetensors.numpy import load_file

    return load_file("one.safetensors")["x"][row]


def by_libc(row):
    libc, buffer = ctypes.pythonapi, ctypes.create_string_buffer(500)
    descriptor = libc.open(b"one.h5", os.O_RDONLY)
    libc.read(descriptor, buffer, 500), libc.close(descriptor)
    return buffer[row]


UNNAMED = {
    "h5py": by_h5py,
    "safetensors": by_safetensors,
    "compiled code": by_libc,
    "compiled code, for some rows": lambda row: (
        by_libc(row) if row > 30 else len(Path("one.json").read_text())
    ),
    "beside a known file": lambda row: (json.loads(Path("one.json").read_text()), by_libc(row)),
    "a process": lambda row: subprocess.check_output(["cat", "one.json"]),
}


@pytest.mark.parametrize("case", UNNAMED)
def test_a_read_that_cannot_be_named_needs_a_key(case, linux):
    with pytest.importorskip("h5py").File("one.h5", "w") as file:
        file["x"] = np.arange(ROWS)
    pytest.importorskip("safetensors.numpy").save_file({"x": np.arange(ROWS)}, "one.safetensors")
    as_text("one.json", [0] * 500)
    with pytest.raises(ValueError, match=r"reads through.*cache_key="):
        PreloadedDataset(range(ROWS), UNNAMED[case], cache="cache", max_errors=ROWS)
    assert not entries()
    assert len(PreloadedDataset(range(ROWS), UNNAMED[case], cache="cache", cache_key="v1")) == ROWS


def test_a_download_needs_a_key():
    as_text("one", 1)
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/one"]
        with pytest.raises(ValueError, match=r"the network.*cache_key="):
            PreloadedDataset(urls, lambda url: urllib.request.urlopen(url).read(), cache="cache")
        server.shutdown()


def test_the_value_of_a_variable_is_not_stored(monkeypatch):
    monkeypatch.setenv("VALUE", "hunter2")
    PreloadedDataset(range(3), lambda row: len(os.environ["VALUE"]), cache="cache")
    (path,) = Path("cache").iterdir()
    label = path.read_bytes().rpartition(b'{"key"')[2]
    (part,) = json.loads(b'{"key"' + label)["evidence"]["reads"]
    text = zlib.decompress(base64.b64decode(part))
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
