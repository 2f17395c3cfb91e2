"""Windows over one long sequence, of which each machine holds a single copy.

    python datasets/windows.py [tokens.npy]
    torchrun --nproc-per-node 2 datasets/windows.py [tokens.npy]

The file holds token numbers below 256. Without one, a short sequence is made up.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from _training import example_file, job, train
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from partition import PreloadedDataset

LENGTH, VOCABULARY = 8, 256


class Windows(Dataset[Any]):
    """Each sample is LENGTH tokens, and the token that follows them."""

    def __init__(self, path: Path) -> None:
        data = PreloadedDataset(path, shared=True)  # a .npy file is a table of one column
        self.tokens = data.array("column_0")  # a view of the shared memory, not a copy

    def __len__(self) -> int:
        return len(self.tokens) - LENGTH

    def __getitem__(self, start: int) -> Any:
        window = self.tokens[start : start + LENGTH + 1].astype(np.int64)
        return window[:-1], window[-1]


def main(path: Path) -> None:
    windows = Windows(path)
    # Every rank reaches every window, so the stock sampler is the right one.
    world, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    loader = DataLoader(windows, 16, sampler=DistributedSampler(windows, world, rank))
    embedding = torch.nn.Embedding(VOCABULARY, 4)
    head = torch.nn.Linear(4 * LENGTH, VOCABULARY)
    train(torch.nn.Sequential(embedding, torch.nn.Flatten(), head), loader)


def make_up(path: Path) -> None:
    np.save(path, (np.arange(200 + LENGTH) % 11).astype(np.uint8))


if __name__ == "__main__":
    with job(), example_file(sys.argv, "tokens.npy", make_up) as path:
        main(path)
