"""seed=, weights= and max_tokens=, over folds and whole datasets."""

import json
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset

from partition import FoldLoader, PreloadedDataset, partition
from partition._order.sharding import Sharding
from partition._order.state import LoaderState
from partition._order.tokens import TokenBudget, TokenSchedule
from support.data import Own, ids, sampler_rows
from support.loaders import assert_resumes
from support.ranks import failure, on_machines, on_ranks
from support.samples import tokens

COUNT = 101
MODES = {
    "fixed": ({}, {}),
    "exchange": ({}, {"exchange": 1.0}),
    "partial": ({}, {"exchange": 0.3}),
    "shared": ({"shared": True}, {}),
    "job": ({"shared": "job"}, {}),
}
ORDERS = {
    "seed": {"batch_size": 4, "shuffle": True, "seed": 7},
    "weights": {"batch_size": 4, "weights": "weight", "seed": 7},
    "tokens": {"max_tokens": 60},
    "both": {"max_tokens": 60, "weights": "weight"},
}


def weighed(row):
    return tokens(row) | {"weight": row % 3}


def build(mode, order, **changes):
    dataset = PreloadedDataset(range(COUNT), weighed, **MODES[mode][0])
    return FoldLoader(dataset, pad=-1, **MODES[mode][1], **ORDERS[order] | changes)


def whole_runs(rank):
    on_machines(rank, (0, 1, 1))
    found = {}
    for mode in MODES:
        for order in ORDERS:
            make = partial(build, mode, order)
            # A loaded state keeps its own seed.
            steps, states = assert_resumes(make, build_later=partial(make, seed=None))
            length = len(make())
            assert len(steps) == 3 * length
            for _, batch, _ in steps:
                assert (batch["ids"][:, 0] == batch["id"]).all()
                assert "max_tokens" not in ORDERS[order] or batch["ids"].numel() <= 60
            rows = [[b["id"].tolist() for e, b, _ in steps if e == epoch] for epoch in range(3)]
            found[mode, order] = rows, states[length + 1]
    return found


@pytest.fixture(scope="module")
def three_ranks():
    return on_ranks(3, whole_runs, timeout=280)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("mode", MODES)
def test_all_ranks_take_equal_steps_over_the_right_rows(three_ranks, mode, order):
    runs, states = zip(*(found[mode, order] for found in three_ranks), strict=True)
    assert len(set(states)) == len({len(batches) for epochs in runs for batches in epochs}) == 1
    assert all(epochs[0] != epochs[1] != epochs[2] for epochs in runs)
    for epoch in range(3):
        each = [ids(epochs[epoch]) for epochs in runs]
        rows = Counter(row for own in each for row in own)
        if order == "seed" and mode in ("exchange", "shared", "job"):
            assert each == [sampler_rows(COUNT, rank, 3, epoch, seed=7) for rank in range(3)]
        if order in ("seed", "tokens"):
            assert (set(rows), rows.total()) == (set(range(COUNT)), COUNT + (order == "seed"))
        else:
            assert (all(row % 3 for row in rows), rows.total()) == (
                True,
                COUNT + (order == "weights"),
            )
        if mode == "fixed":
            assert all(
                set(own) <= set(sampler_rows(COUNT, rank, 3)) for rank, own in enumerate(each)
            )
    assert [found["job", order][0] for found in three_ranks] == [
        found["shared", order][0] for found in three_ranks
    ]


def rests(rank, states):
    on_machines(rank, (0, 1))
    found = {}
    for key, state in states.items():
        loader = build(*key)
        loader.load_state_dict(json.loads(state))
        loader.set_epoch(1)
        found[key] = [batch["id"].tolist() for batch in loader]
    return found


def test_they_resume_on_another_number_of_ranks(three_ranks):
    two_ranks = on_ranks(2, rests, {key: state for key, (_, state) in three_ranks[0].items()})
    for key in three_ranks[0]:
        before = [row for found in three_ranks for row in ids(found[key][0][1][:2])]
        after = [row for found in two_ranks for row in ids(found[key])]
        assert len(two_ranks[0][key]) == len(two_ranks[1][key])
        if key[1] in ("seed", "tokens"):
            assert set(before + after) == set(range(COUNT))
        if key[1] != "seed" or key[0] != "fixed":
            assert len(before + after) - COUNT in ((0, 1) if key[1] != "seed" else range(4))
        if key == ("job", "weights"):  # one series of draws, whatever the ranks
            uninterrupted = np.transpose([ids(found[key][0][1]) for found in three_ranks]).ravel()
            assert (
                np.transpose([ids(found[key]) for found in two_ranks]).ravel().tolist()
                == uninterrupted[24:].tolist()
            )


def test_draws_follow_the_weights_beyond_what_multinomial_takes():
    weights = np.zeros(2**24 + 5, np.float32)
    weights[[3, -2]] = 1, 3
    dataset = PreloadedDataset(
        np.arange(len(weights), dtype=np.int32),
        shared=True,
        fold=partition(len(weights), shuffle=False),
    )
    drawn = next(iter(FoldLoader(dataset, 20_000, weights=weights)))
    assert set(drawn.tolist()) == {3, 2**24 + 3}
    assert (drawn == 3).float().mean() == pytest.approx(0.25, abs=0.02)


