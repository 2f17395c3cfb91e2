import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pandas as pd
import pytest

from partition import FoldLoader, PreloadedDataset, partition
from support.data import assert_same, frame, ids, ragged, sampler_rows
from support.internals import FOR_GOOD, intercept, memory_file_of, shrink
from support.programs import finish, free_port, start, torchrun
from support.ranks import on_ranks


def share(rank, count, offset=0, has_proc=True):
    if not has_proc:
        is_folder = os.path.isdir
        os.path.isdir = lambda path: path != "/proc/self/fd" and is_folder(path)
    loads = []
    dataset = PreloadedDataset(
        range(count), lambda n: loads.append(n) or ragged(n + offset), shared=True, freeze=True
    )
    assert_same(list(dataset), [ragged(n + offset) for n in range(count)])
    assert (dataset.column("id") - offset).tolist() == list(dataset.fold)
    loader = FoldLoader(dataset, 1, shuffle=True)
    epochs = [loader.set_epoch(epoch) or ids(loader) for epoch in range(3)]
    return loads, epochs, memory_file_of(dataset).identity()


@pytest.mark.parametrize(
    ("world", "count", "has_proc"), [(1, 9, True), (3, 50, True), (3, 2, True), (2, 9, False)]
)
def test_each_rank_loads_a_part_and_all_map_one_copy(world, count, has_proc):
    loads, epochs, files = zip(*on_ranks(world, share, count, 0, has_proc), strict=True)
    assert sorted(row for part in loads for row in part) == list(range(count))
    assert len(set(files)) == 1
    for rank in range(world):
        assert epochs[rank] == [sampler_rows(count, rank, world, epoch) for epoch in range(3)]


def test_two_jobs_on_one_machine_do_not_collide():
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda offset: on_ranks(2, share, 30, offset), (0, 1000))
    assert one[0][2] != other[0][2]


def share_a_subset(rank):
    dataset = PreloadedDataset(range(9), fold=partition(9, rows=[8, 1, 4]), shared=True)
    return list(dataset), ids(FoldLoader(dataset))


def test_a_shared_subset_is_indexed_like_a_subset():
    for rank, (held, visited) in enumerate(on_ranks(2, share_a_subset)):
        assert (held, visited) == ([8, 1, 4], [[8, 1, 4][n] for n in sampler_rows(3, rank, 2)])


def cooperate(rank, paths):
    shrink(FOR_GOOD, block_bytes=200)
    for path in paths:
        for options in ({}, {"drop_last": True}, {"rows": [9, 9, 3, 77, 50]}, {"pad": False}):
            for load in (None, lambda row: (row["name"], row["a"])):
                fold = partition(101, **options) if options else None
                together = PreloadedDataset(path, load, fold=fold, cooperative=True)
                alone = PreloadedDataset(path, load, fold=fold)
                assert together.fold == alone.fold
                assert_same(list(together), list(alone))
    assert list(PreloadedDataset(range(7), cooperative=True)) == list(PreloadedDataset(range(7)))
    return len(paths)


def test_a_cooperative_load_equals_the_default(tmp_path):
    data = frame(101).astype({"id": object})
    data.loc[100, "id"] = 0.5
    data.to_csv(tmp_path / "a.csv", index=False)
    data.to_csv(tmp_path / "a.csv.gz", index=False)
    data.assign(name="line\n" * 30 + '1,2,3,"x"').to_csv(tmp_path / "quoted.csv", index=False)
    data.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    data.to_json(tmp_path / "a.json", orient="records")
    frame(101).to_parquet(tmp_path / "a.parquet", row_group_size=20)
    (tmp_path / "parts").mkdir()
    for start_row in (0, 60):
        data[start_row : start_row + 60].to_csv(tmp_path / f"parts/{start_row}.csv", index=False)
    assert on_ranks(3, cooperate, sorted(tmp_path.iterdir())) == [7] * 3


def cooperate_on_numbers(rank, path):
    shrink(FOR_GOOD, block_bytes=200, round_bytes=300)
    found = []
    few = {"rows": [4, 2], "pad": False}  # which leaves a rank without any
    for options in ({}, {"drop_last": True}, {"rows": [9, 9, 3, 77, 50]}, few):
        fold, fields = partition(101, **options), {"x": ["a", "b"], "y": "id"}
        dataset = PreloadedDataset(path, fold=fold, columns=fields, cooperative=True)
        found.append((fold.indices, list(dataset)))
    return found


def test_a_cooperative_load_of_numbers_holds_the_files_rows(tmp_path):
    values = np.random.default_rng(0).normal(size=(101, 2))
    pd.DataFrame(values, columns=["a", "b"]).to_csv(tmp_path / "a.csv", index_label="id")
    for rows, samples in chain(*on_ranks(3, cooperate_on_numbers, tmp_path / "a.csv")):
        assert_same(samples, [{"x": values[row], "y": row} for row in rows.tolist()])


def bytes_read(rank, path, cooperative):
    def counted(read, *args):
        sizes.append(len(data := read(*args)))
        return data

    sizes = []
    shrink(FOR_GOOD, block_bytes=1 << 16)
    intercept(FOR_GOOD, "read text", counted)
    PreloadedDataset(path, cooperative=cooperative)
    return sum(sizes)


def test_each_rank_reads_about_its_share(tmp_path):
    frame(200_000).to_csv(tmp_path / "a.csv", index=False)
    together, alone = (on_ranks(4, bytes_read, tmp_path / "a.csv", flag) for flag in (True, False))
    assert max(together) < 0.33 * min(alone)


TWO_MACHINES = """
import json, pathlib, sys
import torch.distributed as dist
from partition import FoldLoader, PreloadedDataset, gather
from support.data import ids

dist.init_process_group("gloo")
loads = []
load = lambda row: loads.append(row["id"]) or row
shared = PreloadedDataset("a.csv", load, shared=True, freeze=True)
folds = PreloadedDataset("a.csv", cooperative=True)
loaders = FoldLoader(shared, 4, shuffle=True), FoldLoader(folds, 4, exchange=1.0)
result = {
    "epochs": [[loader.set_epoch(e) or ids(loader) for e in range(3)] for loader in loaders],
    "loads": loads,
    "file": shared._placement.store.segment.identity(),
    "gathered": gather(folds.column("id"), folds.fold).tolist(),
}
pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps(result))
dist.destroy_process_group()
"""


def test_two_machines_with_unequal_rank_counts(write, tmp_path):
    frame(50).to_csv(tmp_path / "a.csv", index=False)
    script, port = write(TWO_MACHINES, "train.py"), free_port()
    agents = [
        start(*torchrun(2 - node, nodes=2, node=node, port=port), script, cwd=tmp_path)
        for node in (0, 1)
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(finish, agents))
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    for rank, result in enumerate(results):
        assert result["epochs"] == [[sampler_rows(50, rank, 3, epoch) for epoch in range(3)]] * 2
        assert result["gathered"] == list(range(50))
    assert [len(result["loads"]) for result in results] == [25, 25, 50]
    assert results[0]["file"] == results[1]["file"] != results[2]["file"]
