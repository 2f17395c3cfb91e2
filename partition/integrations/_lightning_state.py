"""A loader's state in Lightning's checkpoints, at whichever hook they are taken.

A checkpoint holds weights and no gradients, so a batch counts only once the optimizer has stepped
on it. The state goes back to there. Lightning ends an epoch by its own count of batches, so that
goes back with it when the state is loaded.
"""

from __future__ import annotations

import warnings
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
    loop = _fit_loop("on_save_checkpoint")
    trained = None if loop is None else _trained(loop)
    if trained is None:
        return dict(cursor.state_dict())
    return {**cursor.state_dict(_pending(loop, cursor, trained)), _TRAINED: trained}


def _is_starting(loop: Any) -> bool:
    """Whether this is on_train_epoch_start, where the count of batches is the last epoch's."""
    return bool(loop.epoch_progress.total.ready > loop.epoch_progress.total.started)


def _is_closed(loop: Any) -> bool:
    """Whether Lightning has left the epoch, as it does too when max_steps or max_time stop it."""
    return bool(loop.epoch_progress.total.processed == loop.epoch_progress.total.started)


def _trained(loop: Any) -> int | None:
    """Return how many of the epoch's batches are in the weights, if Lightning counts otherwise."""
    trainer, progress = loop.trainer, loop.epoch_loop.batch_progress
    fetched, processed = progress.current.ready, progress.current.processed
    if _is_starting(loop):
        return 0
    is_last = progress.is_last_batch or fetched == trainer.num_training_batches
    if not fetched or (is_last and (processed == fetched or _is_closed(loop))):
        return None
    trained: int = processed - processed % trainer.accumulate_grad_batches
    return trained if trained < fetched or _is_closed(loop) else None


def _pending(loop: Any, cursor: Any, trained: int) -> int:
    """Return how many batches the cursor has given since then."""
    fetched: int = 0 if _is_starting(loop) else loop.epoch_loop.batch_progress.current.ready
    combined = loop._combined_loader
    if combined._mode == "max_size":  # where a short loader sits out the last steps
        own = (len(each) for each in combined.flattened if getattr(each, "_cursor", None) is cursor)
        fetched = min(fetched, next(own, fetched))
    return max(0, fetched - trained)


def load_state_dict(cursor: Any, state: Mapping[str, Any]) -> None:
    cursor.load_state_dict(state)
    if _TRAINED not in state or (loop := _fit_loop("_load_combined_loader_states")) is None:
        return
    batches, total = loop.epoch_loop.batch_progress, loop.epoch_loop.batch_progress.total.ready
    if not _is_starting(loop):
        total += state[_TRAINED] - batches.current.ready
        if _is_closed(loop):
            for epochs in (loop.epoch_progress.total, loop.epoch_progress.current):
                epochs.processed -= 1
                epochs.completed = min(epochs.completed, epochs.processed)
    for name in _COUNTS:
        setattr(batches.current, name, state[_TRAINED])
        setattr(batches.total, name, total)
    batches.is_last_batch = False


def expect_late_state() -> None:
    """Call when a pass is asked for, since Lightning may have left the loaders' states out.

    It does if `estimated_stepping_batches` sets them up before the checkpoint is read, and if it
    takes an epoch that was cut short for finished.
    """
    if (loop := _fit_loop("setup_data")) is None:
        return
    if _fit_loop("run") is None:
        loop.setup_data = partial(_set_up_again, loop)
    else:
        _load_left_out(loop)


def _set_up_again(loop: Any) -> None:
    """Stand in for the call of setup_data with which training starts."""
    del loop.setup_data
    loop.setup_data()
    if _load_left_out(loop):
        iter(loop._data_fetcher)


def _load_left_out(loop: Any) -> bool:
    states, is_restarting = loop._combined_loader_states_to_load, loop.restarting
    if not states or not (is_restarting or any(_TRAINED in state for state in states)):
        return False
    loop._restarting = True
    try:
        loop._load_combined_loader_states()
    except ValueError as error:
        if is_restarting:
            raise
        warnings.warn(f"The checkpoint's last epoch is left unfinished. {error}", stacklevel=2)
    loop.restarting = True  # which holds only if an epoch is open
    loop._combined_loader_states_to_load = []
    return True
