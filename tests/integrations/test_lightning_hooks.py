"""Checkpoints taken anywhere in Lightning's loop. Each weight counts the steps on one row."""

import multiprocessing

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler

from partition import FoldLoader, PreloadedDataset

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COUNT, EPOCHS = 10, 2
HOOKS = (
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_after_backward"),
    *("on_train_batch_end", "on_validation_start", "on_validation_end", "on_train_epoch_end"),
)


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch):
    """Every Trainer would search all installed packages for callbacks."""
    connector = lightning.pytorch.trainer.connectors.callback_connector
    monkeypatch.setattr(connector, "_load_external_callbacks", lambda group: [])


def loader(order="own", count=COUNT):
    data = PreloadedDataset(range(count), shared=order != "own")
    if order == "own":
        return FoldLoader(data, 2, shuffle=True)
    if order == "random":
        return FoldLoader(data, 2, sampler=RandomSampler(data))
    return FoldLoader(data, 2, sampler=DistributedSampler(data, 1, 0))


class Tally(lightning.LightningModule):
    def __init__(self, make, estimates=False):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(COUNT))
        self.make, self.estimates, self.seen = make, estimates, []

    def train_dataloader(self):
        return self.make()

    def val_dataloader(self):
        return FoldLoader(PreloadedDataset(range(2)), 2)

    def training_step(self, batch):
        parts = batch if isinstance(batch, list | tuple) else [batch]
        self.seen.append([None if part is None else part.tolist() for part in parts])
        return -self.counts[parts[0]].sum() * self.trainer.accumulate_grad_batches

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 1.0)


def fit(model, hooks=(), folder=None, checkpoint=None, **options):
    """Return the checkpoints that were saved, at every call of these hooks."""
    saved, saver = [], lightning.Callback()

    def save(hook):
        def call(trainer, *args, **kwargs):
            saved.append(folder / f"{hook}-{len(saved)}.ckpt")
            trainer.save_checkpoint(saved[-1])

        return call

    for hook in hooks:
        setattr(saver, hook, save(hook))
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        callbacks=[saver],
        num_sanity_val_steps=0,
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False),
        enable_model_summary=False,
        **options,
    ).fit(model, ckpt_path=checkpoint)
    return saved


@pytest.mark.parametrize(
    ("order", "accumulated", "estimates"),
    [("own", 1, False), ("own", 2, True), ("distributed", 2, False), ("random", 1, True)],
)
def test_a_checkpoint_at_any_hook_resumes_with_every_row_once(
    tmp_path, order, accumulated, estimates
):
    options = {
        "accumulate_grad_batches": accumulated,
        "val_check_interval": 3 if estimates else 1.0,
    }
    whole, wrong = Tally(lambda: loader(order), estimates), {}
    saved = fit(whole, HOOKS, tmp_path, **options)
    for path in saved[: len(saved) // 2 + 3 : 1 if order == "own" else 2]:
        model = Tally(whole.make, estimates)
        fit(model, checkpoint=path, **options)
        is_same = order == "random" or model.seen == whole.seen[len(whole.seen) - len(model.seen) :]
        if model.counts.tolist() != [EPOCHS] * COUNT or not is_same:
            wrong[path.stem] = model.counts.int().tolist()
    assert not wrong


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size"])
@pytest.mark.parametrize("order", ["own", "distributed"])
def test_combined_loaders_of_unequal_length_resume(tmp_path, order, mode):
    def make():
        return lightning.pytorch.utilities.CombinedLoader([loader(order), loader(order, 4)], mode)

    whole = Tally(make)
    saved = fit(whole, ["on_train_batch_start", "on_train_batch_end"], tmp_path)
    for number, path in enumerate(saved[3:9], 3):
        model = Tally(make)
        fit(model, checkpoint=path)
        assert model.seen == whole.seen[(number + 1) // 2 :], path.stem


@pytest.mark.parametrize(("order", "steps"), [("own", 2), ("distributed", 7)])
def test_an_epoch_that_max_steps_cut_short_is_finished(tmp_path, order, steps):
    stopped = Tally(lambda: loader(order))
    saved = fit(stopped, ["on_train_epoch_end", "on_train_end"], tmp_path, max_steps=steps)
    for path in saved[-2:]:
        for limit in (-1, 10):
            model = Tally(stopped.make)
            fit(model, checkpoint=path, max_steps=limit)
            assert model.counts.tolist() == [EPOCHS] * COUNT, (path.stem, limit)
    other = Tally(lambda: loader(order, 8))  # other data begins the next epoch
    fit(other, checkpoint=saved[-1])
    assert len(other.seen) == 4 * (steps < 5)


def test_a_run_that_was_resumed_can_be_resumed_again(tmp_path):
    path, hook = None, ["on_train_batch_start"]
    for turn in range(4):
        model, folder = Tally(loader), tmp_path / str(turn)
        path = fit(model, hook, folder, path, accumulate_grad_batches=2)[1 + (turn < 3) * 2]
        assert model.counts.tolist() == [EPOCHS] * COUNT


def test_persistent_workers_end_with_the_run():
    data = PreloadedDataset(range(COUNT), transform=int)
    batches = FoldLoader(data, 2, num_workers=1, persistent_workers=True)
    before, during = set(multiprocessing.active_children()), set()
    model = Tally(lambda: batches)
    model.on_train_batch_end = lambda *_: during.update(multiprocessing.active_children())
    fit(model)
    assert len(during - before) == 1
    assert set(multiprocessing.active_children()) <= before
