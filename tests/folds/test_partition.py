import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partition import partition
from support.data import sampler_rows
from support.internals import shrink

counts, worlds = st.integers(0, 200), st.integers(1, 17)


def folds(count, world, **options):
    return [partition(count, rank=rank, world_size=world, **options) for rank in range(world)]


@settings(max_examples=300)
@given(counts, worlds, st.integers(-5, 2**40), st.integers(0, 99), st.booleans(), st.booleans())
def test_a_fold_is_what_distributed_sampler_yields(count, world, seed, epoch, shuffle, drop_last):
    options = {"seed": seed, "epoch": epoch, "shuffle": shuffle, "drop_last": drop_last}
    for rank, fold in enumerate(folds(count, world, **options)):
        assert list(fold) == sampler_rows(count, rank, world, **options)


def test_parity_holds_for_a_large_count():
    assert list(partition(300_001, rank=5, world_size=7)) == sampler_rows(300_001, 5, 7)


@given(counts, worlds, st.booleans())
def test_without_its_padding_every_row_is_dealt_once(count, world, pad):
    dealt = folds(count, world, pad=pad)
    assert sorted(row for f in dealt for row in f.indices[~f.is_padding]) == list(range(count))
    assert pad or sum(map(len, dealt)) == count


@given(st.lists(st.integers(0, 99), max_size=40), worlds, st.integers(0, 3))
def test_rows_are_dealt_as_the_sampler_deals_a_subset(rows, world, epoch):
    for rank, fold in enumerate(folds(100, world, rows=rows, epoch=epoch)):
        assert list(fold) == [rows[n] for n in sampler_rows(len(rows), rank, world, epoch)]
        assert fold.total == 100


def test_a_fold_cannot_be_changed_even_after_pickling():
    original = partition(["abc", "efg"], rank=1, world_size=2, seed=3, epoch=4)
    for fold in (original, pickle.loads(pickle.dumps(original))):
        assert (fold.total, fold.rank, fold.world_size, fold.seed, fold.epoch) == (2, 1, 2, 3, 4)
        assert fold == original
        assert np.asarray(fold).dtype == np.int64
        with pytest.raises(ValueError, match="read-only"):
            fold.indices[0] = 1
        with pytest.raises(AttributeError):
            fold.rank = 0


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (5, {"rank": 2, "world_size": 2}, ValueError, "Rank 2 is outside a world of size 2"),
        (5, {"rank": -1, "world_size": 2}, ValueError, "Rank -1 is outside"),
        (5, {"rank": 1}, ValueError, "Pass both"),
        (5, {"rank": 0, "world_size": 0}, ValueError, "at least 1"),
        (-1, {}, ValueError, "at least 0"),
        (2.5, {}, TypeError, "integer"),
        ("meta.csv", {}, TypeError, r"Table\(path\)"),
        (5, {"rows": [5]}, ValueError, "holds 5, but the data has 5 rows"),
        (5, {"rows": [True] * 5}, ValueError, "flatnonzero"),
        (5, {"stratify": [0, 1]}, ValueError, "one label for each of the 5"),
    ],
)
def test_bad_arguments_are_named(data, options, error, message):
    with pytest.raises(error, match=message):
        partition(data, **options)


def assert_stratified(labels, world, **options):
    dealt = folds(len(labels), world, stratify=labels, **options)
    labels = np.array(labels)
    assert len({len(fold) for fold in dealt}) == 1
    for label in set(labels):
        for held in ([f.indices for f in dealt], [f.indices[~f.is_padding] for f in dealt]):
            per_rank = [np.sum(labels[rows] == label) for rows in held]
            assert max(per_rank) - min(per_rank) <= 1
    real = [row for fold in dealt for row in fold.indices[~fold.is_padding]]
    dropped = len(labels) % world if options.get("drop_last") else 0
    assert len(set(real)) == len(real) == len(labels) - dropped


@given(st.lists(st.sampled_from("aaaabbcde"), min_size=1, max_size=90), worlds, st.booleans())
def test_stratified_folds_spread_every_class(labels, world, drop_last):
    assert_stratified(labels, world, drop_last=drop_last)


def test_many_small_classes_and_one_with_fewer_rows_than_ranks():
    assert_stratified(np.repeat(np.arange(100), 9), 8)
    assert_stratified([0] * 50 + [1] * 3, 8, epoch=3)


def test_a_stratified_fold_does_not_train_one_class_at_a_time():
    labels = np.repeat([0, 1], 500)
    fold = partition(1000, rank=0, world_size=2, stratify=labels)
    assert 30 < labels[fold.indices[:100]].sum() < 70


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"pad": False}])
@pytest.mark.parametrize("count", [2, 50, 301])
def test_working_in_chunks_changes_no_fold(monkeypatch, count, options):
    labels = np.array([None, "b", "a", "a", "c", "a", "b"] * 50, object)[:count]
    chosen = range(count - 1, 0, -2)

    def folds(rows):
        return [
            list(partition(count, rank=r, world_size=4, rows=rows, stratify=labels, **options))
            for r in range(4)
        ]

    whole = folds(list(chosen))
    shrink(monkeypatch, order_chunk=7)
    assert folds(chosen) == whole
