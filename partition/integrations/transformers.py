"""Use a fold or a whole dataset under Hugging Face's Trainer, which would split a fold again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import EvalPrediction, Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, seed_worker

from partition._frameworks import guards
from partition._frameworks.ranks import first_ranks_seed
from partition._order.fold import spec_of
from partition._order.held import split_among
from partition._order.shuffles import Index
from partition._serve.loader import FoldLoader
from partition._serve.parts import fold_of
from partition._serve.row_maps import is_whole, row_map_of, source_rows
from partition.integrations._accelerator import peers, read_state, write_state
from partition.integrations._evaluation import Evaluation, Steps, in_source_order, ranks_of_all
from partition.integrations.accelerate import Prepared, data_parallel, prepare_loader, with_sampler

__all__ = ["FoldTrainer"]

_STATE = "fold_loader"
_UNORDERED = {"in_order": False}  # stands for a state inside an epoch, which cannot be known
_AFRESH = "To run that epoch from its start, set ignore_data_skip=True."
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
        self._step = 0  # at which that was saved
        self._fetched = 0, 0  # for which optimizer step, and how many batches
        self._losses: int | None = None  # how many samples the loss about to be gathered is of
        self._rows: list[Index] | None = None  # of the samples gathered so far, if they are noted
        self._evaluations: dict[str, tuple[Any, Any, Evaluation]] = {}

    def _inner_training_loop(self, *args: Any, **options: Any) -> Any:
        checkpoint, rank = options.get("resume_from_checkpoint"), self.args.process_index
        is_resumed = checkpoint and not self.args.ignore_data_skip
        self._saved = read_state(Path(str(checkpoint)), _STATE, rank) if is_resumed else None
        if self._saved is not None:
            counts = TrainerState.load_from_json(str(Path(str(checkpoint), TRAINER_STATE_NAME)))
            self._step = counts.global_step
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
            if self._saved == _UNORDERED:
                raise ValueError(
                    "The checkpoint was saved inside an epoch with dataloader_in_order=False, so "
                    f"it is not known which rows have been seen. {_AFRESH}"
                )
            if self._saved is not None:
                self._fold_loader.load_state_dict(self._saved)
        return loader

    def _prepared(self, loader: FoldLoader) -> Any:
        return self._seed(prepare_loader(loader, self.accelerator))

    def _seed(self, loader: Any) -> Any:
        cursor = loader.cursor  # which has data_seed already, from the accelerator
        cursor.suggest_seed(partial(first_ranks_seed, self.args.seed, world=cursor.world))
        return loader

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, **how: Any) -> Any:
        args, whole = self.args, is_whole(dataset)
        if not whole and fold_of(dataset) is None:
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
        rows, accelerator = row_map_of(dataset, shuffle=False), self.accelerator
        known, fold, loader = self._evaluations.get(key, (None, None, None))
        if loader is not None and known is dataset and fold == (rows.fold, size):
            return loader
        spec = spec_of(rows.fold)
        sharding = spec.sharding
        guards.check_world(spec.world)
        rank, world = data_parallel(spec.world, accelerator, is_movable=rows.is_whole)
        if not rows.is_whole and not sharding.length(world - 1):
            raise ValueError(
                f"To evaluate, each of the {world} ranks needs a fold with a row in it, and this "
                f"is {rows.fold}. Use partition()'s default padding."
            )
        count = sharding.count if rows.is_whole else min(sharding.count, sharding.dealt)
        share = self._evaluation_batch(size, world)
        processes = accelerator.num_processes
        if world == processes // peers(accelerator):
            ranks = [process * world // processes for process in range(processes)]
        else:
            facts = sharding.identity, rows.source, spec.content, split_among(dataset)
            ranks = ranks_of_all(rank, world, facts if world == 1 else facts[:3])
        steps = Steps(count, share, rank, ranks, rows.is_whole)
        options["persistent_workers"] &= key is not None
        kind = FoldLoader if rows.is_whole else DataLoader
        batches = kind(dataset, batch_sampler=steps, **options)
        loader = Evaluation(batches, steps, spec, accelerator, self.args.eval_use_gather_object)
        if options["persistent_workers"]:
            self._evaluations[key] = dataset, (rows.fold, size), loader
        return loader

    def _evaluation_batch(self, size: int, world: int) -> int:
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
            is_ordered = not loader.num_workers or getattr(loader, "in_order", True)
            is_known = is_ordered or (loader.end_of_dataloader and not pending)
            rank = 0 if loader.is_own_order else self.args.process_index
            write_state(
                folder, _STATE, rank, loader.state_dict(pending) if is_known else _UNORDERED
            )
        super()._save_checkpoint(model, trial)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Count from where the checkpoint's loader stands, also on another number of ranks."""
        epochs, updates, *rest, max_steps = super().set_initial_training_values(args, dataloader)
        if self._fold_loader is not None and self._saved is not None:
            epoch, done = _place_of(
                self._fold_loader, self._saved, args.gradient_accumulation_steps
            )
            ahead = self._step - epoch * updates - done // args.gradient_accumulation_steps
            if args.max_steps < 0:
                max_steps += ahead
            else:
                epochs = math.ceil((max_steps - ahead) / updates)
        return epochs, updates, *rest, max_steps

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        epoch, done = super()._init_training_state(*args, **options)
        loader = self._fold_loader
        if loader is not None and self._saved is not None:
            return _place_of(loader, self._saved, self.args.gradient_accumulation_steps)
        if loader is not None and loader.is_own_order and done:
            raise ValueError(
                f"The checkpoint was saved inside an epoch, and has no {_STATE}.json. A stock "
                "Trainer's order was another, so some rows would be seen twice and others never. "
                f"Resume from the end of an epoch, or over a whole dataset (shared=). {_AFRESH}"
            )
        return epoch, done

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._fold_loader is None or dataloader is not self._fold_loader:
            return super().get_resumed_dataloader(dataloader, num_batches)
        if self._saved is None:
            dataloader.set_epoch(int(self.state.epoch))
            dataloader.skip(num_batches)
        return dataloader

    def num_examples(self, dataloader: Any) -> int:
        is_ours = isinstance(dataloader, Prepared)
        return int(dataloader.total_dataset_length if is_ours else super().num_examples(dataloader))

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        size = find_batch_size(inputs)
        output = super().prediction_step(model, inputs, *args, **options)
        self._losses = None if output[0] is None else size
        loader = self.accelerator.gradient_state.active_dataloader
        if self._rows is not None and isinstance(loader, Prepared):
            rows = loader.indices()
            rows = rows if fold_of(loader.dataset) is None else source_rows(loader.dataset, rows)
            own = torch.tensor(rows, dtype=torch.int64, device=self.accelerator.device)
            self._rows.append(self.accelerator.gather_for_metrics(own).cpu().numpy())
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
        if isinstance(dataloader, Evaluation):
            self.gather_function, self._rows = dataloader.gather, [dataloader.rows]
        elif isinstance(dataloader, Prepared):
            self.gather_function = partial(self._gather_step, gather)
            self._rows = [np.empty(0, np.int64)] if dataloader.is_own_order else None
        if (rows := self._rows) is None:  # a sampler's order is kept, as by Trainer
            return super().evaluation_loop(dataloader, *args, **options)
        compute = self.compute_metrics

        def ordered(gathered: Any) -> Any:
            return in_source_order(gathered, np.concatenate(rows))

        def compute_in_order(found: Any) -> Any:
            fields = {name: ordered(getattr(found, name)) for name in _PREDICTION}
            return compute and compute(EvalPrediction(**fields))

        if compute is not None and not self.args.batch_eval_metrics:
            self.compute_metrics = compute_in_order
        try:
            output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.compute_metrics, self.gather_function, self._rows = compute, gather, None
        return output._replace(
            predictions=ordered(output.predictions),
            label_ids=ordered(output.label_ids),
            num_samples=sum(map(len, rows)),
        )


def _place_of(loader: Prepared, saved: dict[str, Any], accumulated: int) -> tuple[int, int]:
    """Return the epoch of a loaded state, and the count of batches from which its rest ends it."""
    if (left := loader.cursor.batches_left()) is not None:
        done = len(loader) - left
    else:
        done = 0 if saved["pass"]["is_over"] else saved["pass"]["batches"]
    if done < 0 or done % accumulated:
        raise ValueError(
            "The checkpoint was saved inside an epoch, with another number of ranks, batch size or "
            "gradient accumulation, and Trainer cannot fit the rest of that epoch into its steps. "
            f"Resume as before, and change them between epochs. {_AFRESH}"
        )
    return saved["epoch"], done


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
