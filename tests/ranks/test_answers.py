import numpy as np
import pandas as pd
import pytest
import torch

from partition import describe, gather, partition, value_counts
from support.data import assert_same, frame
from support.internals import FOR_GOOD, intercept
from support.ranks import failure, on_ranks

WORLDS = pytest.mark.parametrize("world", [1, 2, 4])


def gather_all(rank):
    for count, options in [(21, {}), (2, {}), (2, {"pad": False}), (21, {"rows": [20, 3, 11]})]:
        fold, data = partition(count, **options), frame(count)
        rows = sorted(options.get("rows", range(count)))
        for whole in (np.arange(count * 2.0).reshape(count, 2), torch.arange(count).bfloat16()):
            assert_same(gather(whole[list(fold)], fold), whole[rows])
        assert gather([f"r{n}" for n in fold], fold) == [f"r{n}" for n in rows]
        own = data.iloc[list(fold)].reset_index(drop=True)
        pd.testing.assert_frame_equal(gather(own, fold), data.iloc[rows])
    return len(gather(list(partition(21)), partition(21)))


@WORLDS
def test_gather_gives_each_row_once_in_source_order(world):
    assert on_ranks(world, gather_all) == [21] * world


def awkward(count):
    random = np.random.default_rng(0)
    columns = {
        "large": 1e9 + random.normal(size=count),
        "skewed": random.lognormal(0, 9, count) * random.choice([-1, 1], count),
        "ties": random.integers(-1, 2, count),
        "zeros": np.resize([0.0, -0.0], count),
        "holes": np.where(np.arange(count) % 3, np.nan, random.random(count)),
        "absent": np.full(count, np.nan),
        "masked": pd.array([None, *range(count - 1)], "Int64"),
    }
    return pd.DataFrame(columns).assign(text="x")


def describe_all(rank):
    for count, pad in [(1001, True), (2, True), (2, False), (1, True)]:
        data, fold = awkward(count), partition(count, pad=pad)
        expected = data.describe().astype(float)
        found = describe(data.iloc[list(fold)], fold)
        pd.testing.assert_frame_equal(found, expected, rtol=1e-12 if count > 2 else 1e-6, atol=0)
        values = data[["large", "skewed"]].to_numpy()
        for own in (values[list(fold)], torch.tensor(values[list(fold)])):
            assert_same(describe(own, fold).to_numpy(), found[["large", "skewed"]].to_numpy())
    return describe(list(partition(21)), partition(21))[0]["count"]


@WORLDS
def test_describe_equals_pandas_on_the_whole(world):
    assert on_ranks(world, describe_all) == [21] * world


def traffic_of_describe(rank):
    fold, sizes = partition(400_000), []

    def counted(send, channel, data, *rest):
        sizes.append(data.nbytes)
        return send(channel, data, *rest)

    intercept(FOR_GOOD, "channel send", counted)
    return describe(fold.indices, fold)[0]["50%"], sum(sizes)


def test_describe_never_collects_the_rows():
    for median, sent in on_ranks(2, traffic_of_describe):
        assert (median, sent < 100_000) == (199_999.5, True)


def count_all(rank):
    labels = np.array(["dog"] * 9 + ["cow", "cat"] * 5 + ["rare", None], object)
    fold = partition(21)
    words = value_counts(labels[list(fold)], fold)
    numbers = value_counts(torch.tensor(list(fold)) % 2, fold)
    return (
        list(words.items()),
        numbers.to_dict(),
        failure(gather, [0] * (len(fold) + (rank == 0)), fold),
    )


@WORLDS
def test_value_counts_is_one_vocabulary_and_a_wrong_length_raises_everywhere(world):
    for words, numbers, refusal in on_ranks(world, count_all):
        assert words == [("dog", 9), ("cat", 5), ("cow", 5), ("rare", 1)]
        assert numbers == {0: 11, 1: 10}
        assert "samples of the fold" in refusal
