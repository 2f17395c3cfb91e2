"""Files as they were when a release stored something about them."""

import contextlib
import os
from unittest import mock


@contextlib.contextmanager
def as_stored(folder):
    """Give the files under data/ the paths and times that they have wherever this runs."""
    stat, before = os.stat, os.getcwd()

    def fixed_stat(name, **options):
        times = {"st_mtime_ns": 10**18, "st_ctime_ns": 10**18}
        found = stat(name, **options)
        return os.stat_result(found, times) if str(name).startswith("data") else found

    os.chdir(folder)
    try:
        # Without a working directory, keys and pickles hold relative paths.
        with mock.patch("os.stat", fixed_stat), mock.patch("os.getcwd", return_value=""):
            yield
    finally:
        os.chdir(before)
