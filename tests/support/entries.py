"""What the tests of the cache's record of reads share."""

import glob
from pathlib import Path

import pytest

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
