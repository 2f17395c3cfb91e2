"""A loader's state in Lightning's checkpoints, at whichever hook they are taken.

A checkpoint holds weights and no gradients, so a batch counts only once the optimizer has stepped
on it. The state goes back to there. Lightning ends an epoch by its own count of batches, so that
is made to fit the state when that is loaded.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

from partition._frameworks.guards import callers
from partition._frameworks.lightning import modules
from partition._order.cursors import Cursor

_FitLoop: TypeAlias = Any  # Lightning's, which is never imported
_TRAINED = "lightning_batches"  # of the epoch, where Lightning's own count says otherwise
_RESUMED = "_partition_resumed_at"  # an epoch, and the count from which it went on
_COUNTS = ("ready", "started", "processed", "completed")


def _fit_loop(method: str) -> _FitLoop:
    """Return the training loop, if this method of it is calling."""
    for frame in callers(*modules("loops.fit_loop")):
        if frame.f_code.co_name == method:
            return frame.f_locals["self"]
    return None


def state_dict(cursor: Cursor) -> dict[str, object]:
    loop = _fit_loop("on_save_checkpoint")
    trained = None if loop is None else _trained(loop)
    if trained is None:
        return dict(cursor.state_dict())
    return {**cursor.state_dict(_pending(loop, cursor, trained)), _TRAINED: trained}


def _is_starting(loop: _FitLoop) -> bool:
    """Whether this is on_train_epoch_start, where the count of batches is the last epoch's."""
    return bool(loop.epoch_progress.total.ready > loop.epoch_progress.total.started)


def _is_closed(loop: _FitLoop) -> bool:
    """Whether Lightning has left the epoch, as it does too when max_steps or max_time stop it."""
    return bool(loop.epoch_progress.total.processed == loop.epoch_progress.total.started)


def _trained(loop: _FitLoop) -> int | None:
    """Return how many of the epoch's batches are in the weights, if Lightning counts otherwise."""
    trainer, progress = loop.trainer, loop.epoch_loop.batch_progress
    fetched, processed = progress.current.ready, progress.current.processed
    if _is_starting(loop):
        return 0
    is_last = progress.is_last_batch or fetched == trainer.num_training_batches
    if not fetched or (is_last and (processed == fetched or _is_closed(loop))):
        return None
    epoch, resumed_at = getattr(loop, _RESUMED, (None, 0))
    trained: int = processed - processed % trainer.accumulate_grad_batches
    if epoch == trainer.current_epoch:
        trained = max(trained, resumed_at)
    return trained if trained < fetched or _is_closed(loop) else None


def _pending(loop: _FitLoop, cursor: Cursor, trained: int) -> int:
    """Return how many batches the cursor has given since then."""
    fetched: int = 0 if _is_starting(loop) else loop.epoch_loop.batch_progress.current.ready
    combined = loop._combined_loader
    if combined._mode == "max_size":  # where a short loader sits out the last steps
        own = (len(each) for each in combined.flattened if getattr(each, "_cursor", None) is cursor)
        fetched = min(fetched, next(own, fetched))
    return max(0, fetched - trained)


def load_state_dict(cursor: Cursor, state: Mapping[str, Any]) -> None:
    cursor.load_state_dict(state)
    if (loop := _fit_loop("_load_combined_loader_states")) is None:
        return
    if _TRAINED in state:
        _rewind(loop, state[_TRAINED])
    saved_on = state["legs"][-1][0] if state.get("legs") else cursor.world.size
    is_inside = not loop.epoch_loop.batch_progress.is_last_batch
    if saved_on != cursor.world.size and is_inside and len(loop._combined_loader.flattened) > 1:
        raise ValueError(
            f"The checkpoint was saved inside an epoch on {saved_on} ranks, and there are now "
            f"{cursor.world.size}. With several training loaders, Lightning would end that epoch "
            "before its rows are done. Change the number of ranks between epochs."
        )


def _rewind(loop: _FitLoop, trained: int) -> None:
    batches, total = loop.epoch_loop.batch_progress, loop.epoch_loop.batch_progress.total.ready
    if not _is_starting(loop):
        total += trained - batches.current.ready
        if _is_closed(loop):
            for epochs in (loop.epoch_progress.total, loop.epoch_progress.current):
                epochs.processed -= 1
                epochs.completed = min(epochs.completed, epochs.processed)
    for name in _COUNTS:
        setattr(batches.current, name, trained)
        setattr(batches.total, name, total)
    batches.is_last_batch = False


def expect_late_state() -> None:
    """Call when a pass is asked for, since Lightning may have left the loaders' states out.

    It does if `estimated_stepping_batches` sets them up before the checkpoint is read, and if it
    takes an epoch that was cut short for finished.
    """
    if (loop := _fit_loop("setup_data")) is None:
        return
    loop.reset = partial(_reset, loop)
    if _fit_loop("run") is None:
        loop.setup_data = partial(_set_up_again, loop)
    else:
        _load_left_out(loop)


def _set_up_again(loop: _FitLoop) -> None:
    """Stand in for the call of setup_data with which training starts."""
    del loop.setup_data
    loop.setup_data()
    if _load_left_out(loop):
        iter(loop._data_fetcher)


def _load_left_out(loop: _FitLoop) -> bool:
    states, is_restarting = loop._combined_loader_states_to_load, loop.restarting
    if not states or not (is_restarting or any(_TRAINED in state for state in states)):
        return False
    loop._restarting = True
    try:
        loop._load_combined_loader_states()
    except ValueError:
        # After a closed epoch other data may follow, as in fine-tuning.
        loaders = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
        ours = [loader.state_dict().get("data") for loader in loaders]
        if is_restarting or ours == [state.get("data") for state in states]:
            raise
    loop.restarting = True  # which holds only if an epoch is open
    loop._combined_loader_states_to_load = []
    return True


def _reset(loop: _FitLoop) -> None:
    """Stand in for the call of reset that follows the loading of a checkpoint."""
    del loop.reset
    batches = loop.epoch_loop.batch_progress
    if loop.restarting and batches.current.ready and not _is_starting(loop):
        is_over = batches.is_last_batch and batches.current.processed == batches.current.ready
        place = loop.max_batches if is_over else _place(loop)
        if place is not None and place != float("inf"):
            shift = place - batches.current.processed
            for name in _COUNTS:
                setattr(batches.current, name, getattr(batches.current, name) + shift)
            batches.is_last_batch = is_over
            setattr(loop, _RESUMED, (None if is_over else loop.trainer.current_epoch, place))
    loop.reset()


def _place(loop: _FitLoop) -> int | None:
    """Return the count from which Lightning would end the epoch just as its rows do, if known.

    The saved count is another on another number of ranks, and if no loader's state was saved.
    """
    loaders = loop._combined_loader.flattened
    if not any(map(_has_resumed, loaders)):
        return 0
    cursor = getattr(loaders[0], "_cursor", None)
    if len(loaders) > 1 or cursor is None or loop.max_batches < len(loaders[0]):
        return None
    left = cursor.batches_left()
    return None if left is None else len(loaders[0]) - left


def _has_resumed(loader: object) -> bool:
    cursor = getattr(loader, "_cursor", None)
    return hasattr(loader, "load_state_dict") if cursor is None else bool(cursor.has_loaded_state)
