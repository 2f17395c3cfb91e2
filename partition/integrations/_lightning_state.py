"""A loader's state in Lightning's checkpoints, at whichever hook they are taken.

A checkpoint holds weights and no gradients, so a batch counts only once the optimizer has stepped
on it. The state goes back to there. Lightning ends an epoch by its own count of batches, so that
goes back with it when the state is loaded.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from partition.integrations._callers import callers
from partition.integrations._lightning import modules

_TRAINED = "lightning_batches"  # of the epoch, where Lightning's own count says otherwise
_COUNTS = ("ready", "started", "processed", "completed")


def _fit_loop(method: str) -> Any:
    """Return the training loop, if this method of it is calling."""
    for frame in callers(*modules("loops.fit_loop")):
        if frame.f_code.co_name == method:
            return frame.f_locals["self"]
    return None


def state_dict(cursor: Any) -> dict[str, Any]:
    state: dict[str, Any]
    loop = _fit_loop("on_save_checkpoint")
    if loop is not None and loop.epoch_progress.total.ready > loop.epoch_progress.total.started:
        state = cursor.state_dict()  # at on_train_epoch_start the count is the last epoch's
        return state | {_TRAINED: 0}
    fetched, trained = (0, 0) if loop is None else _progress(loop)
    if fetched == trained:
        state = cursor.state_dict()
        return state
    pending, combined = fetched - trained, loop._combined_loader
    if combined._mode == "max_size":  # where a short loader sits out the last steps
        own = (len(each) for each in combined.flattened if getattr(each, "_cursor", None) is cursor)
        length = next(own, fetched)
        pending = min(fetched, length) - min(trained, length)
    state = cursor.state_dict(pending)
    return state | {_TRAINED: trained}


def _progress(loop: Any) -> tuple[int, int]:
    """Return how many of the epoch's batches have been fetched, and how many trained on."""
    trainer, progress, epochs = loop.trainer, loop.epoch_loop.batch_progress, loop.epoch_progress
    fetched, trained = progress.current.ready, progress.current.processed
    has_ended = epochs.total.processed == epochs.total.started or (
        trained == fetched and (progress.is_last_batch or fetched == trainer.num_training_batches)
    )
    if has_ended:
        return fetched, fetched
    return fetched, trained - trained % trainer.accumulate_grad_batches


def load_state_dict(cursor: Any, state: Mapping[str, Any]) -> None:
    cursor.load_state_dict(state)
    if _TRAINED in state and (loop := _fit_loop("_load_combined_loader_states")):
        progress = loop.epoch_loop.batch_progress
        total = progress.total.ready - progress.current.ready + state[_TRAINED]
        is_new_epoch = loop.epoch_progress.total.ready > loop.epoch_progress.total.started
        total = progress.total.completed if is_new_epoch else total
        for name in _COUNTS:
            setattr(progress.current, name, state[_TRAINED])
            setattr(progress.total, name, total)
        progress.is_last_batch = False


def expect_late_state() -> None:
    """Call when a pass is asked for, which may be before Lightning has read its checkpoint.

    `estimated_stepping_batches` sets the loaders up that early, and Lightning then never gives
    them their states.
    """
    if (loop := _fit_loop("setup_data")) is not None and _fit_loop("run") is None:
        loop.reset = partial(_load_and_reset, loop)


def _load_and_reset(loop: Any) -> None:
    del loop.reset
    if loop.restarting and loop._combined_loader_states_to_load:
        loop._load_combined_loader_states()
        iter(loop._data_fetcher)
    loop.reset()
