import atexit
import multiprocessing
import os
import signal
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from partition import FoldLoader, PreloadedDataset, gather, partition
from partition._comm import channel
from partition._comm.collective import together
from partition._order.world import find_world
from support.containers import join, meet
from support.data import sampler_rows
from support.internals import FOR_GOOD, channel_timeout, intercept, shrink
from support.programs import free_port
from support.ranks import die, failure, in_process, on_machines, on_ranks, survivors


def siblings(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    # What split_group() gives in torch 2.7 to 2.9, where it needs GPUs.
    store = dist.PrefixStore("split", dist.distributed_c10d._get_default_store())
    dist.distributed_c10d._get_process_group_store = lambda group: store
    time.sleep(0.3 * (rank in (1, 2)))  # ranks 0 and 3 come first, and look like a pair
    fold = partition(2, process_group=groups[rank // 2], shuffle=False)
    return list(gather([rank], fold))


def test_sibling_groups_on_one_store_prefix_stay_apart():
    assert on_ranks(4, siblings) == [[0, 1], [0, 1], [2, 3], [2, 3]]


def lives(rank, folder):
    """Each life leaves the store as a crash at another moment would."""
    found = []
    for life, absent in enumerate([None, 0, None, 2, None]):
        store = join(rank, 3, folder, "fake", seconds=60 if absent is None else 0.3)
        meet(store, f"born {life}", 3)
        if rank != absent:
            time.sleep(0.1 * (rank == life % 3))
            fold = partition(3, shuffle=False)
            found.append(failure(lambda fold=fold, life=life: found.append(gather([life], fold))))
        meet(store, f"dead {life}", 3)
        dist.destroy_process_group()
    return [one for one in found if one is not None]


def test_what_earlier_lives_left_in_the_store_does_no_harm(tmp_path):
    found = on_ranks(3, lives, tmp_path, group=False)
    for results in found:
        assert [one for one in results if not isinstance(one, str)] == [[0] * 3, [2] * 3, [4] * 3]
    assert "no answer from rank 0" in found[1][1]
    assert "rank 2 did not come" in found[0][2]


def start_group(rank, port, seconds):
    """Start two ranks on a store that allows a minute. Return the timeout to set once under way.

    In older versions of torch, 2.4 and 2.8 among them, gloo keeps to its first timeout. There that
    is short from the start, but leaves time to connect.
    """
    first, then = (60, seconds) if torch.__version__ >= "2.13" else (seconds + 5,) * 2
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, timedelta(seconds=60))
    timeout = timedelta(seconds=first)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    return timedelta(seconds=then)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def beside_a_frozen_rank(rank, frozen, moment, port, results):
    timeout = start_group(rank, port, 2)
    dataset = PreloadedDataset(range(10))
    if moment in ("between calls", "in a call", "at exit"):
        dataset.exchange(1)
    if moment == "connecting" and rank == frozen:
        intercept(FOR_GOOD, "connect", lambda *args: freeze())
    pids = [None] * 2
    dist.all_gather_object(pids, os.getpid())
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timeout)
    if moment in ("at first", "between calls", "at exit"):
        if rank == frozen:
            time.sleep(0.2)  # until the barrier's last message has left
            freeze()
        while psutil.Process(pids[frozen]).status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
    start, error = time.monotonic(), None
    if moment == "in a call":
        load = lambda row: freeze() if rank == frozen else row  # noqa: E731
        error = failure(PreloadedDataset, range(4), load, cooperative=True)
    elif moment != "at exit":
        error = failure(dataset.exchange, 2)
    dist.destroy_process_group()
    atexit._run_exitfuncs()
    results.put((frozen, moment, error, time.monotonic() - start))


def with_frozen_ranks(_, cases):
    results, jobs = multiprocessing.SimpleQueue(), []
    for frozen, moment, port in cases:
        for rank in range(2):
            arguments = rank, frozen, moment, port, results
            jobs.append(multiprocessing.Process(target=beside_a_frozen_rank, args=arguments))
            jobs[-1].start()
    found = [results.get() for _ in cases]
    for job in jobs:
        job.kill()
    return found


def test_no_wait_outlasts_the_timeout_when_a_rank_is_frozen():
    moments = "at first", "connecting", "between calls", "in a call", "at exit"
    cases = [(frozen, moment, free_port()) for frozen in (0, 1) for moment in moments]
    for frozen, moment, error, seconds in in_process(with_frozen_ranks, cases, timeout=90):
        assert (error is None) == (moment == "at exit"), (frozen, moment, error)
        assert seconds < 30, (frozen, moment)  # the store, and the first timeout, allow a minute


def load_slowly(rank, port):
    timeout = start_group(rank, port, 1)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timeout)
    seconds = timeout.seconds
    dataset = PreloadedDataset(range(2), lambda row: time.sleep((seconds + 1.5) * rank) or row)
    return seconds, None if rank else failure(FoldLoader(dataset, exchange=1.0).set_epoch, 0)


def test_a_default_load_that_outlasts_the_timeout_is_told_its_ways_out():
    seconds, error = on_ranks(2, load_slowly, free_port(), group=False)[0]
    assert f"timeout of {seconds} s" in error
    for part in ("timeout= to init_process_group", "cooperative=True", "rank 1"):
        assert part in error


