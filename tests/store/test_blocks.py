"""What is stored raw, and that every fast path equals the slow one."""

import datetime
import io
import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from PIL import Image, ImageSequence
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from partition import FoldLoader, PackedList, PreloadedDataset, Table, partition
from support.data import assert_same
from support.internals import forbid, shrink
from support.samples import KINDS, Encoded, Pair, Record


def in_order(source, load=None, **options):
    return PreloadedDataset(source, load, fold=partition(len(source), shuffle=False), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_comes_back_as_its_type_and_is_not_pickled(kind):
    samples = list(map(KINDS[kind], range(100)))
    packed = PackedList(samples)
    for found in (
        list(packed),
        [packed[n] for n in range(100)],
        list(pickle.loads(pickle.dumps(packed))),
    ):
        assert_same(found, samples)
    assert not packed._store.needs_decoding


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"ragged", "nullable"}))
def test_it_keeps_the_one_call_gather(monkeypatch, kind):
    samples = list(map(KINDS[kind], range(20)))
    dataset = in_order(samples)
    if "dataclass" in kind:  # which default_collate refuses
        columns = [default_collate([(s.x, s.y) for s in samples[n : n + 8]]) for n in (0, 8, 16)]
        expected = [type(samples[0])(x, list(y) if isinstance(y, tuple) else y) for x, y in columns]
    else:
        expected = [default_collate(samples[n : n + 8]) for n in (0, 8, 16)]
    assert_same(list(FoldLoader(dataset.with_transform(lambda sample: sample), 8)), expected)
    forbid(monkeypatch, "making arrays of samples")
    assert_same(list(FoldLoader(dataset, 8)), expected)


def test_lists_of_tokens_take_as_few_bytes_as_their_values_need():
    samples = [list(range(40_000 + n % 100))[-(n % 200 + 1) :] for n in range(300)]
    assert PackedList(samples).nbytes < 2.1 * sum(map(len, samples))
    growing = [[n**3, -n] for n in range(3000)]
    assert list(PackedList(growing)) == growing


def test_a_real_tokenizers_output_keeps_its_methods():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.BertTokenizer(
        vocab={w: n for n, w in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "b"])}
    )
    samples = [tokenizer("a b " * n) for n in range(1, 5)]
    dataset = in_order(samples)
    assert (type(dataset[2]), dict(dataset[2]), dataset[2].word_ids()) == (
        type(samples[2]),
        dict(samples[2]),
        samples[2].word_ids(),
    )
    (batch,) = FoldLoader(
        dataset, 4, pad={"input_ids": 3, "token_type_ids": 0, "attention_mask": 0}
    )
    assert type(batch) is type(samples[0])
    assert_same(batch["input_ids"], tokenizer.pad(samples, return_tensors="pt")["input_ids"])


@dataclass
class Cached:
    x: int

    def __getstate__(self):
        return {"x": self.x + 1}


class Tagged(list):
    pass


def test_a_class_with_ways_of_its_own_is_pickled():
    record = Record(1, 2)
    record.extra = 3
    first, second, third = PackedList([Cached(1), Tagged([1]), record])
    assert (first.x, type(second), third.extra) == (2, Tagged, 3)


DTYPES = st.sampled_from(["?", "u1", "i2", ">i4", "i8", "u8", "f2", "f4", "f8", "c8"])
shaped = npst.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)


