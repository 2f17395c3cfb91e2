"""Use a FoldLoader under Hugging Face Accelerate, whose `prepare()` would split a fold again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler, prepare_data_loader
from accelerate.utils import send_to_device, synchronize_rng_states
from torch.utils.data import DataLoader

from partition._frameworks.guards import extras, is_called_by
from partition._frameworks.ranks import first_ranks_seed
from partition._order.cursors import Pass
from partition._order.schedule_cursor import ScheduleCursor, SchedulePass
from partition._serve import workers
from partition._serve.loader import FoldLoader, cursor_in, with_batch_size
from partition._serve.sampler import FoldSampler
from partition.integrations._accelerator import batch_share, data_parallel, peers, tell_deepspeed
from partition.integrations._gathering import GatheredLoader, Indices, Values
from partition.integrations._shards import Shard, is_split

__all__ = ["prepare_loader"]

_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "generator", "worker_init_fn"),
    *workers.OPTIONS,
)
_END = object()


def prepare_loader(loader: DataLoader[Values], accelerator: Accelerator) -> DataLoader[Values]:
    """Return `loader` as `accelerator.prepare(loader)` would, but with all of its rows.

    Batches arrive on the accelerator's device, gradients are synchronised on the last one, and
    `save_state` records the place in the epoch. Without `set_epoch`, each full pass moves on to
    the next epoch. `accelerator.gather_for_metrics` leaves the padding out.

    With a sampler of your own, over a whole dataset, this is collective. If the sampler is the
    same on all ranks it is split as by `accelerator.prepare`; otherwise each rank keeps its own.

    Args:
        loader: A FoldLoader, or a DataLoader whose sampler is a FoldSampler.
    """
    if isinstance(loader, Prepared):
        return loader
    if isinstance(loader, FoldLoader) and not cursor_in(loader).is_own_order:
        if loader.batch_sampler is None or cursor_in(loader).has_loaded_state:
            raise ValueError(
                "With a sampler of your own, prepare_loader needs a batch_size or a batch_sampler, "
                "and a state is loaded into the loader that it returns."
            )
        is_own = is_split(loader.batch_sampler, peers(accelerator))
        return with_sampler(loader, accelerator, is_own)
    if not isinstance(getattr(loader, "sampler", None), FoldSampler):
        raise TypeError(
            "prepare_loader takes a FoldLoader, or a DataLoader with sampler=FoldSampler(dataset). "
            "For data that is not split yet, use accelerator.prepare(); if that is a dataset with "
            "shared=, FoldLoader(dataset, sampler=...) gives the same batches here, faster."
        )
    if not isinstance(loader, FoldLoader):
        options = _options_of(loader, "sampler", "drop_last")
        loader = FoldLoader(loader.dataset, loader.batch_size, **options)
    return _with_own_order(loader, accelerator)


def _options_of(loader: DataLoader[Values], *more: str) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in (*_OPTIONS, *more) if hasattr(loader, name)}


def _with_own_order(loader: FoldLoader, accelerator: Accelerator) -> Prepared:
    cursor = cursor_in(loader)
    assert isinstance(cursor, ScheduleCursor)
    _, size = data_parallel(cursor.world, accelerator, is_movable=False)
    is_padded = cursor.sharding.dealt > cursor.sharding.count and loader.max_tokens is None
    if is_padded and not accelerator.even_batches:
        raise ValueError(
            "even_batches=False repeats no row, but these rows are padded to give every rank as "
            "many. Leave the option out; or build the dataset with fold=partition(source, "
            "pad=False); or, over a whole dataset, pass FoldLoader a sampler."
        )
    if (seed := accelerator.dataloader_config.data_seed) is not None:
        cursor.suggest_seed(partial(first_ranks_seed, seed, world=cursor.world))
    given = loader.batch_size if loader.max_tokens is None else None
    if (share := batch_share(accelerator, given, size)) < (given or 1):
        loader = with_batch_size(loader, share)
    return Prepared(loader, accelerator, given, size)


def with_sampler(loader: FoldLoader, accelerator: Accelerator, is_own: bool) -> Prepared:
    """Prepare a loader over a whole dataset. `is_own` says that its sampler is split already."""
    rank, size = data_parallel(cursor_in(loader).world, accelerator, is_movable=True)
    if is_own and accelerator.split_batches and size > 1:
        raise ValueError(
            "split_batches=True divides a batch that all ranks share, but this sampler gives each "
            "rank its own. Leave the option out, and divide the batch size yourself."
        )
    split = generator = None
    if not is_own:
        how = {"num_processes": size, "process_index": rank}
        how |= {name: getattr(accelerator, name) for name in ("split_batches", "even_batches")}
        # This checks the batch size, and seeds the sampler or puts a seedable one in its place.
        generator = prepare_data_loader(
            DataLoader(loader.dataset, batch_sampler=loader.batch_sampler),
            use_seedable_sampler=accelerator.use_seedable_sampler,
            data_seed=accelerator.dataloader_config.data_seed,
            **how,
        ).synchronized_generator
        split = partial(BatchSamplerShard, **how) if size > 1 else None
        sampler: Any = getattr(loader.batch_sampler, "sampler", None)
        if isinstance(sampler, SeedableRandomSampler) and sampler.generator is None:
            sampler.generator = torch.Generator()  # as its first pass would, after a state is read
    shard = Shard(loader.batch_sampler, split)
    options = _options_of(loader, "pad", "batch_transform")
    own = FoldLoader(loader.dataset, batch_sampler=shard, **options)
    return Prepared(own, accelerator, shard.batch_size, size, generator)


class Prepared(GatheredLoader):
    """A FoldLoader that Accelerate has registered. `batch_size` is the one that the user gave."""

    _is_accelerate_prepared = True  # so that prepare() leaves it alone
    base_dataloader: FoldLoader

    def __init__(
        self,
        loader: FoldLoader,
        accelerator: Accelerator,
        batch_size: int | None,
        size: int,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(loader, accelerator, accelerator.process_index % peers(accelerator) == 0)
        self.batch_size = batch_size
        self.cursor = cursor_in(loader)
        # save_state() has all ranks write one file, which suits a state that they have in common.
        self.use_stateful_dataloader = self.is_own_order = self.cursor.is_own_order
        self.device = accelerator.device if accelerator.device_placement else None
        self.total_batch_size = (batch_size or 1) * (1 if accelerator.split_batches else size)
        self._non_blocking = accelerator.non_blocking
        self._generator = generator
        kinds = accelerator.rng_types or ()
        self._rng_types = [kind for kind in kinds if kind != "generator" or generator is not None]
        self._ended: int | None = None  # the epoch of the last pass, if that was run to its end
        self._ahead = 0  # batches that have been made, and not handed out
        accelerator.prepare_data_loader(self)
        tell_deepspeed(accelerator, self)

    def __getattr__(self, name: str) -> Any:
        is_skipped = name == "batch_sampler" and is_called_by("accelerate.", "skip_first_batches")
        if is_skipped and (not self.is_own_order or extras(self.base_dataloader)):
            raise RuntimeError(
                "skip_first_batches would put a plain DataLoader in this one's place. Iterate the "
                "prepared loader itself: after load_state it goes on where it was."
            )
        return super().__getattr__(name)

    @property
    def total_dataset_length(self) -> int:
        """The number of rows on all ranks together."""
        if isinstance(self.cursor, ScheduleCursor):
            return self.cursor.sharding.count
        return len(self.dataset)  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        self._ended, self._ahead = None, 0
        self.base_dataloader.set_epoch(epoch)

    def state_dict(self, pending: int = 0) -> dict[str, Any]:
        """Return where the caller is, or was before the last `pending` batches."""
        if pending or self._ahead:
            return self.cursor.state_dict(pending + self._ahead)
        return self.base_dataloader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ended, self._ahead = None, 0
        self.base_dataloader.load_state_dict(state)

    def skip(self, batches: int) -> None:
        """Make the next pass begin after that many batches of this epoch."""
        synchronize_rng_states(self._rng_types, self._generator)
        self.cursor.skip(batches)

    def _steps(self) -> Iterator[tuple[Values, bool]]:
        if self._ended == self.cursor.epoch:
            self.set_epoch(self.cursor.epoch + 1)
        synchronize_rng_states(self._rng_types, self._generator)
        epoch, self._ended = self.cursor.epoch, None
        batches = iter(self.base_dataloader)
        batch = next(batches, _END)
        while batch is not _END:
            if self.is_own_order:
                is_last = self._pass().is_finished
            else:  # made a step early, as by Accelerate, so that dropout draws the same
                following = next(batches, _END)
                is_last = following is _END
                self._ahead = int(not is_last)
            self._ended = epoch if is_last else None
            if self.device is not None:
                batch = send_to_device(batch, self.device, non_blocking=self._non_blocking)
            yield batch, is_last
            batch = next(batches, _END) if self.is_own_order else following

    def _pass(self) -> Pass:
        assert self.cursor.last is not None
        return self.cursor.last

    def _batch(self) -> tuple[Indices, range]:
        current = self._pass()
        step = current.received - self._ahead - 1
        if not current.is_ordered:
            raise RuntimeError(
                "gather_for_metrics cannot tell padding from rows when batches come in any "
                "order. Leave out in_order=False."
            )
        if isinstance(current, SchedulePass):
            return current.batch(step), current.padding(step)
        size, real = self.batch_sampler.steps[step]  # type: ignore[union-attr]
        return range(size), range(real, size)
