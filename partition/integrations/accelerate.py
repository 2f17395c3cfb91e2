"""Use a fold under Hugging Face Accelerate, whose `prepare()` would split it again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader

from partition._serve import workers
from partition._serve.loader import FoldLoader
from partition._serve.sampler import FoldSampler, cursor_of

__all__ = ["prepare_loader"]

_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "drop_last",
    "generator",
    "worker_init_fn",
    *workers.OPTIONS,
)


def prepare_loader(loader: DataLoader[Any], accelerator: Any) -> DataLoader[Any]:
    """Return `loader` as `accelerator.prepare(loader)` would, but with all of its rows.

    Batches arrive on the accelerator's device, gradients are synchronised on the last one, and
    `save_state` records the place in the epoch. Without `set_epoch`, each full pass moves on to
    the next epoch. `accelerator.gather_for_metrics` leaves the fold's padding out.

    Args:
        loader: A FoldLoader, or a DataLoader whose sampler is a FoldSampler.
    """
    if isinstance(loader, _Prepared):
        return loader
    if not isinstance(getattr(loader, "sampler", None), FoldSampler):
        raise TypeError(
            "prepare_loader takes a FoldLoader, or a DataLoader with sampler=FoldSampler(dataset). "
            "For data that is not split yet, use accelerator.prepare()."
        )
    if not isinstance(loader, FoldLoader):
        options = {name: getattr(loader, name) for name in _OPTIONS if hasattr(loader, name)}
        loader = FoldLoader(loader.dataset, loader.batch_size, sampler=loader.sampler, **options)
    if getattr(accelerator.gather_for_metrics, "func", None) is not _gather_for_metrics:
        stock = accelerator.gather_for_metrics
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator, stock)
    return accelerator.prepare_data_loader(_Prepared(loader, accelerator))  # type: ignore[no-any-return]


class _Prepared(DataLoader[Any]):
    """A FoldLoader, with the attributes that Accelerate reads from a loader of its own."""

    _is_accelerate_prepared = True  # so that prepare() registers it, and leaves it alone
    use_stateful_dataloader = True  # so that save_state() asks for its state
    end_of_dataloader = False
    remainder = 0

    def __init__(self, loader: FoldLoader, accelerator: Any) -> None:
        self.base_dataloader, self.cursor = loader, cursor_of(loader.sampler)  # type: ignore[arg-type]
        self.gradient_state = accelerator.gradient_state
        self.device = accelerator.device if accelerator.device_placement else None
        self._non_blocking = accelerator.non_blocking
        self._has_ended = False
        self._span = range(0)  # of the last batch, in its pass

    def __getattr__(self, name: str) -> Any:
        if name == "base_dataloader":  # while being unpickled
            raise AttributeError(name)
        return getattr(self.base_dataloader, name)

    def __len__(self) -> int:
        return len(self.base_dataloader)

    @property
    def total_batch_size(self) -> int:
        return (self.batch_size or 1) * self.cursor.world.size

    def set_epoch(self, epoch: int) -> None:
        self._has_ended = False
        self.base_dataloader.set_epoch(epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._has_ended = False
        self.base_dataloader.load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        loader, size = self.base_dataloader, self.batch_size or 1
        if self._has_ended and (self.cursor.shuffle or self.cursor.exchange):
            self.set_epoch(self.cursor.epoch + 1)
        self.end_of_dataloader = False
        self.gradient_state._add_dataloader(self)
        try:
            for batch in loader:
                current = self.cursor.current
                assert current is not None
                self._span = range(
                    current.received - size, min(current.received, len(current.order.indices))
                )
                left = len(current.order.indices) - current.received
                self._has_ended = self.end_of_dataloader = left < (size if self.drop_last else 1)
                if self.device is not None:
                    batch = send_to_device(batch, self.device, non_blocking=self._non_blocking)
                yield batch
        finally:
            self.gradient_state._remove_dataloader(self)


def _gather_for_metrics(
    accelerator: Any, stock: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    """Accelerate cuts padding from the end of the last batch. A fold's lies on several ranks."""
    gathered, loader = stock(*args, **options), accelerator.gradient_state.active_dataloader
    if not isinstance(loader, _Prepared):
        return gathered
    sharding, current = loader.cursor.sharding, loader.cursor.current
    if current is None or sharding.dealt <= sharding.count:
        return gathered
    flags = [int(position != current.order.padding) for position in loader._span]
    is_real = accelerator.gather(torch.tensor(flags, device=accelerator.device)).bool()
    return gathered if is_real.all() else _only(gathered, is_real)


def _only(gathered: Any, is_real: torch.Tensor) -> Any:
    if isinstance(gathered, torch.Tensor):
        return gathered[is_real] if gathered.shape[:1] == is_real.shape else gathered
    if isinstance(gathered, Mapping):
        return {key: _only(held, is_real) for key, held in gathered.items()}
    if all(isinstance(held, torch.Tensor) for held in gathered) or isinstance(gathered, tuple):
        return type(gathered)(_only(held, is_real) for held in gathered)
    if len(gathered) != len(is_real):
        return gathered
    return [held for held, keep in zip(gathered, is_real.tolist(), strict=True) if keep]