def test_weights_are_by_index_through_subsets_and_own_classes():
    dataset = PreloadedDataset(range(COUNT), weighed, shared=True)
    assert set(
        ids(FoldLoader(Subset(dataset + dataset, [3, 4, 107]), weights="weight", pad=0))
    ) == {4}
    own = Own(20, rank=1, world_size=2)
    assert set(ids(FoldLoader(own, weights=torch.eye(10)[2]))) == {own[2]}


def by_source_row(rank):
    weights = np.arange(COUNT) % 3
    for dataset_options, options in MODES.values():
        dataset = PreloadedDataset(range(COUNT), weighed, **dataset_options)
        by_row = FoldLoader(dataset, 4, weights=weights, pad=0, **options)
        found = [ids(by_row) for _ in range(3)]
        dataset = PreloadedDataset(range(COUNT), weighed, **dataset_options)
        by_field = FoldLoader(dataset, 4, weights="weight", pad=0, **options)
        assert found == [by_field.set_epoch(epoch) or ids(by_field) for epoch in range(3)]
        assert all(row % 3 for rows in found for row in rows)
    return True


@pytest.mark.parametrize("world", [1, 2])
def test_weights_as_long_as_the_source_go_by_its_rows(world):
    assert all(on_ranks(world, by_source_row))


def test_weights_that_could_mean_other_rows_are_refused():
    shuffled = PreloadedDataset(range(10), fold=partition(10))
    with pytest.raises(ValueError, match=r"different orders.*name of that field"):
        FoldLoader(shuffled, weights=np.arange(10))
    assert len(ids(FoldLoader(shuffled, weights=np.ones(10)))) == 10
    chosen = PreloadedDataset(range(10), fold=partition(10, rows=[7, 2, 4]))
    assert set(ids(FoldLoader(chosen, weights=np.eye(10)[4]))) == {4}
    with pytest.raises(ValueError, match="exchange= changes the rows"):
        FoldLoader(chosen, weights=[1, 0, 0], exchange=1.0)
    loader = FoldLoader(chosen, weights=[1, 0, 0])
    assert set(ids(loader)) == {chosen[0]}
    chosen.exchange(1)
    with pytest.raises(RuntimeError, match="no longer holds the rows of weights="):
        ids(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1] * 5}, r"shape \(5,\).*there are 101"),
        ({"weights": [1] * 100 + [-1]}, "negative at index 100"),
        ({"weights": [np.nan] + [1] * 100}, "NaN at index 0"),
        ({"weights": [0] * 101}, "is 0 for each"),
        ({"weights": "name"}, "one number for each"),
        ({"weights": "wait"}, "no field 'wait'"),
        ({"max_tokens": 18}, r"Row \d+ has length 19, which is more than max_tokens=18"),
        ({"max_tokens": 99, "pad": {"id": 0}}, "no such field 'id'"),
    ],
)
def test_bad_weights_and_lengths_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        FoldLoader(PreloadedDataset(range(COUNT), weighed), **options)


def too_long_on_one_rank(rank):
    return failure(FoldLoader, PreloadedDataset(range(9), lambda n: [0] * (n + 1)), max_tokens=8)


def test_a_long_sample_on_one_rank_is_named_on_all():
    assert all("Row 8 has length 9" in error for error in on_ranks(2, too_long_on_one_rank))


def test_log_normal_lengths_are_padded_by_little():
    lengths = np.random.default_rng(0).lognormal(4.5, 0.8, 3000).astype(int).clip(1, 2048)
    loader = FoldLoader(
        PreloadedDataset(lengths.tolist(), lambda n: np.ones(n, np.int8)), max_tokens=4096, pad=0
    )
    assert sum(batch.numel() for batch in loader) <= 1.15 * lengths.sum()
    assert max(map(len, islice(FoldLoader(loader.dataset, 5, max_tokens=4096, pad=0), 999))) == 5


@settings(max_examples=80)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=60),
    st.booleans(),
    st.integers(1, 5),
    st.integers(1, 5),
    st.integers(0, 3),
)
def test_token_batches_leave_no_row_out_in_any_world(lengths, is_whole, old, new, steps):
    budget, seen = TokenBudget(np.array(lengths), 30, None, None, False), set()
    state = LoaderState(1, Sharding(len(lengths), old).start(0))
    for world, taken in ((old, steps), (new, None)):
        sharding, counts = Sharding(len(lengths), world), set()
        state = LoaderState(1, sharding.start(0), state.consumed)
        for rank in range(world):
            indices, count, _, edges = TokenSchedule(sharding, rank, is_whole, budget).at(state)
            rows = (
                indices
                if is_whole
                else partition(len(lengths), rank=rank, world_size=world).indices[indices]
            )
            for batch in np.split(rows, edges[1:-1])[:count][:taken]:
                assert 0 < len(batch) * max(1, *(lengths[row] for row in batch)) <= 30
                seen.update(batch.tolist())
            counts.add(count)
        assert len(counts) == 1
        state = state.after(world, min(steps, count))
    assert seen == set(range(len(lengths)))
