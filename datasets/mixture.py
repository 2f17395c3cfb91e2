"""Lines of two text files, mixed 70/30 whatever their sizes, in batches with a token budget.

    python datasets/mixture.py [first.txt second.txt]
    torchrun --nproc-per-node 2 datasets/mixture.py [first.txt second.txt]

A token is a byte, and the shares count lines. Without files, two small ones are made up.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _training import Bigram, example_file, job, train
from torch.utils.data import ConcatDataset

from partition import FoldLoader, PreloadedDataset, Table

SHARES, BUDGET = (0.7, 0.3), 512


def tokenise(row: dict[str, str]) -> dict[str, Any]:
    ids = np.frombuffer(f"\n{row['text']}\n".encode(), np.uint8)[:BUDGET].astype(np.int16)
    return {"x": ids[:-1], "y": ids[1:]}


def widen(batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return batch["x"].long(), batch["y"].long()


def main(paths: list[Path]) -> None:
    parts = [PreloadedDataset(Table(path, format="lines"), tokenise, shared=True) for path in paths]
    sizes = [len(part) for part in parts]
    loader = FoldLoader(
        ConcatDataset(parts),
        weights=np.repeat(np.divide(SHARES, sizes), sizes),  # a file's lines split its share
        max_tokens=BUDGET,
        pad={"x": 0, "y": -100},  # the label that cross_entropy ignores
        batch_transform=widen,
    )
    train(Bigram(256), loader)


def make_up_words(path: Path) -> None:
    path.write_text("".join("the quick fox " * (1 + row % 5) + "\n" for row in range(50)))


def make_up_digits(path: Path) -> None:
    path.write_text("".join("0123456789" * (1 + row % 7) + "\n" for row in range(150)))


if __name__ == "__main__":
    if len(sys.argv) not in (1, 3):
        sys.exit("Name two text files, or none.")
    with (
        job(),
        example_file(sys.argv, "first.txt", make_up_words) as first,
        example_file(sys.argv[1:], "second.txt", make_up_digits) as second,
    ):
        main([first, second])
