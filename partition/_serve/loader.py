"""FoldLoader: a DataLoader that gathers whole batches, and resumes mid-epoch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

from partition._order.checks import share, whole_number
from partition._order.cursor import Cursor
from partition._order.fold import origin_of
from partition._order.sampler_cursor import SamplerCursor
from partition._serve.dataset import PreloadedDataset, placement_of
from partition._serve.delivery import Delivery
from partition._serve.ordering import configure, is_whole, view_digest
from partition._serve.parts import leaves
from partition._serve.sampler import FoldSampler, cursor_of
from partition.integrations import _callers, _lightning, _lightning_state


class FoldLoader(DataLoader[Any]):
    """Gives the batches of `DataLoader(dataset, sampler=FoldSampler(dataset))`, faster.

    >>> loader = FoldLoader(PreloadedDataset(range(5)), batch_size=3, shuffle=True)
    >>> loader.set_epoch(0)
    >>> list(loader)
    [tensor([4, 0, 1]), tensor([3, 2])]

    Args:
        dataset: Any dataset with a `.fold`, or Subsets and ConcatDatasets of whole ones.
        exchange: The share of each fold to trade with the other ranks in `set_epoch`. At 1.0
            every epoch has `DistributedSampler`'s order.
        seed: Seeds the order. By default the fold's, or the framework's for a default fold.
        weights: One for each index, or the name of a stored field. Rows are drawn by them.
        max_tokens: Make batches of similar length, whose samples times the longest is at most this.
            Over a fold, making the loader is then collective.
        pad: What sequences of unequal length are padded with, or a dict of that by field.
        batch_transform: Runs on each collated batch.
        **dataloader_options: As for `DataLoader`. A whole dataset takes any `sampler` or
            `batch_sampler`. Small batches of stored samples are gathered in this process whatever
            `num_workers` says, since a worker would only add delay.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        *,
        exchange: float = 0.0,
        seed: int | None = None,
        weights: Any = None,
        max_tokens: int | None = None,
        pad: Any = None,
        batch_transform: Callable[[Any], Any] | None = None,
        **dataloader_options: Any,
    ) -> None:
        # Frameworks rebuild a loader from these attributes, around the sampler that it had.
        self.seed, self.weights, self.max_tokens = seed, weights, max_tokens
        self.pad, self.batch_transform = pad, batch_transform
        sampler, batch_sampler = map(dataloader_options.get, ("sampler", "batch_sampler"))
        inner = getattr(batch_sampler, "sampler", None)
        if _lightning.is_predicting(batch_sampler) and isinstance(inner, FoldSampler):
            if max_tokens is not None:
                _lightning.predict_by_tokens(batch_sampler, cursor_of(inner))
            self.seed = self.weights = self.max_tokens = None  # the sampler's cursor has them
            exchange = 0.0
        _check_batching(self, batch_size, dataloader_options)
        if sampler is None and batch_sampler is None:
            is_drawn = weights is not None or max_tokens is not None
            sampler = FoldSampler(dataset, shuffle=bool(shuffle) or is_drawn)
            dataloader_options["sampler"] = sampler
        order = sampler if batch_sampler is None else inner
        is_ours = isinstance(order, FoldSampler) and order.dataset is dataset
        self._cursor: Cursor | SamplerCursor
        if is_ours and not (batch_sampler is not None and is_whole(dataset)):
            self._cursor = self._own_order(dataset, order, exchange, batch_size)  # type: ignore[arg-type]
            super().__init__(dataset, batch_size, **dataloader_options)
        else:
            _check_users_order(self, dataset, exchange)
            super().__init__(dataset, batch_size, shuffle, **dataloader_options)
            ours = next(leaf for leaf in leaves(dataset) if isinstance(leaf, PreloadedDataset))
            is_batched, world = self.batch_sampler is not None, placement_of(ours).world
            indices = self.batch_sampler if is_batched else self.sampler
            self._cursor = SamplerCursor(
                indices, is_batched, len(dataset), world, view_digest(dataset)
            )
        self._delivery = Delivery()
        names = ("state_dict", "load_state_dict")
        own = [name for name in names if getattr(type(self), name) is getattr(FoldLoader, name)]
        methods = {name: partial(getattr(_lightning_state, name), self._cursor) for name in own}
        _lightning.adapt(vars(self), methods)

    @property
    def _is_accelerate_prepared(self) -> bool:
        _callers.check_replacement(self)
        return False

    def _own_order(
        self, dataset: Any, sampler: FoldSampler, exchange: float, size: int | None
    ) -> Cursor:
        cursor = cursor_of(sampler)
        if share("exchange", exchange) and not (
            cursor.holder.is_whole and not hasattr(dataset, "fold")
        ):
            _require_exchangeable(dataset, exchange)
            cursor.exchange = float(exchange)
        if self.seed is not None:
            cursor.seed = whole_number("seed", self.seed)
        configure(
            cursor, dataset, self.weights, self.max_tokens, size if size != 1 else None, self.pad
        )
        return cursor

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. With `exchange=` this is collective, and moves the rows."""
        is_own = isinstance(self._cursor, Cursor) and isinstance(self.sampler, FoldSampler)
        (self.sampler if is_own else self._cursor).set_epoch(epoch)  # type: ignore[union-attr]

    def __len__(self) -> int:
        return super().__len__() if self.max_tokens is None else self._cursor.steps()  # type: ignore[union-attr]

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        _lightning_state.expect_late_state()
        return self._delivery.start(self, self._cursor)

    def state_dict(self) -> dict[str, Any]:
        """Return where the caller is, as JSON values. For our own orders all ranks' are the same.

        `state["epoch"]` is the epoch to go on with.
        """
        return _lightning_state.state_dict(self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`: for our own orders, in a world of any size."""
        _lightning_state.load_state_dict(self._cursor, state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_cursor" not in state:  # pickled by the first release
            for name in ("_progress", "_has_seeded", "state_dict", "load_state_dict"):
                vars(self).pop(name, None)
            self.seed = self.weights = self.max_tokens = self.pad = self.batch_transform = None
            self._cursor, self._delivery = cursor_of(vars(self).pop("_order")), Delivery()


def cursor_in(loader: FoldLoader) -> Cursor | SamplerCursor:
    return loader._cursor


def _check_batching(loader: FoldLoader, batch_size: int | None, options: dict[str, Any]) -> None:
    if loader.batch_transform is not None and not callable(loader.batch_transform):
        raise TypeError(f"batch_transform must be a function, not {loader.batch_transform!r}.")
    if isinstance(loader.pad, bool):
        raise TypeError(
            f"pad={loader.pad} is no switch: it would pad with {loader.pad:d}. Pass the value to "
            "pad with, such as pad=0, or leave pad= out."
        )
    if loader.pad is not None:
        _check_pad(loader.pad)
        if options.get("collate_fn") not in (None, default_collate) or batch_size is None:
            raise ValueError(
                "pad= is part of the default collation, so it takes no collate_fn and needs a "
                "batch_size. For further work on a padded batch, pass batch_transform=."
            )
    if loader.max_tokens is not None and (options.get("drop_last") or batch_size is None):
        raise ValueError(
            "max_tokens= makes its own batches and leaves no row out. Leave out drop_last=True "
            "and batch_size=None."
        )
    if options.get("batch_sampler") is not None and loader.max_tokens is not None:
        raise ValueError("max_tokens= and batch_sampler= both make batches. Pass one of them.")


def _check_pad(pad: Any) -> None:
    if isinstance(pad, Mapping):
        for value in pad.values():
            _check_pad(value)
    elif not isinstance(pad, Number | np.bool_):
        raise TypeError(f"pad= takes a number, or a dict from field to number, not {pad!r}.")


def _check_users_order(loader: FoldLoader, dataset: Any, exchange: float) -> None:
    if not is_whole(dataset):
        raise ValueError(
            "Over a fold, FoldLoader orders the rows itself, and takes no sampler but the "
            "dataset's FoldSampler. For a sampler of your own, make the dataset whole with "
            'shared=True or shared="job". To stay with folds, pass weights= or max_tokens=. '
            + _lightning.REPLACED_SAMPLER
        )
    given = {"weights": loader.weights, "max_tokens": loader.max_tokens, "seed": loader.seed}
    for name in (
        name
        for name, value in (given | {"exchange": exchange or None}).items()
        if value is not None
    ):
        raise ValueError(
            f"{name}= is for FoldLoader's own order, which a sampler replaces. Pass one of them."
        )


def _require_exchangeable(dataset: Any, fraction: float) -> None:
    if not isinstance(dataset, PreloadedDataset):
        raise TypeError(
            f"exchange= moves a PreloadedDataset's samples, and cannot reach those of a "
            f"{type(dataset).__name__}. Build it with PreloadedDataset.build_once, or pass your "
            "reader as load=."
        )
    if fraction == 1 and not origin_of(dataset.fold).sharding.shuffle:
        warnings.warn(
            "The fold was made with shuffle=False, so exchange=1.0 gives every epoch the same "
            "rows in the same order.",
            stacklevel=4,
        )
