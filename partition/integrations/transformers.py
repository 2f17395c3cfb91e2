"""Use a fold under Hugging Face's Trainer, which would split it again."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import recursively_apply
from torch.utils.data import DataLoader
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, seed_worker

from partition._order import guards
from partition._order.fold import Fold, origin_of
from partition._serve.loader import FoldLoader
from partition._serve.sampler import FoldSampler
from partition.integrations.accelerate import prepare_loader

__all__ = ["FoldTrainer"]

_STATE_FILE = "fold_loader.json"
_ARGUMENTS = (
    *("num_workers", "pin_memory", "persistent_workers"),
    *("multiprocessing_context", "prefetch_factor"),
)


class FoldTrainer(Trainer):  # type: ignore[misc]
    """A Trainer for datasets that have a `.fold`. Other datasets are handled as by Trainer.

    It trains on every row, resumes mid-epoch, and evaluates each row once, with predictions in
    the order of the source.

    Args:
        exchange: As for FoldLoader. Every other argument is Trainer's.
    """

    compute_metrics: Callable[..., Any] | None
    gather_function: Callable[[Any], Any]

    def __init__(self, *args: Any, exchange: float = 0.0, **options: Any) -> None:
        super().__init__(*args, **options)
        self._exchange = exchange
        self._fold_loader: Any = None

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, **how: Any) -> Any:
        if not isinstance(getattr(dataset, "fold", None), Fold):
            return super()._get_dataloader(dataset, description, batch_size, **how)
        args = self.args
        options = {name: getattr(args, f"dataloader_{name}") for name in _ARGUMENTS}
        options["collate_fn"] = self._get_collator_with_removed_columns(
            self.data_collator, description
        )
        if not how.get("is_training"):
            options["persistent_workers"] = False
            steps = _Steps(dataset, batch_size, self.accelerator)
            return _Evaluation(dataset, batch_sampler=steps, **options)
        if args.train_sampling_strategy not in ("random", "sequential"):
            raise ValueError(
                f"FoldTrainer cannot order a fold by {args.train_sampling_strategy!r}. "
                "Set train_sampling_strategy to 'random' or 'sequential'."
            )
        seed = partial(
            seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
        )
        loader = FoldLoader(
            dataset,
            batch_size,
            shuffle=args.train_sampling_strategy == "random",
            exchange=self._exchange,
            drop_last=args.dataloader_drop_last,
            worker_init_fn=seed,
            **options,
        )
        self._fold_loader = prepare_loader(loader, self.accelerator)
        return self._fold_loader

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._fold_loader is not None and self.args.should_save:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial=trial), name)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_FILE).write_text(json.dumps(self._fold_loader.state_dict()))
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and self._fold_loader is not None and not self.args.ignore_data_skip:
            path = Path(checkpoint, _STATE_FILE)
            if path.exists():
                self._fold_loader.load_state_dict(json.loads(path.read_text()))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if dataloader is not self._fold_loader:
            return super().get_resumed_dataloader(dataloader, num_batches)
        cursor = dataloader.cursor
        if cursor.resume is None:  # a stock Trainer saved the checkpoint
            dataloader.set_epoch(int(self.state.epoch))
            cursor.load(
                cursor.fresh().after(cursor.world.size, num_batches * dataloader.batch_size)
            )
        return dataloader

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _Evaluation):
            return super().evaluation_loop(dataloader, *args, **options)
        steps, compute = dataloader.steps, self.compute_metrics

        def compute_in_order(found: Any) -> Any:
            fields = {name: steps.in_order(getattr(found, name)) for name in _PREDICTION}
            return compute and compute(EvalPrediction(**fields))

        if compute is not None and not self.args.batch_eval_metrics:
            self.compute_metrics = compute_in_order
        self.gather_function = dataloader.gather
        try:
            output = super().evaluation_loop(dataloader, *args, **options)
        finally:
            self.compute_metrics = compute
            self.gather_function = self.accelerator.gather_for_metrics
        return output._replace(
            predictions=steps.in_order(output.predictions),
            label_ids=steps.in_order(output.label_ids),
            num_samples=len(steps.order),
        )


_PREDICTION = ("predictions", "label_ids", "inputs", "losses")


class _Steps:
    """Evaluation batches, as many on every rank.

    Where the ranks' rows do not come out even, the last step is one sample a rank. Padding then
    shares no batch with a real row, whose loss it would change.
    """

    def __init__(self, dataset: Any, size: int, accelerator: Any) -> None:
        fold, self.accelerator = dataset.fold, accelerator
        (sharding, own, history, _), world = origin_of(fold), fold.world_size
        guards.check_world(own)
        count = min(sharding.count, sharding.dealt)
        if world != accelerator.num_processes or not sharding.length(world - 1):
            raise ValueError(
                f"To evaluate, each of the {accelerator.num_processes} processes needs a fold "
                f"with a row in it, and this is {fold}. Use partition()'s default ranks and "
                "padding."
            )
        even, spare = divmod(count, world)
        edges = [*range(0, even, size), even, *[even + 1] * bool(spare)]
        self.spans = [range(*pair) for pair in pairwise(edges)]
        self.kept = [len(span) * world if span.start < even else spare for span in self.spans]
        self._indices = list(FoldSampler(dataset, shuffle=False))
        places = [
            (np.array(span) * world + np.arange(world)[:, None]).ravel()[:kept]
            for span, kept in zip(self.spans, self.kept, strict=True)
        ]
        rows = sharding.row_numbers(sharding.assign(history).order[np.concatenate(places)])
        self.order = np.argsort(rows, kind="stable")

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[list[int]]:
        return (self._indices[span.start : span.stop] or self._indices[:1] for span in self.spans)

    def in_order(self, gathered: Any) -> Any:
        """Put the gathered steps in the order of the source, where they form one array."""
        if isinstance(gathered, tuple):
            return tuple(map(self.in_order, gathered))
        if isinstance(gathered, dict):
            return {key: self.in_order(held) for key, held in gathered.items()}
        if isinstance(gathered, list):
            return list(map(self.in_order, gathered))
        is_rows = isinstance(gathered, np.ndarray) and gathered.shape[:1] == self.order.shape
        return gathered[self.order] if is_rows else gathered


class _Evaluation(DataLoader[Any]):
    end_of_dataloader = False
    remainder = 0
    _step = 0

    @property
    def steps(self) -> _Steps:
        assert isinstance(self.batch_sampler, _Steps)
        return self.batch_sampler

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        state = self.steps.accelerator.gradient_state
        state._add_dataloader(self)
        try:
            for step, batch in enumerate(super().__iter__()):
                self._step, self.end_of_dataloader = step, step == len(self) - 1
                yield batch
        finally:
            state._remove_dataloader(self)

    def gather(self, values: Any) -> Any:
        """Return this step's values from all ranks, for the real rows alone."""
        size, kept = len(self.steps.spans[self._step]), self.steps.kept[self._step]
        gather = self.steps.accelerator.gather
        # Trainer repeats a loss for a full batch, however short this one is.
        return recursively_apply(lambda tensor: gather(tensor[:size].contiguous())[:kept], values)
