"""A transform gets large arrays without a copy, and they are its own all the same."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from partition import FoldLoader, PreloadedDataset, partition
from support.data import assert_same, segments
from support.ranks import on_ranks


def volume(n, depth=40):
    return np.arange(n, n + depth * 128 * 128, dtype=np.float32).reshape(depth, 128, 128)


KINDS = {
    "dense": volume,
    "ragged": lambda n: (volume(n, 40 + n), n),
    "tensors": lambda n: {"x": torch.from_numpy(volume(n)).bfloat16().repeat(2, 1, 1), "y": n},
    "mixed": lambda n: [volume(n, 60), None if n % 2 else "a"],
    "narrowed": lambda n: np.full((1 << 22) + n, n),
}


def first_array(sample):
    if isinstance(sample, dict):
        return sample["x"]
    return sample[0] if isinstance(sample, tuple | list) else sample


def crop(sample):
    return first_array(sample)[3:7]


def scribble(sample):
    first_array(sample)[3:5] = 0
    return sample


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("transform", [crop, scribble])
def test_a_transform_gives_what_it_gives_on_a_fresh_sample(kind, transform, tmp_path):
    make, fold = KINDS[kind], partition(3, seed=1)
    cache = {"cache": tmp_path} if kind == "ragged" else {}
    dataset = PreloadedDataset(range(3), make, fold=fold, transform=transform, **cache)
    expected = [transform(make(row)) for row in fold]
    assert_same(list(dataset), expected)
    assert_same([sample for (sample,) in FoldLoader(dataset, 1, collate_fn=list)], expected)
    assert_same(list(dataset.with_transform(None)), list(map(make, fold)))


def test_a_crop_does_not_copy_the_volume(linux):
    dataset = PreloadedDataset(range(4), volume, transform=crop)
    loader = FoldLoader(dataset, 2)
    list(loader)
    tracemalloc.start()
    list(loader), dataset[0], dataset[:2]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < volume(0).nbytes


def kept_over_exchanges(rank):
    kept = []
    transforms = [crop, lambda x: SimpleNamespace(x=x), lambda x: kept.append(x[1:])]
    found = []
    for transform in transforms:
        dataset = PreloadedDataset(range(6), volume, transform=transform)
        found.append((dataset[0], dataset.fold.indices[0]))
        for epoch in (1, 2):
            dataset.exchange(epoch)
    (cropped, row), (held, _), _ = found
    assert_same([cropped, held.x, kept[0]], [volume(row)[3:7], volume(row), volume(row)[1:]])
    return True


def test_what_a_transform_returns_or_keeps_outlives_an_exchange():
    assert all(on_ranks(2, kept_over_exchanges))


def test_a_large_store_holds_its_bytes_and_no_more(linux):
    before = segments()
    dataset = PreloadedDataset(range(9000), lambda n: np.full(300 + n % 2, n, float))
    assert all((sample == n).all() for n, sample in enumerate(dataset))
    held = sum(size for inode, size in segments().items() if inode not in before)
    assert dataset.nbytes <= held < 1.01 * dataset.nbytes
