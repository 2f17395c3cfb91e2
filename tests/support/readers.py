"""Compare a CachedDataset with the class that it wraps."""

import os
import random
import time

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from partition import CachedDataset
from partition._memo import places

# A user's jobs share the entries of equal bytes, which would spoil the counts of runs side by side.
places._PREFIX += os.environ.setdefault("PARTITION_TEST_RUN", f"{os.getpid()}-")


class Reading(Dataset):
    """`read(item)` for each item."""

    def __init__(self, read, items):
        self.read = read
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.read(self.items[index])


class Photos(Dataset):
    """Reads and augments with all three global generators, as classes in the wild do."""

    def __init__(self, folder, side=16):
        self.paths = sorted(folder.glob("*.jpg"))
        self.side = side

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            image = Image.open(file).convert("RGB")
        left = random.randrange(image.width - self.side)
        top = np.random.randint(image.height - self.side)
        pixels = np.array(image.crop((left, top, left + self.side, top + self.side)))
        return torch.from_numpy(pixels) / 255 + torch.randn(()) / 100, index % 3


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape or (24, 32, 3), dtype=np.uint8)


def photos(folder, count=24, size=(32, 24)):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        Image.fromarray(noise(number, size[1], size[0], 3)).save(folder / f"{number:04}.jpg")
    return folder


def settle():
    """Let the files that were just written grow older than a tick of the kernel's clock."""
    time.sleep(0.03)


def facts(value):
    """Return all that a caller can tell about a value, in a form that compares with ==."""
    if isinstance(value, np.ndarray | np.generic):
        content = repr(value.tolist()) if value.dtype.hasobject else value.tobytes()
        layout = value.shape, value.size and value.strides, value.flags.writeable
        return type(value), value.dtype, layout, content
    if isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        layout = value.shape, value.layout == torch.strided and value.stride(), value.requires_grad
        return type(value), value.dtype, layout, flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, Image.Image):
        pixels = value.tobytes()
        about = value.format, value.mode, value.size, value.readonly, repr(value.info)
        return type(value), about, value.getpalette(None), dict(value.getexif()), pixels
    if isinstance(value, dict):
        return type(value), [(key, facts(member)) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [facts(member) for member in value]
    return type(value), repr(value)


def outcome(dataset, index):
    try:
        return facts(dataset[index])
    except Exception as error:
        return type(error), str(error).partition(" at 0x")[0]


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Outcomes(Reading):
    def __init__(self, dataset):
        super().__init__(dataset, range(len(dataset)))

    def __getitem__(self, index):
        return outcome(self.read, index)


def epoch(dataset, seed=0, workers=0):
    """Return the facts of each sample, or its error, in a shuffled pass of the stock loader."""
    seed_all(seed)
    loader = DataLoader(Outcomes(dataset), 64, True, num_workers=workers, collate_fn=list)
    return [each for batch in loader for each in batch]


def same_as_unwrapped(dataset, workers=0, epochs=3, **options):
    """Assert that some epochs are those of the unwrapped class, and return the statistics."""
    expected = [epoch(dataset, seed, workers) for seed in range(epochs)]
    data = CachedDataset(dataset, **options)
    for seed in range(epochs):
        for got, wanted in zip(epoch(data, seed, workers), expected[seed], strict=True):
            assert got == wanted, f"epoch {seed}: {str(got)[:300]} != {str(wanted)[:300]}"
    return data.stats()


def counts(stats):
    return stats["hits"], stats["misses"]
