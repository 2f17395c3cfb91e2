"""Under Lightning and Trainer an epoch has every row, whoever saved the checkpoint on how many."""

import logging
import os
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, RandomSampler

from partition import FoldLoader, FoldSampler, PreloadedDataset, gather
from support.ranks import as_launched, failure, on_ranks

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
FoldTrainer = pytest.importorskip("partition.integrations.transformers").FoldTrainer

COUNT, EPOCHS = 48, 2
STEPS = 12  # of an epoch on the two ranks that save


def sample(row):
    return {"id": row, "ids": torch.ones(1 + row * row % 13)}


def loader(kind):
    data = PreloadedDataset(range(COUNT), sample, shared=kind in ("whole", "sampler"))
    if kind == "stock":
        return DataLoader([{"id": row} for row in range(COUNT)], 2, shuffle=True)
    if kind == "stock over a fold":
        return DataLoader(data, 2, sampler=FoldSampler(data), collate_fn=only_ids)
    if kind == "two":
        return [loader("fold"), loader("whole")]
    if kind == "tokens":
        return FoldLoader(data, max_tokens=13, pad=0, exchange=1.0)
    if kind == "sampler":
        return FoldLoader(data, 2, sampler=RandomSampler(data), pad=0)
    return FoldLoader(data, 2, shuffle=True, pad=0)


def only_ids(samples):
    return {"id": torch.tensor([each["id"] for each in samples])}


class Net(torch.nn.Module):
    """Keeps the rows of each epoch, also in its checkpoints, on every rank."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.register_buffer("seen", torch.zeros(8, COUNT))
        self.epoch = 0

    def forward(self, id, ids=None):
        dist.all_reduce(seen := torch.bincount(id, minlength=COUNT))
        self.seen[self.epoch] += seen
        return {"loss": self.weight.sum()}

    def covered(self):
        return [count for count in (self.seen > 0).sum(1).tolist() if count]


class Model(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.net, self.kind = Net(), kind

    def train_dataloader(self):
        return loader(self.kind)

    def training_step(self, batch):
        self.net.epoch = self.current_epoch
        return self.net(**(batch[0] if self.kind == "two" else batch))["loss"]

    def predict_step(self, batch):
        return batch["id"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def lightning_trainer(**options):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    options = dict.fromkeys(quiet, False) | {"max_epochs": EPOCHS} | options
    world = dist.get_world_size()
    return lightning.Trainer(accelerator="cpu", devices=world, strategy="ddp", **options)


def fit(kind, start=None, saves_to=None, **options):
    if saves_to:
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            saves_to, "{step}", save_top_k=-1, every_n_train_steps=1
        )
        options |= {"callbacks": [saver], "enable_checkpointing": True}
    lightning.seed_everything(1, verbose=False)
    lightning_trainer(**options).fit(model := Model(kind), ckpt_path=start)
    return model.net.covered()


def train(kind, folder, start=None, **options):
    class Own(FoldTrainer):
        def get_train_dataloader(self):
            return loader(kind)

    class Epochs(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, **_):
            net.epoch = int(state.epoch)

    options = {"num_train_epochs": EPOCHS, "save_strategy": "steps", "save_steps": 1} | options
    args = transformers.TrainingArguments(
        folder, use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True, **options
    )
    Own(net := Net(), args, train_dataset=[0], callbacks=[Epochs()]).train(start and str(start))
    dist.barrier()
    return net.covered()


def predictions():
    class Writer(lightning.pytorch.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
            pairs.extend(zip(batch_indices, prediction.tolist(), strict=True))

    pairs, gathered = [], []
    for shared in (False, True):
        batches = FoldLoader(PreloadedDataset(range(11), sample, shared=shared), 4, pad=0)
        outputs = lightning_trainer(callbacks=[Writer()]).predict(Model(None), batches)
        gathered.append(gather(torch.cat(outputs), batches).tolist())
    whole = batches.dataset
    batches = FoldLoader(whole, 4, sampler=RandomSampler(whole), pad=0)
    list(batches)  # an earlier pass, in another order
    lightning.seed_everything(1, verbose=False)
    outputs = lightning_trainer().predict(Model(None), batches)
    return pairs, [*gathered, gather(torch.cat(outputs), batches).tolist()]


def start():
    as_launched()
    os.environ["ACCELERATE_USE_CPU"] = "true"
    # Every Trainer would search all installed packages for callbacks.
    lightning.pytorch.trainer.connectors.callback_connector._load_external_callbacks = lambda _: []
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def save(rank, folder):
    start()
    for kind in ("fold", "whole", "tokens", "sampler", "two", "stock"):
        fit(kind, saves_to=folder / kind, max_epochs=1)
        if kind not in ("two", "stock"):
            train(kind, folder / kind, max_steps=STEPS)
    return (predictions(),)


def resume(rank, folder):
    start()
    own, found = folder / f"on {dist.get_world_size()}", {}
    for kind, step in [
        ("fold", 5),
        ("whole", 5),
        ("tokens", 5),
        ("fold", STEPS),
        ("sampler", STEPS),
    ]:
        found["Lightning", kind, step] = fit(kind, folder / kind / f"step={step}.ckpt")
        found["Trainer", kind, step] = train(kind, own / kind, folder / kind / f"checkpoint-{step}")
    for kind in ("fold", "stock over a fold"):
        found["from stock", kind] = fit(kind, folder / "stock/step=5.ckpt")
    found["two, between epochs"] = fit("two", folder / f"two/step={STEPS}.ckpt")
    accumulating = partial(fit, "whole", accumulate_grad_batches=4)
    found["accumulating"] = accumulating(folder / "whole/step=5.ckpt", own / "again")
    found["Lightning again"] = accumulating(own / "again/step=6.ckpt")
    found["Trainer again"] = train("whole", own / "again", own / "whole/checkpoint-7")
    refused = {
        "several training loaders": failure(fit, "two", folder / "two/step=5.ckpt"),
        "resumes only on as many": failure(fit, "sampler", folder / "sampler/step=5.ckpt"),
        "cannot fit the rest": failure(
            train, "whole", own, folder / "whole/checkpoint-5", gradient_accumulation_steps=7
        ),
    }
    return predictions(), found, refused


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    jobs = {2: save, 1: resume, 3: resume}
    return {world: on_ranks(world, job, folder, frameworks=True) for world, job in jobs.items()}


@pytest.mark.parametrize("world", [1, 3])
def test_a_resumed_run_covers_every_row_of_every_epoch_or_is_refused(worlds, world):
    for _, found, refused in worlds[world]:
        assert found == dict.fromkeys(found, [COUNT] * EPOCHS)
        assert all(cause in str(error) for cause, error in refused.items()), refused


@pytest.mark.parametrize("world", [1, 2, 3])
def test_predictions_are_of_each_row_once_and_batch_indices_name_it(worlds, world):
    pairs = Counter(pair for (own, _), *_ in worlds[world] for pair in own)
    assert pairs == {(row, row): 2 for row in range(11)}
    assert all(gathered == [list(range(11))] * 3 for (_, gathered), *_ in worlds[world])
