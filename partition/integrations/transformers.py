"""Use a fold or a whole dataset under Hugging Face's Trainer, which would split a fold again."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import EvalPrediction, Trainer
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, seed_worker

from partition._order import guards
from partition._order.fold import Fold, origin_of
from partition._serve.loader import FoldLoader
from partition._serve.ordering import holder_of, is_whole
from partition._serve.parts import leaves
from partition.integrations._accelerator import peers
from partition.integrations._evaluation import Evaluation, Steps, ranks_of_all
from partition.integrations._lightning import suggest_seed
from partition.integrations._state_files import read_state, write_state
from partition.integrations.accelerate import Prepared, data_parallel, prepare_loader, with_sampler

__all__ = ["FoldTrainer"]

_STATE = "fold_loader"
_ARGUMENTS = (
    *("num_workers", "pin_memory", "persistent_workers"),
    *("multiprocessing_context", "prefetch_factor"),
)
_PREDICTION = ("predictions", "label_ids", "inputs", "losses")


class FoldTrainer(Trainer):  # type: ignore[misc]
    """A Trainer for folds, whole datasets, and Subsets and ConcatDatasets of whole ones.

    It trains on every row, resumes mid-epoch, and evaluates each row once, with predictions in
    the order of the source. Over a whole dataset it trains on Trainer's own batches. Other
    datasets are handled as by Trainer.

    For `weights=`, `max_tokens=` and the like, return a FoldLoader from `get_train_dataloader`.

    Args:
        exchange: As for FoldLoader. Every other argument is Trainer's.
    """

    compute_metrics: Callable[..., Any] | None
    gather_function: Callable[[Any], Any]
    get_train_dataloader: Callable[[], Any]

    def __init__(self, *args: Any, exchange: float = 0.0, **options: Any) -> None:
        super().__init__(*args, **options)
        self._exchange = exchange
        self._fold_loader: Prepared | None = None
        self._saved: dict[str, Any] | None = None  # the state to resume from
        self._fetched = 0, 0  # for which optimizer step, and how many batches
        self._losses: int | None = None  # how many samples the loss about to be gathered is of
        self._evaluations: dict[str, tuple[Any, Any, Evaluation]] = {}

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        checkpoint, rank = options.get("resume_from_checkpoint"), self.args.process_index
        is_resumed = checkpoint and not self.args.ignore_data_skip
        self._saved = read_state(Path(str(checkpoint)), _STATE, rank) if is_resumed else None
        # A subclass may have replaced the method, so the run's one call is caught here.
        self.get_train_dataloader = partial(self._adopt, vars(self).get("get_train_dataloader"))
        try:
            return super()._inner_training_loop(*args, **options)
        finally:
            self._saved = None

    def _adopt(self, patched: Callable[[], Any] | None) -> Any:
        """Make the loader of a run ready: prepared, seeded, and where its checkpoint left it."""
        del self.get_train_dataloader
        if patched is not None:
            self.get_train_dataloader = patched
        loader = self.get_train_dataloader()
        if isinstance(loader, FoldLoader):
            loader = self._prepared(loader)
        self._fold_loader, self._fetched = loader if isinstance(loader, Prepared) else None, (0, 0)
        if self._fold_loader is not None:
            self._seed(self._fold_loader)
            if self._saved is not None:
                self._fold_loader.load_state_dict(self._saved)
        return loader

    def _prepared(self, loader: FoldLoader) -> Any:
        return self._seed(prepare_loader(loader, self.accelerator))

    def _seed(self, loader: Any) -> Any:
        if loader.is_own_order:
            suggest_seed(loader.cursor, self.args.seed)  # data_seed came through the accelerator
        return loader

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, **how: Any) -> Any:
        args, whole = self.args, is_whole(dataset)
        if not (whole or isinstance(getattr(dataset, "fold", None), Fold)):
            _refuse_wrapped_folds(dataset)
            return super()._get_dataloader(dataset, description, batch_size, **how)
        options = {name: getattr(args, f"dataloader_{name}") for name in _ARGUMENTS}
        options["collate_fn"] = self._get_collator_with_removed_columns(
            self.data_collator, description
        )
        if not how.get("is_training"):
            return self._evaluation(dataset, batch_size, options, how.get("dataloader_key"))
        options["worker_init_fn"] = partial(
            seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
        )
        if not getattr(args, "dataloader_in_order", True):
            options["in_order"] = False
        # A run that was saved in FoldLoader's order must finish in it.
        if whole and not self._exchange and "legs" not in (self._saved or ()):
            return self._in_trainers_order(dataset, batch_size, options)
        is_custom = type(self)._get_train_sampler is not Trainer._get_train_sampler
        if is_custom or args.train_sampling_strategy not in ("random", "sequential"):
            order = "_get_train_sampler" if is_custom else repr(args.train_sampling_strategy)
            raise ValueError(
                f"FoldTrainer cannot order a fold by {order}. Make the dataset whole with "
                'shared=True or shared="job", and leave out exchange=; or set '
                "train_sampling_strategy to 'random' or 'sequential'."
            )
        options |= {"exchange": self._exchange, "drop_last": args.dataloader_drop_last}
        shuffle = args.train_sampling_strategy == "random"
        return self._prepared(FoldLoader(dataset, batch_size, shuffle, **options))

    def _in_trainers_order(self, dataset: Any, batch_size: int, options: dict[str, Any]) -> Any:
        is_stock = type(self)._get_train_sampler is Trainer._get_train_sampler
        sampler = self._get_train_sampler(_InBlocks(dataset) if is_stock else dataset)
        is_balanced = type(sampler).__name__ == "BatchRebalanceSampler"
        if is_balanced:
            loader = FoldLoader(dataset, batch_sampler=sampler, **options)
        else:
            sampler = range(len(dataset)) if sampler is None else sampler
            options["drop_last"] = self.args.dataloader_drop_last
            loader = FoldLoader(dataset, batch_size, sampler=sampler, **options)
        if is_stock and not is_balanced:
            return with_sampler(loader, self.accelerator, is_own=False)
        return self._prepared(loader)

    def _evaluation(self, dataset: Any, size: int, options: dict[str, Any], key: Any) -> Evaluation:
        holder, accelerator = holder_of(dataset, shuffle=False), self.accelerator
        known, fold, loader = self._evaluations.get(key, (None, None, None))
        if loader is not None and known is dataset and fold == (holder.fold, size):
            return loader
        sharding, own, history, content = origin_of(holder.fold)
        guards.check_world(own)
        rank, world = data_parallel(own, accelerator, is_movable=holder.is_whole)
        if not holder.is_whole and not sharding.length(world - 1):
            raise ValueError(
                f"To evaluate, each of the {world} ranks needs a fold with a row in it, and this "
                f"is {holder.fold}. Use partition()'s default padding."
            )
        count = sharding.count if holder.is_whole else min(sharding.count, sharding.dealt)
        share = self._evaluation_batch(size, world, count)
        processes = accelerator.num_processes
        if world == processes // peers(accelerator):
            ranks = [process * world // processes for process in range(processes)]
        else:
            rows = sharding.identity, holder.source, content, getattr(holder, "split_among", None)
            ranks = ranks_of_all(rank, world, rows)
        steps = Steps(count, share, rank, ranks, holder.is_whole)
        items = steps.places()
        items = items if holder.is_whole else sharding.assign(history).order[items]
        options["persistent_workers"] &= key is not None
        loader = Evaluation(
            (FoldLoader if holder.is_whole else DataLoader)(
                dataset, batch_sampler=steps, **options
            ),
            steps,
            sharding.row_numbers(items),
            accelerator,
            self.args.eval_use_gather_object,
        )
        if options["persistent_workers"]:
            self._evaluations[key] = dataset, (holder.fold, size), loader
        return loader

    def _evaluation_batch(self, size: int, world: int, count: int) -> int:
        """Return a rank's batch size, having seen to the options that bear on it."""
        if self.accelerator.dispatch_batches and world > 1:
            raise ValueError(
                "dispatch_batches=True has rank 0 read every batch and send it on, but under "
                "FoldTrainer each rank reads its own. Leave the option out."
            )
        if self.accelerator.split_batches:
            if size % world:
                raise ValueError(
                    f"split_batches=True divides each batch among {world} ranks, so it needs a "
                    f"per_device_eval_batch_size that is a multiple of {world}, not {size}."
                )
            size //= world
        if self.args.dataloader_drop_last and count % (size * world):
            warnings.warn(
                "dataloader_drop_last applies to training. FoldTrainer evaluates every row, so "
                "its last batches are smaller.",
                stacklevel=2,
            )
        return size

    def get_batch_samples(self, *args: Any, **options: Any) -> Any:
        batches, *rest = super().get_batch_samples(*args, **options)
        self._fetched = self.state.global_step, len(batches)
        return batches, *rest

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        loader, step = self._fold_loader, self.state.global_step
        if loader is not None and (self.args.should_save or not loader.is_own_order):
            folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            # On SIGTERM this runs inside a step, whose batches are not in the weights yet.
            pending = self._fetched[1] if self._fetched[0] == step else 0
            if (
                loader.num_workers
                and not getattr(loader, "in_order", True)
                and (pending or not loader.end_of_dataloader)
            ):
                warnings.warn(
                    "With dataloader_in_order=False, a checkpoint inside an epoch cannot know "
                    "which rows have been seen. Resuming from it may repeat some and miss others.",
                    stacklevel=2,
                )
            else:
                rank = 0 if loader.is_own_order else self.args.process_index
                write_state(folder, _STATE, rank, loader.state_dict(pending))
        super()._save_checkpoint(model, trial)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._fold_loader is None or dataloader is not self._fold_loader:
            return super().get_resumed_dataloader(dataloader, num_batches)
        if self._saved is None:
            if dataloader.is_own_order:
                warnings.warn(
                    f"The checkpoint has no {_STATE}.json, so {num_batches} batches are skipped by "
                    "count. If a stock Trainer saved it, this epoch's order was another.",
                    stacklevel=2,
                )
            dataloader.set_epoch(int(self.state.epoch))
            dataloader.skip(num_batches)
        return dataloader

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        size = find_batch_size(inputs)
        output = super().prediction_step(model, inputs, *args, **options)
        self._losses = None if output[0] is None else size
        return output

    def _gather_step(self, gather: Callable[[Any], Any], values: Any) -> Any:
        """Gather a step's values. The first is its loss, repeated whatever the batch's size."""
        count, self._losses = self._losses, None
        return gather(values if count is None else values[:1].repeat(count))

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        if isinstance(dataloader, FoldLoader):
            dataloader = prepare_loader(dataloader, self.accelerator)
        gather = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        if not isinstance(dataloader, Evaluation):
            if isinstance(dataloader, Prepared):
                self.gather_function = partial(self._gather_step, gather)
            return super().evaluation_loop(dataloader, *args, **options)
        compute = self.compute_metrics

        def compute_in_order(found: Any) -> Any:
            fields = {
                name: dataloader.in_source_order(getattr(found, name)) for name in _PREDICTION
            }
            return compute and compute(EvalPrediction(**fields))

        if compute is not None and not self.args.batch_eval_metrics:
            self.compute_metrics = compute_in_order
        self.gather_function = dataloader.gather
        try:
            output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.compute_metrics, self.gather_function = compute, gather
        return output._replace(
            predictions=dataloader.in_source_order(output.predictions),
            label_ids=dataloader.in_source_order(output.label_ids),
            num_samples=len(dataloader.order),
        )


def _refuse_wrapped_folds(dataset: Any) -> None:
    folds = (getattr(leaf, "fold", None) for leaf in leaves(dataset) if not is_whole(leaf))
    if guards.are_on() and any(isinstance(fold, Fold) and fold.world_size > 1 for fold in folds):
        raise RuntimeError(
            f"Trainer is splitting a {type(dataset).__name__} of folds, which hold one rank's rows "
            'already. Make the datasets whole, with shared=True or shared="job"; or choose rows '
            "before the split, with fold=partition(source, rows=...)."
        )


class _InBlocks:
    """A whole dataset for a sampler to measure. Row by row, other machines' would come slowly."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    def __iter__(self) -> Iterator[Any]:
        options = {"sampler": range(len(self)), "collate_fn": list, "generator": torch.Generator()}
        return chain.from_iterable(FoldLoader(self._dataset, 256, **options))  # type: ignore[arg-type]
