"""FoldLoader: a DataLoader over a fold, which can exchange rows and resume mid-epoch."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

from partition._order.checks import share
from partition._order.fold import origin_of
from partition._serve.batcher import Batcher, runs
from partition._serve.dataset import PreloadedDataset
from partition._serve.sampler import FoldSampler, cursor_of
from partition._serve.workers import WORTH_SHARING, Workers
from partition._store.pages import trim_heap
from partition.integrations import _lightning

_AT_ONCE_BYTES = 576 << 10  # what stays in the processor's cache
_WORTH_A_WORKER = 1 << 20  # gathering less takes less time than receiving it from a worker would


class FoldLoader(DataLoader[Any]):
    """Gives the batches of `DataLoader(dataset, sampler=FoldSampler(dataset))`, faster.

    >>> loader = FoldLoader(PreloadedDataset(range(5)), batch_size=3, shuffle=True)
    >>> loader.set_epoch(0)
    >>> list(loader)
    [tensor([4, 0, 1]), tensor([3, 2])]

    Args:
        dataset: Any dataset with a `.fold`.
        exchange: The share of each fold to trade with the other ranks in `set_epoch`. At 1.0
            every epoch has `DistributedSampler`'s order.
        **dataloader_options: As for `DataLoader`. Small batches of stored samples are gathered
            in this process whatever `num_workers` says, since a worker would only add delay.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        *,
        exchange: float = 0.0,
        **dataloader_options: Any,
    ) -> None:
        # Frameworks rebuild a loader around the sampler or the batch sampler that it had.
        sampler = dataloader_options.pop("sampler", None)
        batch_sampler = dataloader_options.get("batch_sampler")
        if batch_sampler is not None:
            order = getattr(batch_sampler, "sampler", None)
        else:
            order = sampler = (
                FoldSampler(dataset, shuffle=bool(shuffle)) if sampler is None else sampler
            )
        if not isinstance(order, FoldSampler) or order.dataset is not dataset:
            raise ValueError(
                "FoldLoader orders the rows itself, so it takes no sampler but its dataset's "
                f"FoldSampler. Leave that out, or use a DataLoader. {_lightning.REPLACED_SAMPLER}"
            )
        self._cursor = cursor_of(order)
        if share("exchange", exchange):
            _require_exchangeable(dataset, exchange)
            self._cursor.exchange = float(exchange)
        super().__init__(dataset, batch_size, sampler=sampler, **dataloader_options)
        self._workers: Workers | None = None  # if they persist
        self._has_seeded = False
        names = ("state_dict", "load_state_dict")
        own = [name for name in names if getattr(type(self), name) is getattr(FoldLoader, name)]
        _lightning.adapt(vars(self), {name: getattr(self._cursor, name) for name in own})

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. With `exchange=` this is collective, and moves the rows."""
        order = self.sampler if isinstance(self.sampler, FoldSampler) else self._cursor
        order.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not isinstance(self.sampler, FoldSampler):
            return super().__iter__()
        # A stock loader draws its workers' seed here, and dropout's masks come after that draw.
        source = self.generator or torch.default_generator
        generator = torch.Generator(source.device).set_state(source.get_state())
        if not (self._has_seeded and self.persistent_workers):
            torch.empty((), dtype=torch.int64, device=source.device).random_(generator=source)
        self._has_seeded = True
        return self._batches(generator)

    def _batches(self, generator: torch.Generator) -> Iterator[Any]:
        # This runs at the first next(), since frameworks may call iter() before set_epoch().
        cursor, size = self._cursor, self.batch_size or 1
        current, expect = cursor.begin(), cursor.holder.expect
        if cursor.holder.length > 1 << 18:
            trim_heap()  # the whole order was needed for a moment
        indices, longest, padding = current.order
        if self.drop_last:
            indices = indices[: len(indices) - len(indices) % size]
            current.order = type(current.order)(indices, longest - longest % size, padding)
        current.is_counted = True
        current.is_ordered = not self.num_workers or getattr(self, "in_order", True)
        batches, is_persistent = self._deliver(indices, size, generator), self.persistent_workers
        for _ in range(0, len(indices), size):
            expect(current.generation)
            if is_persistent and cursor.current not in (current, None):
                raise RuntimeError("A newer pass has taken over this loader's persistent workers.")
            batch = next(batches)
            current.received += size
            yield batch
        next(batches, None)  # lets workers end
        current.received += current.left

    def _deliver(self, indices: Any, size: int, generator: torch.Generator) -> Iterator[Any]:
        batcher = Batcher(self.dataset, self.collate_fn, self.batch_size is not None)
        count = self.num_workers if self._needs_workers(batcher, size) else 0
        if not count and not self.pin_memory:
            parts = runs(indices, size, batcher.rows_in(_AT_ONCE_BYTES))
            return chain.from_iterable(map(batcher.batches, parts))
        workers = self._workers or Workers(self, batcher, count, generator)
        self._workers = workers if count and self.persistent_workers else None
        # Where random numbers may be drawn, each batch must go to the worker that stock's would.
        rows = batcher.rows_in(WORTH_SHARING // 2) if workers.batcher.is_gathered else 1
        return workers.batches(runs(indices, size, rows))

    def _needs_workers(self, batcher: Batcher, size: int) -> bool:
        if batcher.placement is None or not batcher.is_gathered or self.worker_init_fn is not None:
            return True
        store = batcher.placement.store
        waits_for_disk = (
            store.segment.folder and store.nbytes > psutil.virtual_memory().available / 16
        )
        is_large = batcher.placement.row_bytes * size >= _WORTH_A_WORKER
        return bool(waits_for_disk) or is_large or store.needs_decoding

    def state_dict(self) -> dict[str, Any]:
        """Return where the caller is: a few JSON values, the same on every rank.

        `state["epoch"]` is the epoch to go on with.
        """
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, in a world of any size."""
        self._cursor.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_cursor" not in state:  # pickled by the first release
            for name in ("_delivery", "_progress", "state_dict", "load_state_dict"):
                vars(self).pop(name, None)
            self._cursor, self._workers = cursor_of(vars(self).pop("_order")), None


def _require_exchangeable(dataset: Any, fraction: float) -> None:
    if not isinstance(dataset, PreloadedDataset):
        raise TypeError(
            f"exchange= moves a PreloadedDataset's samples, and cannot reach those of a "
            f"{type(dataset).__name__}. Subclass PreloadedDataset, or pass your reader as load=."
        )
    if fraction == 1 and not origin_of(dataset.fold).sharding.shuffle:
        warnings.warn(
            "The fold was made with shuffle=False, so exchange=1.0 gives every epoch the same "
            "rows in the same order.",
            stacklevel=3,
        )