leaf = st.one_of(
    st.sampled_from(
        [st.integers(), st.integers(0, 9), st.floats(), st.booleans(), st.text(), st.binary()]
    ),
    st.sampled_from(
        [
            st.integers(0, 9) | st.none(),
            st.text(max_size=2) | st.none(),
            st.integers(0, 9) | st.floats(0, 1),
        ]
    ),
    st.sampled_from(
        [
            st.lists(st.integers(-(2**40), 300), max_size=3),
            st.lists(st.floats(), min_size=2, max_size=2),
        ]
    ),
    st.builds(npst.arrays, DTYPES, shaped),
    st.builds(npst.arrays, DTYPES, st.just(npst.array_shapes(min_dims=2, max_dims=2, max_side=3))),
    st.builds(lambda dtype: npst.from_dtype(np.dtype(dtype)), DTYPES),
    st.just(st.integers(0, 3).map(lambda n: torch.arange(n).bfloat16())),
)
structure = st.recursive(
    leaf,
    lambda inner: st.builds(
        lambda build, x, y: st.builds(build, x, y),
        st.sampled_from(
            [
                Pair,
                Record,
                lambda *v: v,
                lambda *v: list(v),
                lambda x, y: {"a": x, 1: y},
                lambda x, y: Encoded({"a": x, "b": y}),
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=4,
)


def outcome(function):
    try:
        return function()
    except (TypeError, RuntimeError, ValueError, OverflowError):
        return "refused"


@settings(max_examples=250)
@example([None], None)
@example([[[], [0.0, 0.0]]], 1)
@example([["", 0], [None, 0]], None)
@given(
    structure.flatmap(lambda one: st.lists(one, min_size=1, max_size=9)), st.sampled_from([None, 1])
)
def test_gathered_batches_equal_collated_samples(samples, pad):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, encoded_bytes=100)
        dataset = in_order(range(len(samples)), samples.__getitem__)
    assert_same(list(dataset), samples)
    parts = [samples[n : n + 3] for n in range(0, len(samples), 3)]
    if "None" in repr(samples) and "'" in repr(samples):
        return  # a batch of missing text alone cannot be told from one of missing numbers
    if all(sample is None for sample in samples):
        with pytest.raises(TypeError, match="Every sample is None"):
            list(FoldLoader(dataset, 3, pad=pad))
        return
    found = outcome(lambda: list(FoldLoader(dataset, 3, pad=pad)))
    one_by_one = dataset.with_transform(lambda sample: sample)
    assert_same(found, outcome(lambda: list(FoldLoader(one_by_one, 3, pad=pad))))
    stock = outcome(lambda: list(map(default_collate, parts)))
    if pad is None and not isinstance(stock, str):
        assert_same(found, stock)


@settings(max_examples=60)
@given(
    npst.arrays(DTYPES, npst.array_shapes(max_dims=3, min_side=0)),
    st.sampled_from(["array", "masked", "fortran", "tensor"]),
)
def test_an_array_source_equals_its_rows(array, kind):
    native = array.astype(array.dtype.newbyteorder("="))
    source = {
        "array": array,
        "masked": np.ma.array(array),
        "fortran": np.asfortranarray(array),
        "tensor": torch.from_numpy(native),
    }[kind]
    dataset = PreloadedDataset(source)
    assert_same(list(dataset), list(PackedList(source[row] for row in dataset.fold)))
    if kind != "masked":
        assert_same(list(dataset), [source[row] for row in dataset.fold])


CELLS = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint8(): st.integers(0, 255),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.bool_(): st.booleans(),
    pa.string(): st.text(max_size=3),
    pa.binary(): st.binary(max_size=3),
    pa.list_(pa.int32()): st.lists(st.integers(0, 9), max_size=2),
    pa.list_(pa.float64(), 2): st.lists(st.floats(0, 1), min_size=2, max_size=2),
    pa.date32(): st.dates(),
}


def plain(value):
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return None if value is pd.NA or value is pd.NaT or value != value else value


@settings(max_examples=60)
@given(st.data())
def test_tables_frames_and_columns_equal_arrows_own_rows(tmp_path_factory, data):
    count, columns = data.draw(st.integers(1, 12)), {}
    for name in "abc":
        kind = data.draw(st.sampled_from(list(CELLS)))
        cell = CELLS[kind] | st.none() if data.draw(st.booleans()) else CELLS[kind]
        columns[name] = pa.array(data.draw(st.lists(cell, min_size=count, max_size=count)), kind)
    table, path = pa.table(columns), tmp_path_factory.mktemp("table") / "a.arrow"
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table, 5)
    fold = partition(count, rows=data.draw(st.lists(st.integers(0, count - 1), min_size=1)))
    expected = table.take(fold.indices).to_pylist()
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, bucket_bytes=100)
        for source in (path, Table(path).take(range(count))):
            fast, slow = (PreloadedDataset(source, load, fold=fold) for load in (None, dict))
            assert_same(list(fast), list(slow))
            assert [{key: plain(held) for key, held in row.items()} for row in fast] == expected
            for name in "abc":
                assert list(map(plain, fast.column(name))) == [row[name] for row in expected]


