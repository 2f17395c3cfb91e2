import json
from collections import Counter
from functools import partial
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partition import FoldLoader, FoldSampler, PreloadedDataset, partition
from support.data import Own, frame, ids, sampler_rows
from support.loaders import assert_resumes, train
from support.ranks import on_ranks

COUNT, BATCH = 61, 4
MODES = {
    "fixed": ({}, {}),
    "exchange": ({}, {"exchange": 1.0}),
    "partial": ({}, {"exchange": 0.3}),
    "shared": ({"shared": True}, {}),
    "unshuffled": ({}, {"shuffle": False}),
    "unshuffled and shared": ({"shared": True}, {"shuffle": False}),
    "workers": ({"transform": int}, {"exchange": 1.0, "num_workers": 1, "drop_last": True}),
}


def build(mode):
    dataset_options, loader_options = MODES[mode]
    dataset = PreloadedDataset(range(COUNT), **dataset_options)
    return FoldLoader(dataset, BATCH, **{"shuffle": True} | loader_options)


@pytest.mark.quick
def test_a_state_from_any_step_continues_exactly():
    assert_resumes(lambda: FoldLoader(PreloadedDataset(range(13)), 4, True), every_step=True)


def resume_everywhere(rank):
    found = {}
    for mode in MODES:
        steps, found[mode] = assert_resumes(partial(build, mode), every_step=mode != "workers")
        # A script may also go on with the epoch that it was in.
        loader, length = build(mode), len(steps) // 3
        loader.load_state_dict(json.loads(found[mode][length - 1]))
        assert ids(batch for _, batch, _ in train(loader)) == ids(s[1] for s in steps[length:])
    return found


def test_every_mode_resumes_from_a_small_state_that_all_ranks_share():
    states = on_ranks(3, resume_everywhere)
    assert states[0] == states[1] == states[2]
    assert max(len(state) for own in states[0].values() for state in own) < 400


def some_steps(rank, mode, state, steps):
    loader = build(mode)
    loader.set_epoch(1) if state is None else loader.load_state_dict(state)
    batches = [batch.tolist() for batch in islice(loader, steps)]
    state = loader.state_dict()
    if steps is None:
        loader.set_epoch(2)
    return batches, state, ids(loader) if steps is None else None


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "workers"])
def test_other_worlds_cover_the_rest_of_the_epoch_in_equal_steps(mode):
    state, seen = None, []
    for world, steps in ((3, 1), (2, 2), (4, None)):
        results = on_ranks(world, some_steps, mode, state, steps)
        assert len({tuple(map(len, batches)) for batches, _, _ in results}) == 1
        state = results[0][1]
        seen += [row for batches, _, _ in results for row in ids(batches)]
    assert set(seen) == {row for *_, after in results for row in after} == set(range(COUNT))
    if mode not in (
        "fixed",
        "unshuffled",
    ):  # where rows can move, the padding is less than one a rank
        assert len(seen) - COUNT < 4
    if mode in ("exchange", "shared"):
        assert [after for *_, after in results] == [sampler_rows(COUNT, r, 4, 2) for r in range(4)]


@settings(max_examples=60)
@given(
    st.integers(1, 70), st.integers(1, 6), st.integers(1, 6), st.integers(1, 9), st.integers(0, 1)
)
def test_fixed_folds_resume_in_the_fewest_steps_that_they_allow(count, old, new, steps, epoch):
    def loaders(world):
        return [FoldLoader(Own(count, rank=r, world_size=world), 2, True) for r in range(world)]

    seen = set()
    for loader in loaders(old):
        loader.set_epoch(epoch)
        seen.update(ids(islice(loader, steps)))
        state = loader.state_dict()
    rests, unseen = [], Counter()
    for rank, loader in enumerate(loaders(new)):
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        rests.append(ids(loader))
        unseen[rank] = len(set(partition(count, rank=rank, world_size=new, pad=False)) - seen)
    assert seen.union(*rests) == set(range(count))
    assert len({len(rest) for rest in rests}) == 1
    assert old == new or len(rests[0]) == max(unseen.values())


def test_it_counts_batches_received_not_fetched():
    loader = FoldLoader(Own(40), 4, num_workers=2, prefetch_factor=4, timeout=60)
    batches = iter(loader)
    first = ids([next(batches)])
    later = FoldLoader(Own(40), 3)
    later.load_state_dict(loader.state_dict())
    assert first + ids(later) == sampler_rows(40, 0, 1)


def test_iter_may_come_before_set_epoch():
    loader = FoldLoader(PreloadedDataset(range(20)), 4, exchange=1.0)
    batches = iter(loader)
    loader.set_epoch(5)
    assert ids(batches) == sampler_rows(20, 0, 1, 5)


def test_a_long_run_of_partial_exchanges_keeps_its_state_small_and_can_be_replayed():
    loader, jumped = (FoldLoader(PreloadedDataset(range(20)), exchange=0.5) for _ in range(2))
    for epoch in range(100):
        loader.set_epoch(epoch)
    jumped.set_epoch(99)
    assert len(json.dumps(loader.state_dict())) < 400
    assert ids(jumped) == ids(loader)


def test_a_state_from_other_data_or_another_seed_is_refused(write):
    def loader(source, **options):
        return FoldLoader(PreloadedDataset(source, fold=partition(len(source), **options)))

    state = loader(frame(9)).state_dict()
    for other, message in [
        (loader(frame(9), seed=7), "seed 0, but this dataset has 7"),
        (loader(frame(8)), "row count 9, but this dataset has 8"),
        (loader(frame(9), rows=[1]), "rows None, but"),
        (loader(frame(9)[::-1]), f"source '{state['data']['source']}', but this dataset has '"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
    for bad, message in [({}, "not a loader state"), (state | {"version": 2}, "version 2")]:
        with pytest.raises(ValueError, match=message):
            loader(frame(9)).load_state_dict(bad)


VERSION_1 = {
    "version": 1,
    "epoch": 2,
    "follows_end": False,
    "legs": [[1, 4]],
    "mixed": False,
    "route": [[0, 0, 1.0, 1], [1, 2, 0.5, 1]],
    "data": {
        "row count": 12,
        "seed": 0,
        "shuffle": True,
        "drop_last": False,
        "pad": True,
        "rows": None,
        "stratify": None,
        "source": "c31d6952c2d75427",
    },
}


def test_a_version_1_state_continues_where_it_was():
    loader = FoldLoader(PreloadedDataset(list(range(12))), 2, True, exchange=0.5)
    loader.load_state_dict(VERSION_1)
    assert ids(loader) == [1, 2, 7, 10, 4, 0, 8, 9]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [2, 5, None])
def test_torchdatas_stateful_loader_resumes(workers, steps):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def build():
        dataset = PreloadedDataset(range(39), fold=partition(39, rank=1, world_size=2))
        return stateful.StatefulDataLoader(
            dataset, 4, sampler=FoldSampler(dataset), num_workers=workers
        )

    whole, first, later = build(), build(), build()
    expected = [whole.sampler.set_epoch(epoch) or ids(whole) for epoch in (1, 2)]
    first.sampler.set_epoch(1)
    seen = ids(islice(first, steps))
    later.load_state_dict(first.state_dict())
    if steps == 2:
        later.sampler.set_epoch(1)
        seen += ids(later)
    later.sampler.set_epoch(2)
    assert [seen, ids(later)] == expected
