import os
import shutil
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from partition import FoldLoader, PreloadedDataset, Table, partition
from support.data import assert_same, frame, ids, ragged, sampler_rows
from support.internals import forbid
from support.ranks import on_ranks

FIXTURES = Path(__file__).parent / "fixtures"


def logged(row):
    with open(os.environ["LOAD_LOG"], "a") as log:
        log.write(f"{row['id']}\n")
    return ragged(row["id"]) | {"pad": np.zeros(20_000, np.uint8)}


def calls():
    """Return for how many rows `logged` has run since this was last asked."""
    log = Path(os.environ["LOAD_LOG"])
    count = len(set(log.read_text().split())) if log.exists() else 0
    log.unlink(missing_ok=True)
    return count


@pytest.fixture
def meta(tmp_path, monkeypatch):
    monkeypatch.setenv("LOAD_LOG", str(tmp_path / "log"))
    frame(60).to_csv(tmp_path / "meta.csv", index=False)
    return tmp_path / "meta.csv"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def test_a_restart_neither_loads_nor_parses(meta, cache, monkeypatch):
    cold = PreloadedDataset(meta, logged, cache=cache)
    assert calls() == 60
    forbid(monkeypatch, "indexing text")
    warm = PreloadedDataset(meta, logged, cache=cache, transform=lambda sample: sample)
    assert (calls(), warm.fold) == (0, cold.fold)
    assert_same(list(warm), list(cold))


def test_an_entry_is_used_only_if_nothing_has_changed(meta, cache):
    def built(source=meta, load=logged, **options):
        dataset = PreloadedDataset(source, load, cache=cache, **options)
        assert dataset.column("id").tolist() == list(dataset.fold)
        return calls()

    assert [built(), built()] == [60, 0]
    assert built(columns=["id"]) == 60
    assert built(Table(meta, dtype={"a": "float32"})) == 60
    assert built(load=lambda row: logged(row)) == 60
    assert [built(fold=partition(60, seed=1)) for _ in range(2)] == [60, 0]
    assert built(fold=partition(60, rank=1, world_size=2), freeze=True) == 30
    assert built(shared=True) == 60
    assert [built(cache_key=key) for key in "aab"] == [60, 0, 60]
    assert [built(frame(n)) for n in (9, 9, 10)] == [9, 0, 10]
    frame(60).assign(a=1.5).to_csv(meta, index=False)
    assert built() == 60


def test_what_cannot_be_watched_needs_a_key(cache):
    lock, opaque = threading.Lock(), TensorDataset(torch.arange(3))
    for source, load, what in (
        (range(3), lambda n: lock.locked(), "load"),
        (opaque, None, "source"),
    ):
        with pytest.raises(ValueError, match=f"when {what} changes.*cache_key="):
            PreloadedDataset(source, load, cache=cache)
        assert len(PreloadedDataset(source, load, cache=cache, cache_key="v1")) == 3


def flip(offset):
    def damage(data):
        data[offset] ^= 1

    return damage


def swap(data):
    data[4096:4104], data[4104:4112] = data[4104:4112], data[4096:4104]


DAMAGE = [
    *map(flip, (0, 8, 17, 40, 2000, 4096, 700_000, -300, -1)),
    swap,
    lambda data: data.clear(),
    lambda data: data.__delitem__(slice(-1, None)),
    lambda data: data.__delitem__(slice(5000, None)),
    lambda data: data.extend(b"x"),
]


@pytest.mark.parametrize("damage", DAMAGE, ids=range(len(DAMAGE)))
def test_a_damaged_entry_is_rebuilt_with_a_warning(meta, cache, damage):
    expected = list(PreloadedDataset(meta, logged, cache=cache))
    calls()
    (entry,) = cache.iterdir()
    data = bytearray(entry.read_bytes())
    damage(data)
    entry.write_bytes(data)
    with pytest.warns(UserWarning, match=f"{entry.name}.*rebuilt"):
        assert_same(list(PreloadedDataset(meta, logged, cache=cache)), expected)
    assert calls() == 60
    PreloadedDataset(meta, logged, cache=cache)
    assert calls() == 0


def test_an_entry_under_anothers_name_is_not_served(cache):
    for source in ([1], [2]):
        PreloadedDataset(source, cache=cache)
    one, other = cache.iterdir()
    one.rename(cache / "x"), other.rename(one), (cache / "x").rename(other)
    with pytest.warns(UserWarning, match="other data"):
        assert list(PreloadedDataset([1], cache=cache)) == [1]


def test_entries_are_private_and_anothers_are_refused(cache, monkeypatch):
    PreloadedDataset([1], cache=cache)
    (entry,) = cache.iterdir()
    assert entry.stat().st_mode & 0o777 == 0o600
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
        with pytest.raises(PermissionError, match="another user"):
            PreloadedDataset([1], cache=cache)
    entry.chmod(0o666)
    with pytest.raises(PermissionError, match="can be changed"):
        PreloadedDataset([1], cache=cache)


def test_a_failed_load_leaves_nothing(cache):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        PreloadedDataset(range(50), lambda n: 1 / n, cache=cache)
    assert not list(cache.iterdir())


def one_job(rank, cache):
    return list(PreloadedDataset(range(300), ragged, cache=cache).column("id"))


def test_jobs_may_share_a_folder(cache):
    assert on_ranks(3, one_job, cache, group=False) == [list(range(300))] * 3
    assert len(list(cache.iterdir())) == 1


def two_epochs(rank, meta, cache, options):
    os.environ["LOAD_LOG"] = f"{meta}.{rank}"
    dataset = PreloadedDataset(meta, logged, cache=cache, freeze=True, **options)
    loader = FoldLoader(dataset, 8, exchange=1.0, collate_fn=lambda s: [one["id"] for one in s])
    epochs = [loader.set_epoch(epoch) or ids(loader) for epoch in range(3)]
    assert epochs == [sampler_rows(60, rank, 3, epoch) for epoch in range(3)]
    return calls()


@pytest.mark.parametrize("options", [{}, {"shared": True}, {"cooperative": True}])
def test_the_cache_combines_with_the_other_modes(meta, cache, options):
    assert on_ranks(3, two_epochs, meta, cache, options) == [20] * 3
    assert on_ranks(3, two_epochs, meta, cache, options) == [0] * 3
    entries = list(cache.iterdir())
    assert len(entries) == (1 if "shared" in options else 3)
    entries[0].unlink()
    assert sum(on_ranks(3, two_epochs, meta, cache, options)) == (60 if options else 20)


def every_kind(n):
    return {
        "numbers": (n, n / 2, n % 2 == 0, np.float32(n), None),
        "fixed": np.arange(4, dtype=np.int16) + n,
        "ragged": torch.full((n, 2), n, dtype=torch.bfloat16),
        "text": "é" * n,
        "bytes": bytes(n),
        "pickled": [n, {n}],
        "image": Image.new("RGB", (2, 1 + n), (n, 0, 9)),
        "large": np.arange(70_000 * (n == 5), dtype=np.int64) % 7,  # spans a checksum tile
    }


def test_a_version_1_entry_opens_whole(cache):
    shutil.unpack_archive(FIXTURES / "cache-v1.zip", cache)
    (entry,) = cache.iterdir()
    entry.chmod(0o600)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dataset = PreloadedDataset(list(range(6)), every_kind, cache=cache, cache_key="fixture")
    assert len(list(cache.glob("*.trusted"))) == 1
    assert_same(list(dataset), list(map(every_kind, range(6))))
