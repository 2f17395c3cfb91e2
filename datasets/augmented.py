"""A class that reads a JPEG and augments it, trained as it is and then with one line changed.

    python datasets/augmented.py [folder]
    torchrun --nproc-per-node 4 datasets/augmented.py [folder]

The folder has one subfolder of JPEGs a class. Without one, a small tree is made up.
"""

import contextlib
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from _training import example_file, job, report, train
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from partition import CachedDataset

SIDE = 16


class Photos(Dataset[tuple[torch.Tensor, int]]):
    """It knows nothing of this package."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*/*.jp*g"))
        self.classes = sorted({path.parent.name for path in self.paths})

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path = self.paths[index]
        image = Image.open(path).convert("RGB").rotate(random.uniform(-15, 15))
        left, top = (random.randrange(length // 4 + 1) for length in image.size)
        box = left, top, left + 0.75 * image.width, top + 0.75 * image.height
        pixels = torch.tensor(np.array(image.crop(box).resize((SIDE, SIDE)))) / 255 - 0.5
        return pixels + torch.randn_like(pixels) / 20, self.classes.index(path.parent.name)


def fit(data: Any) -> torch.Tensor:
    """Train with the stock sampler and loader, and return the weights."""
    torch.manual_seed(0)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    loader = DataLoader(data, 10, sampler=DistributedSampler(data, ranks, rank), num_workers=2)
    head = torch.nn.Linear(SIDE * SIDE * 3, len(data.classes))
    train(torch.nn.Sequential(torch.nn.Flatten(), head), loader)
    return head.weight.detach()


def main(folder: Path) -> None:
    with contextlib.redirect_stdout(None):
        expected = fit(Photos(folder))
    data: Any = CachedDataset(Photos(folder))  # the one line
    weights = fit(data)
    report(str(data))
    report(
        f"The weights {'are' if weights.equal(expected) else 'differ from'} the unwrapped run's."
    )


def make_up(folder: Path) -> None:
    grain = np.random.default_rng(0).integers(0, 100, (200, 36, 48, 3), np.uint8)
    for number, pixels in enumerate(grain):
        pixels[..., number % 3] += 20
        (folder / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / str(number % 3) / f"{number}.jpg")


if __name__ == "__main__":
    with job(), example_file(sys.argv, "photos", make_up) as path:
        main(path)
