"""A loader that Accelerate takes for its own, and whose steps are gathered with each row once.

Accelerate cuts padding from the end of the last batch. A fold's lies on several ranks, batches
under a token budget differ in size, and tensor-parallel peers hold the same rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from partition._order.shuffles import Index
from partition.integrations._accelerator import from_all, save_samplers_with

Values: TypeAlias = Any  # a batch, or what a model made of one
Indices: TypeAlias = Sequence[int] | Index


class GatheredLoader(DataLoader[Values]):
    """Has the attributes that Accelerate reads from a loader, and all others of the one it wraps.

    Args:
        is_counted: False on a process whose batches another has too.
    """

    end_of_dataloader = False
    remainder = 0

    def __init__(self, loader: DataLoader[Values], accelerator: Accelerator, is_counted: bool):
        if accelerator.dispatch_batches and accelerator.num_processes > 1:
            raise ValueError(
                "dispatch_batches=True has rank 0 read every batch and send it on, but each rank "
                "of a FoldLoader reads its own. Leave the option out."
            )
        self.base_dataloader = loader
        self.gradient_state = accelerator.gradient_state
        self.noted: list[Indices] | None = None  # if a list, gets each step's indices that count
        self._accelerator = accelerator
        self._is_counted = is_counted
        self._kept: list[list[bool]] | None = None
        if (
            getattr(stock := accelerator.gather_for_metrics, "func", None)
            is not _gather_for_metrics
        ):
            accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator, stock)
            save_samplers_with(accelerator)

    def __getattr__(self, name: str) -> Any:
        if name == "base_dataloader":  # while being unpickled
            raise AttributeError(name)
        return getattr(self.base_dataloader, name)

    def __len__(self) -> int:
        return len(self.base_dataloader)

    def _steps(self) -> Iterator[tuple[Values, bool]]:
        """Yield each batch, and whether it is the last."""
        raise NotImplementedError

    def _batch(self) -> tuple[Indices, range]:
        """Return this step's indices, and where among them the padding is."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Values]:  # type: ignore[override]
        self.end_of_dataloader = False
        self.gradient_state._add_dataloader(self)
        try:
            for batch, is_last in self._steps():
                self.end_of_dataloader, self._kept = is_last, None
                if self.noted is not None:
                    self.noted.append(list(compress(self._batch()[0], self._own_flags())))
                yield batch
        finally:
            self.gradient_state._remove_dataloader(self)

    def _own_flags(self) -> list[bool]:
        indices, padding = self._batch()
        return [self._is_counted and place not in padding for place in range(len(indices))]

    def _flags(self) -> list[list[bool]]:
        """Return which samples of this step count on each process. Collective, once a step."""
        if self._kept is None:
            pooled = self.pooled(torch.tensor(self._own_flags(), dtype=torch.int64))
            self._kept = [theirs.bool().tolist() for theirs in pooled]
        return self._kept

    def pooled(self, numbers: torch.Tensor) -> list[torch.Tensor]:
        """Return each process's numbers, of which none is negative. Collective."""
        accelerator = self._accelerator
        padded = accelerator.pad_across_processes(numbers.to(accelerator.device), pad_index=-1)
        parts = accelerator.gather(padded).cpu().chunk(accelerator.num_processes)
        return [part[part >= 0] for part in parts]

    def gather(self, values: Values, by_object: bool) -> Values:
        """Do what `gather_for_metrics` does."""
        if by_object or not _are_tensors(values):
            return self._gather_objects(values)
        accelerator, kept = self._accelerator, self._flags()
        most = max(map(len, kept))
        mask = torch.tensor([flags + [False] * (most - len(flags)) for flags in kept]).flatten()
        is_uneven = any(len(flags) != most for flags in kept)

        def gather(tensor: torch.Tensor) -> Values:
            padded = accelerator.pad_across_processes(tensor) if is_uneven else tensor
            gathered = accelerator.gather(padded.contiguous())
            has_rows = tensor.ndim and gathered.shape[:1] == mask.shape
            return gathered[mask.to(gathered.device)] if has_rows else gathered

        return recursively_apply(gather, values)

    def _gather_objects(self, values: Values) -> list[Values]:
        pooled = list(zip(from_all(values), self._flags(), strict=True))
        if any(len(theirs) != len(flags) for theirs, flags in pooled):
            return [held for theirs, _ in pooled for held in theirs]
        return [held for theirs, flags in pooled for held in compress(theirs, flags)]

    def gather_for_trainer(self, repeats: int, by_object: bool, values: Values) -> Values:
        """Gather a step of Trainer's, whose loss comes `repeats` times whatever the batch's size.

        Tensors stay tensors, also among objects.
        """
        size = len(self._batch()[0])
        if isinstance(values, torch.Tensor) and values.shape == (repeats,) != (size,):
            values = values[:1].repeat(size)
        if _are_tensors(values) and not by_object:
            return self.gather(values, False)

        def gather(held: Values) -> Values:
            if isinstance(held, torch.Tensor):
                parts = self._gather_objects(torch.atleast_1d(held).cpu())
                return torch.stack(parts).to(held.device)
            if len(held) == size:
                return self._gather_objects(held)
            return [self.gather_for_trainer(size, by_object, each) for each in held]

        return tree_map(gather, values, is_leaf=lambda held: isinstance(held, list))


def _are_tensors(values: object) -> bool:
    if isinstance(values, Mapping | list | tuple):
        return all(map(_are_tensors, values.values() if isinstance(values, Mapping) else values))
    return isinstance(values, torch.Tensor)


def _gather_for_metrics(
    accelerator: Accelerator,
    stock: Callable[..., Values],
    input_data: Values,
    use_gather_object: bool = False,
) -> Values:
    loader = accelerator.gradient_state.active_dataloader
    if not isinstance(loader, GatheredLoader) or accelerator.num_processes == 1:
        return stock(input_data, use_gather_object=use_gather_object)
    return loader.gather(input_data, use_gather_object)
