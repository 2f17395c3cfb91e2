"""Use a FoldLoader under Hugging Face Accelerate, whose `prepare()` would split a fold again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler, prepare_data_loader
from accelerate.utils import send_to_device, synchronize_rng_states
from torch.utils.data import DataLoader

from partition._frameworks.callers import is_called_by
from partition._frameworks.guards import extras
from partition._frameworks.ranks import first_ranks_seed, require_data_parallel
from partition._order.cursors import Pass
from partition._order.schedule_cursor import ScheduleCursor, SchedulePass
from partition._order.shuffles import Index
from partition._order.world import SUBGROUP, World
from partition._serve import workers
from partition._serve.loader import FoldLoader, cursor_in, with_batch_size
from partition._serve.sampler import FoldSampler
from partition.integrations import _accelerator, _gathering
from partition.integrations._shards import Shard, is_split

__all__ = ["prepare_loader"]

_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "generator", "worker_init_fn"),
    *workers.OPTIONS,
)
_END = object()


def prepare_loader(loader: DataLoader[Any], accelerator: Accelerator) -> DataLoader[Any]:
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
        is_own = is_split(loader.batch_sampler, _accelerator.peers(accelerator))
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


def _options_of(loader: DataLoader[Any], *more: str) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in (*_OPTIONS, *more) if hasattr(loader, name)}


def data_parallel(world: World, accelerator: Accelerator, is_movable: bool) -> tuple[int, int]:
    """Return the rank and size by which rows are dealt, refusing a world at odds with the mesh.

    Args:
        is_movable: Whether the rows can be dealt by another world than their dataset's.
    """
    peers = _accelerator.peers(accelerator)
    rank, size = accelerator.process_index // peers, accelerator.num_processes // peers
    if is_movable and (peers > 1 or not (world.source == SUBGROUP or world.size > 1)):
        return rank, size
    if peers > 1:
        require_data_parallel(world, rank, size, _accelerator.group_hint(accelerator))
    elif accelerator.distributed_type == "MEGATRON_LM" and not world.is_chosen:
        raise RuntimeError(
            "Megatron-LM's model-parallel peers need the same rows. Build the dataset with "
            "fold=partition(source, process_group=mpu.get_data_parallel_group())."
        )
    return (world.rank, world.size) if world.is_chosen or not is_movable else (rank, size)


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
    if accelerator.split_batches and size > 1:
        if given is None or given % size:
            raise ValueError(
                f"split_batches=True divides each batch among {size} ranks, so it needs a "
                f"batch_size that is a multiple of {size}, and no max_tokens=."
            )
        loader = with_batch_size(loader, given // size)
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


class Prepared(DataLoader[Any]):
    """A FoldLoader, with the attributes that Accelerate reads from a loader of its own."""

    _is_accelerate_prepared = True  # so that prepare() registers it, and leaves it alone
    end_of_dataloader = False
    remainder = 0

    def __init__(
        self,
        loader: FoldLoader,
        accelerator: Accelerator,
        batch_size: int | None,
        size: int,
        generator: torch.Generator | None = None,
    ) -> None:
        if accelerator.dispatch_batches and accelerator.num_processes > 1:
            raise ValueError(
                "dispatch_batches=True has rank 0 read every batch and send it on, but each rank "
                "of a FoldLoader reads its own. Leave the option out."
            )
        self.base_dataloader, self.batch_size = loader, batch_size  # the batch size as it was given
        self.cursor = cursor_in(loader)
        # save_state() has all ranks write one file, which suits a state that they have in common.
        self.use_stateful_dataloader = self.is_own_order = self.cursor.is_own_order
        self.gradient_state = accelerator.gradient_state
        self.device = accelerator.device if accelerator.device_placement else None
        self.total_batch_size = (batch_size or 1) * (1 if accelerator.split_batches else size)
        self._peers = _accelerator.peers(accelerator)
        self._non_blocking, self._generator = accelerator.non_blocking, generator
        kinds = accelerator.rng_types or ()
        self._rng_types = [kind for kind in kinds if kind != "generator" or generator is not None]
        self._ended: int | None = None  # the epoch of the last pass, if that was run to its end
        self._step = self._ahead = 0
        self._kept: _gathering.Kept | None = None
        _accelerator.register(accelerator, self, _gather_for_metrics)

    def __getattr__(self, name: str) -> Any:
        if name == "base_dataloader":  # while being unpickled
            raise AttributeError(name)
        loader = self.base_dataloader
        is_lossy = name == "batch_sampler" and (not self.is_own_order or extras(loader))
        if is_lossy and is_called_by("accelerate.data_loader", "skip_first_batches"):
            raise RuntimeError(
                "skip_first_batches would put a plain DataLoader in this one's place. Iterate the "
                "prepared loader itself: after load_state it goes on where it was."
            )
        return getattr(loader, name)

    def __len__(self) -> int:
        return len(self.base_dataloader)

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

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._ended == self.cursor.epoch:
            self.set_epoch(self.cursor.epoch + 1)
        synchronize_rng_states(self._rng_types, self._generator)
        epoch = self.cursor.epoch
        self.end_of_dataloader, self._ended = False, None
        self.gradient_state._add_dataloader(self)
        try:
            for batch, is_last in self._counted() if self.is_own_order else self._looking_ahead():
                self.end_of_dataloader, self._kept = is_last, None
                self._ended = epoch if is_last else None
                if self.device is not None:
                    batch = send_to_device(batch, self.device, non_blocking=self._non_blocking)
                yield batch
        finally:
            self.gradient_state._remove_dataloader(self)

    def _counted(self) -> Iterator[tuple[Any, bool]]:
        for batch in self.base_dataloader:
            current = self._pass()
            self._step = current.received - 1
            yield batch, current.is_finished

    def _looking_ahead(self) -> Iterator[tuple[Any, bool]]:
        """Make each batch a step early, as Accelerate does, so that dropout draws the same."""
        batches = iter(self.base_dataloader)
        batch = next(batches, _END)
        while batch is not _END:
            self._step = self._pass().received - 1
            following = next(batches, _END)
            self._ahead = int(following is not _END)
            yield batch, following is _END
            batch = following

    def _pass(self) -> Pass:
        assert self.cursor.last is not None
        return self.cursor.last

    def indices(self) -> Index:
        """Return the dataset's indices in this step's batch, of an order of the loader's own."""
        current = self._pass()
        assert isinstance(current, SchedulePass)
        return current.batch(self._step)

    def kept(self, accelerator: Accelerator) -> _gathering.Kept:
        """Return which samples of this step count on each process. Collective, once a step."""
        if self._kept is not None:
            return self._kept
        current = self._pass()
        if not current.is_ordered:
            raise RuntimeError(
                "gather_for_metrics cannot tell padding from rows when batches come in any "
                "order. Leave out in_order=False."
            )
        if isinstance(current, SchedulePass):
            size, padding = len(self.indices()), current.padding(self._step)
        else:
            size, real = self.batch_sampler.steps[self._step]  # type: ignore[union-attr]
            padding = range(real, size)
        self._kept = _gathering.kept_of_all(accelerator, size, padding, self._peers)
        return self._kept


def _gather_for_metrics(
    accelerator: Accelerator,
    stock: Callable[..., Any],
    input_data: Any,
    use_gather_object: bool = False,
) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    if not isinstance(loader, Prepared) or accelerator.num_processes == 1:
        return stock(input_data, use_gather_object=use_gather_object)
    kept = loader.kept(accelerator)
    if use_gather_object or not _gathering.are_tensors(input_data):
        return _gathering.gather_objects(input_data, kept)
    return _gathering.gather_tensors(accelerator, input_data, kept)
