import numpy as np
import pytest

from partition import PackedList
from partition._system import pages
from support.data import segments


@pytest.mark.parametrize("machine", ["as it is", "without huge pages", "with an old kernel"])
def test_a_large_store_holds_its_bytes_and_no_more(linux, monkeypatch, machine):
    if machine == "without huge pages":
        monkeypatch.setattr(pages, "has_huge_pages", lambda: False)
    if machine == "with an old kernel":
        monkeypatch.setattr(pages, "_MADV_COLLAPSE", 9999)
    before = segments()
    samples = PackedList(np.full(301, n) for n in range(4500))
    assert all((sample == n).all() for n, sample in enumerate(samples))
    (held,) = (size for inode, size in segments().items() if inode not in before)
    assert pages.SMALL < samples.nbytes <= held < 1.01 * samples.nbytes
