"""A tree of images, some corrupt: decoded once, split for validation, and balanced by class.

    python datasets/images.py [folder]
    torchrun --nproc-per-node 2 datasets/images.py [folder]

The folder, or a zip or tar of it, has one subfolder a class. Without one, a small tree is made up.
"""

import io
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _training import example_file, job, report, train
from PIL import Image
from torch.utils.data import Subset, random_split

from partition import Files, FoldLoader, PreloadedDataset

SIDE = 16


def decode(row: dict[str, Any]) -> dict[str, Any]:
    image = Image.open(io.BytesIO(row["bytes"])).convert("RGB").resize((SIDE, SIDE))
    return {"pixels": np.array(image), "label": row["label"]}


def scale(sample: dict[str, Any]) -> tuple[torch.Tensor, int]:
    return torch.tensor(sample["pixels"]) / 255 - 0.5, sample["label"]


def augment(sample: dict[str, Any]) -> tuple[torch.Tensor, int]:
    pixels, label = scale(sample)
    return pixels.flip(1) if random.random() < 0.5 else pixels, label


def main(folder: Path) -> None:
    files = Files(folder)
    whole = PreloadedDataset(files, decode, shared="job", num_workers=2, max_errors=10)
    report(f"{len(whole)} images, and {len(whole.errors)} files left out")

    # Both views hold the same bytes, and the seed gives every rank the same split.
    seeded = torch.Generator().manual_seed(0)
    training_set, rest = random_split(whole.with_transform(augment), [0.8, 0.2], seeded)
    held_out = Subset(whole.with_transform(scale), rest.indices)

    labels = whole.array("label")[training_set.indices]
    loader = FoldLoader(training_set, 16, weights=1 / np.bincount(labels)[labels])
    head = torch.nn.Linear(SIDE * SIDE * 3, len(files.classes))
    model = torch.nn.Sequential(torch.nn.Flatten(), head)
    train(model, loader)

    # With a sampler of its own each rank sees every held-out image, and none twice.
    batches = FoldLoader(held_out, 64, sampler=range(len(held_out)))
    right = torch.cat([model(x).argmax(1) == y for x, y in batches])
    report(f"{right.sum()} of {len(right)} held-out images right")


def make_up(folder: Path) -> None:
    for colour, count in {"red": 200, "green": 35, "blue": 15}.items():
        (folder / colour).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (24 + number % 9, 32), colour).save(folder / colour / f"{number}.jpg")
        (folder / colour / "cut.jpg").write_bytes((folder / colour / "0.jpg").read_bytes()[:200])


if __name__ == "__main__":
    with job(), example_file(sys.argv, "images", make_up) as path:
        main(path)
