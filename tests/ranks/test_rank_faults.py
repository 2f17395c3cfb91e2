import time

import pytest
import torch.distributed as dist

from partition import PreloadedDataset, describe, gather, partition
from support.data import frame, sampler_rows
from support.internals import FOR_GOOD, exchange_in_rounds_of, intercept
from support.ranks import die, failure, on_ranks, survivors

MODES = pytest.mark.parametrize("mode", ["shared", "cooperative"])


@pytest.fixture
def meta(tmp_path):
    frame(3000).to_csv(tmp_path / "a.csv", index=False)
    return tmp_path / "a.csv"


def one_fails(rank, meta, mode):
    def load(row):
        time.sleep(1)  # the others must stop too, or the test runs out of time
        return 1 / (rank - 1)

    missing = meta.with_name("none.csv") if rank == 2 else meta
    errors = (
        failure(PreloadedDataset, meta, load, **{mode: True}),
        failure(PreloadedDataset, missing, **{mode: True}),
    )
    return *errors, len(PreloadedDataset(meta, **{mode: True}).fold)


@MODES
def test_when_one_rank_fails_all_raise_naming_it_and_can_go_on(meta, mode):
    for in_load, at_start, length in on_ranks(3, one_fails, meta, mode, timeout=60):
        assert in_load.startswith("RuntimeError: Rank 1 could not load row")
        assert "ZeroDivisionError" in in_load
        assert at_start.startswith("FileNotFoundError: Rank 2 failed")
        assert length == 1000


def one_is_killed(rank, meta, mode):
    def load(row):
        time.sleep(0.5)
        if rank == 1:
            die()

    return failure(PreloadedDataset, meta, load, **{mode: True})


@MODES
def test_a_killed_rank_ends_the_others(meta, mode):
    errors = survivors(3, 1, one_is_killed, meta, mode, timeout=60, group_timeout=20)
    assert all("lost contact" in error for error in errors)


def one_is_slow(rank):
    dataset = PreloadedDataset(range(2), lambda n: time.sleep(8 * rank) or n, shared=True)
    dist.barrier()
    return list(dataset)


def test_a_slow_rank_does_not_trip_the_groups_timeout():
    assert on_ranks(2, one_is_slow, group_timeout=4) == [[0, 1]] * 2


def one_never_calls(rank):
    return time.sleep(6) if rank else failure(gather, [0], partition(2))


def test_a_call_that_another_rank_never_makes_ends_at_the_groups_timeout():
    assert "did not make the same call" in on_ranks(2, one_never_calls, group_timeout=3)[0]


def disagree(rank, meta):
    odd, dataset = rank == 2, PreloadedDataset(range(9))
    other = meta.with_name("b.csv") if odd else meta
    return [
        failure(PreloadedDataset, other, cooperative=True),
        failure(PreloadedDataset, meta, fold=partition(3000, seed=7 * odd), cooperative=True),
        failure(gather, [0] * 3, partition(9 - odd)),
        failure(dataset.exchange, 1 + odd),
        failure(describe if odd else gather, [0] * 3, dataset.fold),
        list(dataset),
    ]


def test_ranks_that_disagree_say_who_differs(meta):
    frame(3000)[::-1].to_csv(meta.with_name("b.csv"), index=False)
    for rank, (source, seed, count, epoch, call, rows) in enumerate(on_ranks(3, disagree, meta)):
        assert "on the source, but rank 2 has" in source
        assert "on the seed, but rank 2 has 7 where rank 0 has 0" in seed
        assert "on the row count, but rank 2 has 8" in count
        assert "on the epoch and fraction, but rank 2" in epoch
        assert "made another call" in call
        assert rows == sorted(sampler_rows(9, rank, 3))


def fail_midway(rank, is_killed):
    exchange_in_rounds_of(FOR_GOOD, 500)
    dataset, rounds = PreloadedDataset(range(300)), []

    def fail_in_the_third(send, *args):
        rounds.append(send(*args))
        if rank == 1 and len(rounds) == 3:
            if is_killed:
                die()
            raise OSError("no luck")
        return rounds[-1]

    intercept(FOR_GOOD, "exchange round", fail_in_the_third)
    return failure(dataset.exchange, 1), failure(dataset.__getitem__, 0), failure(dataset.column, 0)


@pytest.mark.parametrize("is_killed", [False, True])
def test_after_a_failed_exchange_the_dataset_refuses_to_be_read(is_killed):
    results = survivors(3, 1, fail_midway, True) if is_killed else on_ranks(3, fail_midway, False)
    for error, *reads in results:
        assert (
            "lost contact" if is_killed else "Rank 1 failed in exchange(): OSError: no luck"
        ) in error
        assert all("cannot be read" in refusal for refusal in reads)


def test_without_a_group_the_error_says_what_to_call(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = PreloadedDataset(range(4))
    for call in (
        lambda: dataset.exchange(1),
        lambda: PreloadedDataset(range(4), shared=True),
        lambda: PreloadedDataset(range(4), cooperative=True),
        lambda: gather([0, 0], dataset.fold),
    ):
        with pytest.raises(RuntimeError, match="init_process_group"):
            call()
    assert list(dataset) == sampler_rows(4, 0, 2)
