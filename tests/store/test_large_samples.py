"""A transform gets large arrays and images without a copy, and they are its own all the same."""

import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from partition import FoldLoader, PreloadedDataset, partition
from support.data import assert_same, segments
from support.images import STEPS, attempt
from support.ranks import on_ranks
from support.readers import facts, noise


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


def photo(n):
    return Image.fromarray(noise(n, 223, 301 + n, 3)).convert(["RGB", "L", "RGBA", "P"][n % 4])


def test_any_run_of_calls_on_an_image_gives_what_it_gives_on_the_original():
    def transform(sample):
        choose = random.Random(random.random())
        images, others = [sample.pop("image")], []
        for step in [choose.choice(STEPS[2:8]), *choose.choices(STEPS, k=3)]:
            result = attempt(step, choose.choice(images), choose)
            (images if isinstance(result, Image.Image) else others).append(result)
        return others, [attempt(facts, image) for image in images]

    photos = list(map(photo, range(4)))
    dataset = PreloadedDataset(photos, lambda image: {"image": image}, transform=transform)
    for seed in range(300):
        random.seed(seed)
        expected = transform({"image": photos[seed % 4].copy()})
        random.seed(seed)
        assert dataset[seed % 4] == expected


def images_over_exchanges(rank):
    kept = []
    dataset = PreloadedDataset(range(8), lambda n: photo(4 * n), transform=kept.append)
    returned = dataset.with_transform(lambda image: image)[1]
    dataset[0]
    expected = [photo(4 * row) for row in dataset.fold.indices[:2]]
    for epoch in (1, 2):
        dataset.exchange(epoch)
    assert vars(returned).keys() == vars(expected[1]).keys()
    return facts([*kept, returned]) == facts(expected)


def test_an_image_that_a_transform_returns_or_keeps_outlives_an_exchange():
    assert all(on_ranks(2, images_over_exchanges))


def test_a_large_store_holds_its_bytes_and_no_more(linux):
    before = segments()
    dataset = PreloadedDataset(range(9000), lambda n: np.full(300 + n % 2, n, float))
    assert all((sample == n).all() for n, sample in enumerate(dataset))
    held = sum(size for inode, size in segments().items() if inode not in before)
    assert dataset.nbytes <= held < 1.01 * dataset.nbytes