def timeout_of(rank, folder, backend, debug):
    dist.set_debug_level(getattr(dist.DebugLevel, debug))
    store = join(rank, 2, folder, backend, seconds=47)
    if backend == "gloo":
        store.set_timeout(timedelta(seconds=99))
    timeout = channel_timeout()
    meet(store, "done", 2)
    dist.destroy_process_group()
    return timeout


@pytest.mark.parametrize(("backend", "debug"), [("gloo", "DETAIL"), ("fake", "OFF")])
def test_the_timeout_is_found_behind_any_backend(tmp_path, backend, debug):
    assert on_ranks(2, timeout_of, tmp_path, backend, debug, group=False) == [47, 47]


def mesh_timeouts(rank):
    mesh = init_device_mesh("cpu", (2, 2)).get_group(0)
    patient = dist.new_group(timeout=timedelta(seconds=99))
    return [channel_timeout(group) for group in (mesh, dist.new_group(), patient)]


def test_a_subgroup_has_the_timeout_of_the_job_unless_it_was_given_one():
    assert on_ranks(4, mesh_timeouts, group_timeout=47) == [[47, 47, 99]] * 4


def on_another_device(rank, folder):
    store = join(rank, 2, folder, "fake")
    dataset, fold = PreloadedDataset(range(10)), partition(2, shuffle=False)
    value = torch.tensor([rank + 5])
    torch.set_default_device("meta")  # as with "cuda", gloo could not send what is made there
    dataset.exchange(1)
    found = list(dataset), list(PreloadedDataset(range(3), shared=True)), gather(value, fold)
    torch.set_default_device(None)
    meet(store, "done", 2)
    dist.destroy_process_group()
    return *found[:2], found[2].tolist()


def test_the_channel_needs_neither_the_training_backend_nor_the_default_device(tmp_path):
    for rank, found in enumerate(on_ranks(2, on_another_device, tmp_path, group=False)):
        assert found == (sampler_rows(10, rank, 2, 1), [0, 1, 2], [5, 6])


def test_the_first_epoch_needs_no_group(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = FoldLoader(PreloadedDataset(range(10)), None, exchange=1.0)
    loader.set_epoch(0)
    assert list(loader) == sampler_rows(10, 1, 2)


LENGTHS = [(0, 0, 0), (1, 200, 30), (5, 5, 9000), *((n, 0, 1) for n in range(330, 490, 3))]


def swap_texts(rank):
    with together(find_world(), "a test") as ranks:
        return [
            (
                ranks.all_gather(str(rank) * own[rank]),
                ranks.all_to_all([(rank, "x" * n) for n in own]),
            )
            for own in LENGTHS
        ]


def test_short_and_long_values_arrive_whole():
    for rank, rounds in enumerate(on_ranks(3, swap_texts)):
        for own, (gathered, swapped) in zip(LENGTHS, rounds, strict=True):
            assert gathered == [str(sender) * own[sender] for sender in range(3)]
            assert swapped == [(sender, "x" * own[rank]) for sender in range(3)]


def in_a_grid(rank, size):
    shrink(FOR_GOOD, direct_peers=2)
    dataset = PreloadedDataset(range(50), lambda row: [row] * (row * 300))
    dataset.exchange(1)
    with together(find_world(), "a test") as ranks:
        texts = ranks.all_to_all([f"{rank}>{other}" * (rank * other) for other in range(size)])
    assert texts == [f"{other}>{rank}" * (rank * other) for other in range(size)]
    assert list(dataset) == [[row] * (row * 300) for row in sampler_rows(50, rank, size, 1)]
    dist.barrier()
    load = lambda row: die() if rank == 4 else row  # noqa: E731
    return failure(PreloadedDataset, range(50), load, cooperative=True)


def test_many_ranks_talk_along_the_rows_and_columns_of_a_grid():
    for error in survivors(7, 4, in_a_grid, 7, timeout=60):
        assert "lost contact" in error


@pytest.mark.parametrize("size", [257, 1021, 1024, 4096])
def test_a_rank_has_few_peers_and_each_agrees_on_their_group(size):
    groups = [channel.groups_of(rank, size) for rank in range(size)]
    for row, column in groups:
        assert len(row) + len(column) < 3.1 * size**0.5
        assert all(groups[rank][0] == row for rank in row)
        assert all(groups[rank][1] == column for rank in column)


def descriptors(rank, size, folder):
    shrink(FOR_GOOD, direct_peers=2)
    store = join(rank, size, folder, "fake")
    on_machines(rank, range(size))
    before = len(psutil.Process().net_connections("all"))
    dataset = PreloadedDataset(range(50), shared="job")
    assert dataset[list(range(50))].tolist() == list(range(50))
    opened = len(psutil.Process().net_connections("all")) - before
    meet(store, "done", size)
    dist.destroy_process_group()
    return opened


def test_a_rank_has_sockets_for_its_row_and_column_and_one_for_its_server(tmp_path):
    peers, listeners, server = 2 + 2, 2, 1
    assert max(on_ranks(9, descriptors, 9, tmp_path, group=False)) <= peers + listeners + server
