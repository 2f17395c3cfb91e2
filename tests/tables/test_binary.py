import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import feather

from partition import Table, partition
from support.data import frame
from support.internals import shrink
from support.tables import content


@pytest.fixture
def parquet(tmp_path):
    def parquet(name, columns, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, **options)
        return path

    return parquet


def write_stream(data, path):
    table = pa.table(data)
    with pa.ipc.new_stream(str(path), table.schema) as stream:
        stream.write_table(table, max_chunksize=30)


WRITERS = {
    "a.parquet": lambda data, path: data.to_parquet(path, row_group_size=37),
    "a.FEATHER": lambda data, path: feather.write_feather(data, path, chunksize=41),
    "raw.arrow": lambda data, path: feather.write_feather(data, path, "uncompressed"),
    "stream.arrow": write_stream,
    "misnamed.csv": lambda data, path: data.to_parquet(path),
    "a.csv": lambda data, path: data.to_csv(path, index=False),
    "a.jsonl": lambda data, path: data.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_take_keeps_order_and_repeats_and_indexes_by_row(tmp_path, monkeypatch, name):
    shrink(monkeypatch, batch_bytes=256)
    data = frame(200)
    WRITERS[name](data, tmp_path / name)
    table, fold = (
        Table(tmp_path / name, columns=["name", "a"]),
        partition(200, rank=1, world_size=3),
    )
    for rows in (fold, [199, 0, 0, 50]):
        pd.testing.assert_frame_equal(table.take(rows), data.iloc[list(rows)][["name", "a"]])


def test_lists_are_arrays_binary_is_bytes_and_structs_are_dicts(parquet):
    columns = {"l": [[1, 2], []], "b": [b"\0\xff", b""], "s": [{"x": 1, "y": "a"}, None]}
    path = parquet("a.parquet", columns | {"d": pa.array(["u", "v"]).dictionary_encode()})
    assert content(path) == columns | {"d": ["u", "v"]}
    assert isinstance(Table(path).take([0])["l"][0], np.ndarray)


def test_an_integer_column_has_one_type_whoever_holds_its_null(parquet):
    for statistics in (True, False):
        path = parquet("a.parquet", {"n": [2**60 + 1, None]}, write_statistics=statistics)
        assert Table(path).take([0])["n"].dtype == Table(path).take([1])["n"].dtype == "Int64"
        assert content(path)["n"] == [2**60 + 1, None]


def test_a_folder_is_sorted_by_path_with_hive_columns_and_without_markers(parquet, write, tmp_path):
    second = parquet("t/year=2024/split=b/0.parquet", {"x": [3.5], "extra": ["e"]})
    first = parquet("t/year=2023/split=a%20z/0.parquet", {"x": pa.array([1, 2], pa.int32())})
    for marker in ("_SUCCESS", "README.md", ".0.parquet.crc", "_tmp/1.parquet"):
        write("x", f"t/{marker}")
    expected = {"x": [1, 2, 3.5], "extra": [None, None, "e"], "year": [2023, 2023, 2024]}
    expected["split"] = ["a z", "a z", "b"]
    assert content(tmp_path / "t") == content(tmp_path / "t/**/*.parquet") == expected
    assert content([second, first])["x"] == [3.5, 1, 2]


def test_a_conflict_names_both_files(parquet, tmp_path):
    parquet("t/one.parquet", {"x": [1]})
    parquet("t/two.parquet", {"x": ["a"]})
    with pytest.raises(ValueError, match=r"one\.parquet.*two\.parquet"):
        content(tmp_path / "t")


def test_row_groups_without_a_wanted_row_are_not_read(parquet):
    path = parquet("a.parquet", {"x": np.arange(3000.0)}, row_group_size=1000)
    chunk = pq.read_metadata(path).row_group(1).column(0)
    with open(path, "r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
    assert Table(path).take([2999, 0])["x"].tolist() == [2999, 0]
    with pytest.raises(ValueError, match=r"a\.parquet cannot be read"):
        Table(path).take([1500])


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=np.float32).reshape(4, 3, 2),
        np.asfortranarray(np.arange(12).reshape(4, 3)),
        np.arange(4, dtype=">i4"),
        np.array(["a", "é", "", "long"]),
        np.array([[True], [False], [True], [True]]),
    ],
)
def test_npy(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    assert content(tmp_path / "a.npy") == {"column_0": array.tolist()}


def test_the_fields_of_a_structured_array_are_columns(tmp_path):
    np.save(tmp_path / "a.npy", np.array([([1, 2], 3)], [("x", "f4", 2), ("y", "u1")]))
    assert content(tmp_path / "a.npy") == {"x": [[1, 2]], "y": [3]}


def test_pt(tmp_path):
    x, y, path = torch.arange(6.0).reshape(3, 2), torch.tensor([7, 8, 9]), tmp_path / "a.pt"
    for held, expected in [
        (x.bfloat16(), {"column_0": x.tolist()}),
        ((x, y), {"column_0": x.tolist(), "column_1": [7, 8, 9]}),
        ({"x": x.requires_grad_(), "y": y}, {"x": x.tolist(), "y": [7, 8, 9]}),
    ]:
        torch.save(held, path)
        assert content(path) == expected
    torch.save({"x": x, "mean": torch.zeros(2)}, path)
    with pytest.raises(ValueError, match="columns="):
        Table(path)
    assert content(path, columns=["x"]) == {"x": x.tolist()}


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_data_file_never_runs_code(tmp_path):
    payload = MakesFolder(tmp_path / "ran")
    np.save(tmp_path / "a.npy", np.array([payload]), allow_pickle=True)
    torch.save({"x": payload}, tmp_path / "a.pt")
    for name in ("a.npy", "a.pt"):
        with pytest.raises(ValueError, match="could run code"):
            Table(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.parquet", "a.FEATHER", "stream.arrow"])
def test_the_columns_of_a_wide_file_stay_on_their_rows(tmp_path, monkeypatch, name):
    shrink(monkeypatch, batch_bytes=256)
    data = pd.DataFrame(np.arange(100 * 50).reshape(100, -1)).add_prefix("c")
    data.insert(20, "text", [f"row {n}" for n in range(100)])
    WRITERS[name](data, tmp_path / name)
    rows = [99, *range(0, 90, 3)]
    pd.testing.assert_frame_equal(Table(tmp_path / name).take(rows), data.iloc[rows])


def test_pages_that_end_near_the_end_of_the_read_buffer(tmp_path):
    random = np.random.default_rng(0)
    for size in range(15_000, 45_000, 2_500):
        frame = pd.DataFrame(random.integers(1 << 60, size=(size + 15_000, 4)), columns=[*"abcd"])
        frame.to_parquet(path := tmp_path / f"{size}.parquet", row_group_size=size)
        assert np.array_equal(Table(path).take(np.arange(len(frame))), frame)


@pytest.mark.parametrize("shape", [[2, 3], [None, 3]])
def test_a_hugging_face_array_keeps_its_shape(tmp_path, shape):
    pytest.importorskip("h5py")
    from support.old_defaults import write_shaped

    values = np.arange(24, dtype=np.int32).reshape(4, 2, 3)
    write_shaped(tmp_path / "a.arrow", values.tolist(), shape)
    found = Table(tmp_path / "a.arrow").take(range(4))["v"]
    np.testing.assert_array_equal(np.stack(found.tolist()), values, strict=True)


def test_the_fields_of_an_npz_keep_names_that_are_not_latin(tmp_path):
    with pytest.warns(UserWarning, match="format 3.0"):
        np.savez(tmp_path / "a.npz", a=np.array([(1, 2)], [("温度", "i4"), ("é", "i4")]))
    assert content(tmp_path / "a.npz") == {"温度": [1], "é": [2]}


def test_hdf5_text_of_a_fixed_length_is_text_if_it_is_utf8(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"] = np.array(["é".encode(), b""], h5py.string_dtype("utf-8", 4))
        file["code"] = np.array([b"ab", b"c"])
    assert content(tmp_path / "a.h5") == {"code": [b"ab", b"c"], "text": ["é", ""]}
