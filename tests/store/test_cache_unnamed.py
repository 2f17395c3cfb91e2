"""What `load` reads without a name needs a key, and what is no input costs nothing."""

import ctypes
import http.server
import json
import os
import socket
import subprocess
import tempfile
import threading
import traceback
import urllib.request
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from partition import PreloadedDataset
from support.entries import ODD, ROWS, as_text, entries, here  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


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
    "a program": lambda row: subprocess.check_output(["head", "one.json"]),
    "a shell's pattern": lambda row: subprocess.check_output("cat *.json", shell=True),
    "a global named by text": lambda row: eval("OD" + chr(68)),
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


def test_a_connection_that_a_library_had_opened_needs_a_key(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as connection,
    ):
        monkeypatch.setattr(http, "pool", connection, raising=False)
        with pytest.raises(ValueError, match=r"the network.*cache_key="):
            PreloadedDataset(range(3), lambda row: http.pool.send(b"?"), cache="cache")


def test_compiled_code_is_noticed_late_in_a_load_whose_other_rows_open_files(linux):
    as_text("one.h5", [0] * 500)
    with pytest.raises(ValueError, match=r"reads through.*cache_key="):
        PreloadedDataset(
            range(600),
            lambda row: by_libc(0) if 300 < row < 310 else len(Path("one.h5").read_text()),
            cache="cache",
        )