def test_a_column_of_large_integers_is_exact():
    for values in ([2**63 + 1, 2**62 + 1, 7], [2**63 + 1, -1], [2**53 + 1, 0.5], [2**70, 1]):
        assert in_order([{"h": value} for value in values]).column("h").tolist() == values
    arrays = [{"h": np.array([2**53 + 1])}, {"h": np.array([0.5])}]
    assert [value.tolist() for value in in_order(arrays).column("h")] == [[2**53 + 1], [0.5]]


def test_any_column_of_a_frame_keeps_its_own_values():
    day = pd.Timestamp("2020-01-02")
    assert in_order(pd.DataFrame([[1, 2]], columns=[0, "0"]))[0] == {0: 1, "0": 2}
    assert in_order(pd.DataFrame([[1, 2]], columns=[0, "0"]), columns=["0"])[0] == {"0": 2}
    assert in_order(pd.DataFrame([[1, 2]], columns=[day, "a"]), columns=[day])[0] == {day: 1}
    assert list(in_order(pd.get_dummies(list("ab"), sparse=True))) == [
        {"a": True, "b": False},
        {"a": False, "b": True},
    ]
    assert list(in_order(pd.DataFrame({"v": np.arange(2).astype(">f4")}))) == [{"v": 0}, {"v": 1}]
    assert in_order(pd.DataFrame({"v": pd.Series(["a\udc80"], dtype=object)}))[0] == {
        "v": "a\udc80"
    }
    holed = pd.DataFrame({"a": pd.array([None], "Int64"), "b": [2.0], "d": [day]})
    for more in ({}, {"d": "d"}):
        assert_same(
            in_order(holed, columns={"x": ["a", "b"], **more})[0]["x"], np.array([np.nan, 2])
        )


def test_a_missing_integer_is_batched_as_nan_unless_floats_would_round(write):
    dataset = PreloadedDataset(write("id,y\n7,0\n,1\n8,0\n9,1\n"), fold=partition(4, shuffle=False))
    holed, whole = FoldLoader(dataset, 2)
    assert_same(holed["id"], torch.tensor([7, np.nan], dtype=torch.float64))
    assert_same(whole["id"], torch.tensor([8, 9]))
    large = write(f"id,y\n{2**53 + 1},0.5\n,1\n", "large.csv")
    with pytest.raises(ValueError, match=f"'id' holds {2**53 + 1}.*round"):
        list(FoldLoader(PreloadedDataset(large), 2))
    for source in (large, [{"id": 2**53 + 1, "y": 0.5}]):
        with pytest.raises((ValueError, RuntimeError), match=f"holds {2**53 + 1}.*round"):
            PreloadedDataset(source, columns={"x": ["id", "y"]})


def test_a_column_that_cannot_be_batched_is_named(tmp_path):
    pq.write_table(pa.table({"at": [datetime.datetime(2020, 1, 1)] * 2}), tmp_path / "a.parquet")
    with pytest.raises(
        TypeError, match=r"field 'at' holds datetime objects.*transform=.*load=.*columns="
    ):
        list(FoldLoader(PreloadedDataset(tmp_path / "a.parquet"), 2))


def test_json_records_keep_their_keys_and_can_be_batched(write):
    path = write(
        '{"t": ["a", "b"], "m": [{"x": 3}, {"y": 2.5}], "ids": [1]}\n'
        '{"t": ["c", "d"], "ids": [2, 3]}\n',
        "a.jsonl",
    )
    fold = partition(2, shuffle=False)
    for raw in (False, True):
        seen = []
        PreloadedDataset(Table(path, raw=raw), seen.append, fold=fold, freeze=True)
        assert repr(list(seen[0]["m"])) == "[{'x': 3}, {'y': 2.5}]"
        assert (isinstance(seen[1]["ids"], np.ndarray), "m" in seen[1]) == (not raw, not raw)
        (batch,) = FoldLoader(
            PreloadedDataset(Table(path, raw=raw), fold=fold, columns=["t", "ids"]), 2, pad=0
        )
        assert_same(
            batch,
            {"t": default_collate([["a", "b"], ["c", "d"]]), "ids": torch.tensor([[1, 0], [2, 3]])},
        )
    with pytest.raises(RuntimeError, match="key 'm' in only some samples"):
        list(FoldLoader(PreloadedDataset(Table(path, raw=True), fold=fold), 2, pad=0))


