"""What the examples share, and what any DDP script has already: a process group and a loop."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


@contextlib.contextmanager
def job() -> Iterator[None]:
    """Join the other ranks, if torchrun started this one."""
    torch.manual_seed(0)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@contextlib.contextmanager
def example_file(argv: list[str], name: str, make_up: Callable[[Path], None]) -> Iterator[Path]:
    """Give the file named on the command line, or else one that is the same on every rank."""
    if len(argv) > 1:
        yield Path(argv[1])
        return
    with tempfile.TemporaryDirectory() as folder:
        make_up(Path(folder, name))
        yield Path(folder, name)


class Bigram(torch.nn.Sequential):
    """The smallest language model: it scores the next token from the one before."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__(torch.nn.Embedding(vocabulary, 16), torch.nn.Linear(16, vocabulary))


def report(line: str) -> None:
    """Print on the first rank only."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(line)


def train(model: torch.nn.Module, loader: Any, epochs: int = 3) -> None:
    """Fit a classifier to batches of inputs and labels: one label a sample, or one a token."""
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for epoch in range(epochs):
        (loader if hasattr(loader, "set_epoch") else loader.sampler).set_epoch(epoch)
        totals = torch.zeros(2)
        for batch in loader:
            x, y = batch.values() if isinstance(batch, dict) else batch
            loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            totals += torch.tensor([len(y), loss.item() * len(y)])
        if dist.is_initialized():
            dist.all_reduce(totals)
        report(f"epoch {epoch}: {totals[0]:.0f} samples, loss {totals[1] / totals[0]:.3f}")
