"""FoldLoader: a DataLoader that gathers whole batches, and resumes mid-epoch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, default_collate

from partition._frameworks import agreement, checkpoints, guards, lightning
from partition._order.checks import share, whole_number
from partition._order.cursors import Batching, Cursor, Pass, RowMap
from partition._order.sampler_cursor import SamplerCursor
from partition._order.schedule_cursor import ScheduleCursor, SchedulePass
from partition._order.shuffles import Index
from partition._order.world import job_world
from partition._serve import schedules, workers
from partition._serve.batcher import Batcher
from partition._serve.dataset import PreloadedDataset
from partition._serve.iterator import Begun, LoaderIterator
from partition._serve.parts import fold_of
from partition._serve.row_maps import is_cached, is_whole, row_map_of, source_rows
from partition._serve.sampler import FoldSampler, begin_pass, consult_framework, cursor_of
from partition._system.pickles import Stored

_STATE_METHODS = ("state_dict", "load_state_dict")


class FoldLoader(Stored, DataLoader[Any], stored_as="FoldLoader"):
    """Gives the batches of `DataLoader(dataset, sampler=FoldSampler(dataset))`, faster.

    >>> loader = FoldLoader(PreloadedDataset(range(5)), batch_size=3, shuffle=True)
    >>> loader.set_epoch(0)
    >>> list(loader)
    [tensor([4, 0, 1]), tensor([3, 2])]

    Args:
        dataset: Any dataset with a `.fold`; a CachedDataset; or Subsets and ConcatDatasets of
            whole or cached ones.
        exchange: The share of each fold to trade with the other ranks in `set_epoch`. At 1.0
            every epoch has `DistributedSampler`'s order.
        seed: Seeds the order. By default the fold's, or the framework's for a default fold.
        weights: One for each row of the source or each index, or the name of a stored field.
            Rows are drawn by them.
        max_tokens: Make batches of similar length, whose samples times the longest is at most this.
            Over a fold, making the loader is then collective.
        pad: What sequences of unequal length are padded with, or a dict of that by field.
        batch_transform: Runs on each collated batch.
        **dataloader_options: As for `DataLoader`. A whole or cached dataset takes any `sampler` or
            `batch_sampler`. Small batches of stored samples are gathered in this process whatever
            `num_workers` says, since a worker would only add delay.
    """

    _packed = ("_iterator", *_STATE_METHODS)
    _cursor: Cursor  # has the epoch and the state
    _reader: Cursor  # gives the batches: the same, unless a user's code stands around a FoldSampler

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
        self.seed = seed
        self.weights = weights
        self.max_tokens = max_tokens
        self.pad = pad
        self.batch_transform = batch_transform
        options = dataloader_options
        sampler, batch_sampler = options.get("sampler"), options.get("batch_sampler")
        if prediction := lightning.prediction_record(batch_sampler):
            super().__init__(dataset, batch_size, **options)
            self._cursor = self._reader = cursor_of(prediction.sampler)
            return
        _check_batching(self, batch_size, options)
        if sampler is None and batch_sampler is None:
            is_drawn = weights is not None or max_tokens is not None
            sampler = options["sampler"] = FoldSampler(dataset, shuffle=bool(shuffle) or is_drawn)
            # On several ranks users give each its own generator, to seed the workers.
            is_alone = sampler.num_replicas == job_world().size == 1
            if seed is None and options.get("generator") is not None and is_alone:
                seed = options["generator"].initial_seed() % 2**63
        order: Any = sampler if batch_sampler is None else getattr(batch_sampler, "sampler", None)
        is_ours = isinstance(order, FoldSampler) and order.dataset is dataset
        is_plain = getattr(type(order), "__iter__", None) is FoldSampler.__iter__
        is_wrapped = batch_sampler is not None or not is_plain
        if is_ours and not (is_wrapped and is_whole(dataset)):
            super().__init__(dataset, batch_size, **options)
            self._cursor = self._reader = self._own_order(cursor_of(order), exchange, seed)
            if is_wrapped:
                self._reader = self._sampler_cursor(self._cursor.rows)
        else:
            _check_users_order(self, dataset, exchange)
            super().__init__(dataset, batch_size, shuffle, **options)
            self._cursor = self._reader = self._sampler_cursor(row_map_of(dataset, shuffle=False))
        self._adapt()

    def _sampler_cursor(self, rows: RowMap) -> SamplerCursor:
        dataset: Any = self.dataset
        return SamplerCursor(self._index_sampler, self._auto_collation, dataset, rows)

    def _own_order(
        self, cursor: ScheduleCursor, exchange: float, seed: int | None
    ) -> ScheduleCursor:
        is_view = cursor.rows.is_whole and fold_of(self.dataset) is None  # dealt anew anyway
        if share("exchange", exchange) and not is_view:
            _require_exchangeable(self.dataset)
            cursor.exchange = float(exchange)
        if seed is not None:
            cursor.seed = whole_number("seed", seed)
        if self.weights is not None:
            schedules.set_weights(cursor, self.dataset, self.weights)
        if self.max_tokens is not None:
            max_rows = self.batch_size if self.batch_size != 1 else None
            schedules.set_budget(cursor, self.dataset, self.max_tokens, max_rows, self.pad)
        cursor.batching = self._batching
        return cursor

    def _adapt(self) -> None:
        names = [n for n in _STATE_METHODS if getattr(type(self), n) is getattr(FoldLoader, n)]
        lightning.adapt(
            vars(self), {n: partial(getattr(checkpoints, n), self._cursor) for n in names}
        )

    @property
    def _batching(self) -> Batching:
        if prediction := lightning.prediction_record(self.batch_sampler):
            return Batching(prediction.batch_size, keeps_padding=False)
        return Batching(self.batch_size or 1, self.drop_last)

    @property
    def _is_accelerate_prepared(self) -> bool:
        guards.check_replacement(self)
        return False

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. With `exchange=` this is collective, and moves the rows.

        If it is never called, each finished pass begins the next epoch.
        """
        sampler: Any = getattr(self.batch_sampler, "sampler", self.sampler)
        (sampler if self._cursor.is_own_order else self._cursor).set_epoch(epoch)

    def __len__(self) -> int:
        return self._reader.steps(self._batching)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        checkpoints.expect_late_state()
        reader, batching = self._reader, self._batching
        consult_framework(reader, checks_mesh=False)  # Lightning would hide an error from here
        batcher = Batcher(
            self.dataset, self.collate_fn, self._auto_collation, self.pad, self.batch_transform
        )
        size: float = self.batch_size or (64 if self._auto_collation else 1)
        if self.max_tokens is not None:
            size = len(self.sampler) / max(1, len(self))  # type: ignore[arg-type]
        has_workers = self.num_workers > 0 and workers.are_needed(self, batcher, size)
        prediction = lightning.prediction_record(self.batch_sampler)
        begin = partial(_begin, self._cursor, reader, batching, prediction)
        iterator = LoaderIterator(self, batcher, reader, batching, begin, has_workers)
        if self.persistent_workers:
            self._iterator = iterator  # type: ignore[assignment]
        return iterator

    def state_dict(self) -> dict[str, Any]:
        """Return where the caller is, as JSON values. For our own orders all ranks' are the same.

        `state["epoch"]` is the epoch to go on with.
        """
        return checkpoints.state_dict(self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`: for our own orders, in a world of any size."""
        checkpoints.load_state_dict(self._cursor, state)

    def _pack(self) -> dict[str, object]:
        return {}

    def _unpack(self, values: dict[str, Any]) -> None:
        self._iterator = None

    def _upgrade(self, state: Any) -> None:
        from partition._legacy.loaders import loader_attributes

        vars(self).update(loader_attributes(state))

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._adapt()


def _begin(
    cursor: Cursor,
    reader: Cursor,
    batching: Batching,
    prediction: lightning.Prediction | None,
    opened: Pass | None,
) -> Begun:
    current = begin_pass(reader, batching, opened)
    if not isinstance(cursor, ScheduleCursor):
        return Begun(current, lambda: None, agreement.Check(None, ""))
    current.keep_up(1)  # a FoldSampler inside another may yet exchange the rows
    world, facts, epoch = cursor.common_facts()
    if prediction is not None and isinstance(current, SchedulePass):
        rows = source_rows(prediction.sampler.dataset, current.order.indices)
        prediction.batches[:] = (rows[current.cut(step)].tolist() for step in range(current.steps))
    check = agreement.begin(world, facts, None if epoch is None else cursor.epoch)
    return Begun(current, partial(cursor.rows.expect, cursor.rows.generation), check)


def cursor_in(loader: FoldLoader) -> Cursor:
    return loader._cursor


def with_batch_size(loader: FoldLoader, size: int) -> FoldLoader:
    """Return a loader that goes on with the same order in batches of another size."""
    other = loader.__copy__()
    batches = BatchSampler(loader.sampler, size, loader.drop_last)
    vars(other).update(batch_size=size, batch_sampler=batches, _iterator=None)
    if isinstance(other._cursor, ScheduleCursor):
        other._cursor.batching = other._batching
    return other


def rows_of_last_pass(loader: FoldLoader) -> Index:
    """Return the source's row for each sample that the loader's last pass has delivered."""
    last = loader._reader.last
    if last is None:
        raise ValueError("The loader has made no pass yet. Iterate it, and then pass its outputs.")
    fold = last.fold if isinstance(last, SchedulePass) else None
    return source_rows(loader.dataset, last.delivered(), fold)


def _check_batching(
    loader: FoldLoader, batch_size: int | None, options: Mapping[str, object]
) -> None:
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


def _check_pad(pad: object) -> None:
    if isinstance(pad, Mapping):
        for value in pad.values():
            _check_pad(value)
    elif not isinstance(pad, Number | np.bool_):
        raise TypeError(f"pad= takes a number, or a dict from field to number, not {pad!r}.")


def _check_users_order(loader: FoldLoader, dataset: object, exchange: float) -> None:
    if not (is_whole(dataset) or is_cached(dataset)):
        raise ValueError(
            "Over a fold, FoldLoader orders the rows itself, and takes no sampler but the "
            "dataset's FoldSampler. For a sampler of your own, make the dataset whole with "
            'shared=True or shared="job". To stay with folds, pass weights= or max_tokens=. '
            + lightning.REPLACED_SAMPLER
        )
    given = {"weights": loader.weights, "max_tokens": loader.max_tokens, "seed": loader.seed}
    for name, value in (given | {"exchange": exchange or None}).items():
        if value is not None:
            raise ValueError(
                f"{name}= is for FoldLoader's own order, which a sampler replaces. Pass one of "
                "them."
            )


def _require_exchangeable(dataset: object) -> None:
    if not isinstance(dataset, PreloadedDataset):
        fix = "Build it with PreloadedDataset.build_once, or pass your reader as load=."
        if is_cached(dataset):
            fix = "Pass sampler=DistributedSampler(dataset); each machine then caches every row."
        raise TypeError(
            "exchange= moves a PreloadedDataset's samples, and cannot reach those of a "
            f"{type(dataset).__name__}. {fix}"
        )
