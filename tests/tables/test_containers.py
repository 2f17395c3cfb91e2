import io
import pickle
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

from partition import PreloadedDataset, Table, partition
from support.data import frame
from support.internals import shrink
from support.ranks import on_ranks
from support.tables import content, plain
from support.trees import zipped

ARRAYS = {
    "x": np.arange(600, dtype="f4").reshape(100, 3, 2),
    "fortran": np.asfortranarray(np.arange(1200).reshape(100, 3, 4)),
    "y": np.arange(100, dtype=">i2"),
    "flag": np.arange(100) % 3 == 0,
    "tag": np.array([b"%d" % n for n in range(100)]),
}


def save_hdf5(path, compression=None, **arrays):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression=compression)


SAVERS = {
    "stored.npz": np.savez,
    "deflated.npz": np.savez_compressed,
    "plain.h5": save_hdf5,
    "chunked.hdf5": lambda path, **arrays: save_hdf5(path, "gzip", **arrays),
}


@pytest.mark.parametrize("batch_bytes", [64, 2000, 1 << 20])
@pytest.mark.parametrize("name", SAVERS)
def test_arrays_are_columns(tmp_path, monkeypatch, name, batch_bytes):
    shrink(monkeypatch, batch_bytes=batch_bytes)
    SAVERS[name](tmp_path / name, **ARRAYS)
    table = pickle.loads(pickle.dumps(Table(tmp_path / name)))
    for rows in (list(partition(100, rank=1, world_size=3)), [99, 0, 0], range(100)):
        taken = table.take(rows)
        for column, array in ARRAYS.items():
            assert list(map(plain, taken[column])) == array[rows].tolist()
    dataset = PreloadedDataset(tmp_path, columns=["x"])
    assert np.array_equal(dataset.column("x"), ARRAYS["x"][dataset.fold.indices])


@pytest.mark.parametrize("name", SAVERS)
def test_a_fold_is_read_without_the_whole_array(tmp_path, monkeypatch, name):
    shrink(monkeypatch, batch_bytes=1 << 18)
    SAVERS[name](tmp_path / name, x=np.zeros((8000, 512)))
    tracemalloc.start()
    taken = Table(tmp_path / name).take(range(0, 8000, 100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(taken) == 80
    assert peak < 8000 * 512 * 8 / 4


@pytest.mark.parametrize("name", SAVERS)
def test_faults_are_named(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path, x_train=np.arange(5), x_test=np.arange(2))
    with pytest.raises(ValueError, match=r"lengths.*columns="):
        Table(path)
    assert content(path, columns=["x_test"]) == {"x_test": [0, 1]}
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"{name} cannot be read.*truncated"):
        Table(path)


def test_an_npz_has_its_checksum_compared_and_runs_no_code(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=np.full(9000, 0x4142434445464748), names=np.array([None] * 9000))
    with pytest.raises(ValueError, match=r"'names'.*could run code"):
        Table(path)
    path.write_bytes(path.read_bytes().replace(b"HGFEDCBA", b"HGFEDCBB", 1))
    with pytest.raises(ValueError, match=r"a\.npz cannot be read.*CRC"):
        Table(path, columns=["x"]).take(range(20))


@pytest.mark.parametrize("name", SAVERS)
def test_the_fields_of_a_lone_structured_array_are_columns(tmp_path, name):
    SAVERS[name](tmp_path / name, a=np.array([([1, 2], 3)], [("x", "f4", 2), ("y", "u1")]))
    assert content(tmp_path / name) == {"x": [[1, 2]], "y": [3]}


def test_hdf5_groups_text_and_ragged_rows(tmp_path):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "a.h5"
    with h5py.File(path, "w", userblock_size=512) as file:
        file["data/train/text"] = ["é", ""]
        ragged = file.create_dataset("data/train/ids", (2,), h5py.vlen_dtype("i4"))
        ragged[0] = [1, 2, 3]
        layout = h5py.VirtualLayout((2,), "i4")
        layout[:] = h5py.VirtualSource(tmp_path / "gone.h5", "x", (2,))
        file.create_virtual_dataset("other/x", layout)
    assert content(path, record_path="data/train") == {"ids": [[1, 2, 3], []], "text": ["é", ""]}
    assert content(path, record_path="/data/train/text") == {"text": ["é", ""]}
    for record_path, message in [
        (None, "record_path='data'"),
        ("data", "record_path='data/train'"),
        ("data/test", "nothing under 'test', but 'train'"),
        ("other", "'x' lies in other files"),
    ]:
        with pytest.raises(ValueError, match=message):
            Table(path, record_path=record_path)


def test_hdf5_without_h5py_names_the_extra(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(RuntimeError, match=r"needs h5py.*`hdf5`"):
        Table(write(b"\x89HDF\r\n\x1a\n\0", "a.h5"))


def test_a_nested_pt(tmp_path):
    path, x = tmp_path / "a.pt", torch.arange(3)
    torch.save({"train": {"x": x, "y": -x}, "folds": [{"x": x[:1]}], "a/b": (x,)}, path)
    assert content(path, record_path="train") == {"x": [0, 1, 2], "y": [0, -1, -2]}
    assert content(path, record_path="folds/0") == {"x": [0]}
    assert content(path, record_path="a/b") == {"column_0": [0, 1, 2]}
    with pytest.raises(ValueError, match="record_path='train'"):
        Table(path)
    with pytest.raises(ValueError, match="nothing under 'test', but 'train'"):
        Table(path, record_path="test")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_that_holds_one_table_is_that_table(write, method):
    data = frame(50)
    data.to_feather(feather := io.BytesIO())
    for name, body in {
        "t.csv": data.to_csv(index=False),
        "d/t.jsonl": data.to_json(orient="records", lines=True, double_precision=15),
        "t.parquet": data.to_parquet(),
        "t.arrow": feather.getvalue(),
    }.items():
        members = {"README.md": b"about", "__MACOSX/._t.csv": b"\0", name: body}
        assert content(write(zipped(members, method), "a.zip")) == content(write(body, name))


def test_a_zip_of_several_tables_says_how_to_choose(write):
    pytest.importorskip("fsspec")
    path = write(zipped({"a.csv": "x,y\n1,2\n", "b.csv": "x,y\n3,4\n"}), "a.zip")
    with pytest.raises(ValueError, match=f"'zip://a.csv::{path}'"):
        Table(path)
    assert content(f"zip://b.csv::{path}") == {"x": [3], "y": [4]}
    assert content(f"zip://*.csv::{path}") == content(f"zip://::{path}")
    assert content(f"zip://*.csv::{path}") == {"x": [1, 3], "y": [2, 4]}


def _cooperate(rank, path):
    dataset = PreloadedDataset(path, cooperative=True)
    return {row: sample["n"] for row, sample in zip(dataset.fold, dataset, strict=True)}


def test_ranks_share_the_passes_over_a_zipped_table(write):
    text = "n,word\n" + "".join(f"{n},same\n" for n in range(3000))
    first, second = on_ranks(2, _cooperate, write(zipped({"t.csv": text}), "a.zip"))
    assert first | second == {n: n for n in range(3000)}