@pytest.mark.parametrize("name", ["TIFF", "GIF"])
def test_an_image_keeps_all_its_pages(name):
    def pages(image):
        return [page.convert("L").tobytes() for page in ImageSequence.Iterator(image)]

    first, second = (Image.new("L", (3, 2), shade) for shade in (10, 200))
    first.save(file := io.BytesIO(), name, save_all=True, append_images=[second])
    direct, inside = PackedList([Image.open(file), Tagged([Image.open(file)])])
    again = pickle.loads(pickle.dumps(direct))
    assert pages(direct) == pages(inside[0]) == pages(again) == [first.tobytes(), second.tobytes()]


def test_an_image_whose_file_is_closed_keeps_the_page_that_was_loaded(tmp_path):
    first, second = (Image.new("L", (3, 2), shade) for shade in (10, 200))
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    with Image.open(tmp_path / "a.tif") as image:
        assert image.n_frames == 2
        image.load()
    assert PackedList([image])[0].tobytes() == first.tobytes()


def channels_last(samples):
    return default_collate(samples).contiguous(memory_format=torch.channels_last)


def test_a_batch_from_a_worker_keeps_its_strides():
    dataset = PreloadedDataset(torch.rand(4, 3, 2, 2))
    (batch,) = FoldLoader(dataset, 4, num_workers=1, collate_fn=channels_last, timeout=60)
    assert batch.stride() == channels_last(list(dataset)).stride()


def test_a_transform_that_changes_its_sample_changes_no_other():
    def spoil(sample):
        for member in sample:
            member += 1
        return sample

    samples = [(torch.full((3,), n), np.full((2, 2), n)) for n in range(6)]
    dataset, order = PreloadedDataset(samples, shared=True, transform=spoil), [4, 4, 0, 4, 1, 0]
    expected = default_collate([(samples[n][0] + 1, samples[n][1] + 1) for n in order])
    for _ in range(2):
        assert_same(next(iter(FoldLoader(dataset, 6, sampler=order))), expected)


@pytest.mark.parametrize("name", ["transform", "collate_fn", "batch_transform"])
def test_a_stop_iteration_of_the_users_never_shortens_a_pass(name):
    def exhausted(value):
        return next(iter(()))

    options = {name: exhausted}
    dataset = PreloadedDataset(range(6), shared=True, transform=options.pop("transform", None))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(FoldLoader(dataset, 2, sampler=range(6), **options))


@pytest.mark.parametrize("threads", [None, 2])  # whose first blocks have one row, and so one shape
def test_token_tensors_take_as_few_bytes_as_their_values_need(threads):
    samples = [torch.arange(50_000, 50_100 + n % 90) for n in range(1057)]
    dataset = in_order(samples, lambda sample: sample, threads=threads)
    assert dataset.nbytes < 2.1 * sum(map(len, samples))
    assert_same(list(dataset), samples)


EDGES = [
    sign * 2**bits + step for bits in (7, 8, 15, 16, 31, 32) for sign in (1, -1) for step in (-1, 0)
]


@settings(max_examples=120)
@given(
    st.lists(st.lists(st.sampled_from([0, 1, *EDGES]), max_size=3), min_size=1, max_size=6),
    st.sampled_from([torch.int64, torch.int32]),
    st.sampled_from([0, -100]),
)
def test_integers_at_the_edge_of_a_narrower_type_come_back_whole(runs, dtype, pad):
    samples = [torch.tensor(run, dtype=torch.int64).to(dtype) for run in runs for _ in range(20)]
    dataset = in_order(samples)
    assert_same(list(dataset), samples)
    assert_same(list(FoldLoader(dataset, 20)), [torch.stack([s] * 20) for s in samples[::20]])
    parts = [samples[start : start + 25] for start in range(0, len(samples), 25)]
    expected = [pad_sequence(part, True, pad) for part in parts]
    assert_same(list(FoldLoader(dataset, 25, pad=pad)), expected)
