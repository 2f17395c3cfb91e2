"""Use a fold or a whole dataset under Hugging Face's Trainer, which would split a fold again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset
from transformers import EvalPrediction, Trainer, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, seed_worker

from partition._frameworks.ranks import first_ranks_seed
from partition._serve.loader import FoldLoader
from partition._serve.parts import fold_of
from partition._serve.row_maps import is_whole
from partition.integrations._accelerator import read_state, write_state
from partition.integrations._evaluation import Evaluation, reordered, source_order
from partition.integrations._gathering import GatheredLoader, Values
from partition.integrations.accelerate import Prepared, prepare_loader, with_sampler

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

    compute_metrics: Callable[..., object] | None
    get_train_dataloader: Callable[[], object]

    def __init__(self, *args: Any, exchange: float = 0.0, **options: Any) -> None:
        super().__init__(*args, **options)
        self._exchange = exchange
        self._fold_loader: Prepared | None = None
        self._saved: dict[str, Any] | None = None  # the state to resume from
        self._step = 0  # at which that was saved
        self._fetched = 0, 0  # for which optimizer step, and how many batches
        self._evaluations: dict[str, tuple[object, Evaluation]] = {}  # whose workers persist

    def _inner_training_loop(self, *args: object, **options: object) -> object:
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

    def _adopt(self, patched: Callable[[], object] | None) -> object:
        """Make the loader of a run ready: prepared, seeded, and where its checkpoint left it."""
        del self.get_train_dataloader
        if patched is not None:
            self.get_train_dataloader = patched
        loader = self.get_train_dataloader()
        self._fold_loader, self._fetched = None, (0, 0)
        if not isinstance(loader, FoldLoader | Prepared):
            return loader
        if self._saved == _UNORDERED:
            raise ValueError(
                "The checkpoint was saved inside an epoch with dataloader_in_order=False, so it "
                f"is not known which rows have been seen. {_AFRESH}"
            )
        self._fold_loader = self._prepared(loader)
        if self._saved is not None:
            self._fold_loader.load_state_dict(self._saved)
        return self._fold_loader

    def _prepared(self, loader: FoldLoader | Prepared) -> Prepared:
        prepared = prepare_loader(loader, self.accelerator)  # which gives it data_seed
        assert isinstance(prepared, Prepared)
        cursor = prepared.cursor
        cursor.suggest_seed(partial(first_ranks_seed, self.args.seed, world=cursor.world))
        return prepared

    def _get_dataloader(
        self, dataset: Dataset[Values], description: str, batch_size: int, **how: Any
    ) -> object:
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

    def _in_trainers_order(
        self, dataset: Any, batch_size: int, options: dict[str, Any]
    ) -> Prepared:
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

    def _evaluation(
        self, dataset: Dataset[Values], size: int, options: dict[str, Any], key: str | None
    ) -> Evaluation:
        if key is None or not options["persistent_workers"]:
            return Evaluation(
                dataset, size, self.accelerator, **options | {"persistent_workers": False}
            )
        made_for, loader = self._evaluations.get(key, (None, None))
        if loader is None or loader.dataset is not dataset or made_for != (fold_of(dataset), size):
            loader = Evaluation(dataset, size, self.accelerator, **options)
            self._evaluations[key] = (fold_of(dataset), size), loader
        return loader

    def get_batch_samples(self, *args: Any, **options: Any) -> object:
        batches, *rest = super().get_batch_samples(*args, **options)
        self._fetched = self.state.global_step, len(batches)
        return batches, *rest

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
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

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: object
    ) -> tuple[object, ...]:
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

    def _init_training_state(self, *args: object, **options: object) -> tuple[int, int]:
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

    def get_resumed_dataloader(self, dataloader: object, num_batches: int) -> object:
        if self._fold_loader is None or dataloader is not self._fold_loader:
            return super().get_resumed_dataloader(dataloader, num_batches)
        if self._saved is None:
            self._fold_loader.set_epoch(int(self.state.epoch))
            self._fold_loader.skip(num_batches)
        return dataloader

    def num_examples(self, dataloader: object) -> int:
        if isinstance(dataloader, Prepared):
            return dataloader.total_dataset_length
        return int(super().num_examples(dataloader))

    def evaluation_loop(self, dataloader: object, *args: Any, **options: Any) -> EvalLoopOutput:
        loader = dataloader
        if isinstance(loader, FoldLoader):
            loader = prepare_loader(loader, self.accelerator)
        if not isinstance(loader, GatheredLoader):
            return super().evaluation_loop(loader, *args, **options)
        how = self.args.eval_batch_size, self.args.eval_use_gather_object
        self.gather_function = partial(loader.gather_for_trainer, *how)
        if isinstance(loader, Prepared) and not loader.is_own_order:  # kept, as by Trainer
            return super().evaluation_loop(loader, *args, **options)
        compute, order = self.compute_metrics, cache(partial(source_order, loader))

        def compute_in_order(found: EvalPrediction) -> object:
            fields = {name: reordered(getattr(found, name), order()) for name in _PREDICTION}
            return compute and compute(EvalPrediction(**fields))

        if compute is not None and not self.args.batch_eval_metrics:
            self.compute_metrics = compute_in_order
        loader.noted = []
        try:
            output = super().evaluation_loop(loader, *args, **options)
            return output._replace(
                predictions=reordered(output.predictions, order()),
                label_ids=reordered(output.label_ids, order()),
                num_samples=len(order()),
            )
        finally:
            self.compute_metrics, loader.noted = compute, None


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

    def __getitem__(self, index: int) -> Values:
        return self._dataset[index]

    def __iter__(self) -> Iterator[Values]:
        options = {"sampler": range(len(self)), "collate_fn": list, "generator": torch.Generator()}
        return chain.from_iterable(FoldLoader(self._dataset, 256, **options))  # type: ignore[arg-type]
