"""A Lightning user's script, which writes down the rows that each rank saw."""

import json
import multiprocessing
import os
import sys
from functools import partial

import lightning
import torch
from torch.utils.data import DataLoader

from partition import FoldLoader, FoldSampler, PreloadedDataset
from support.data import Own

COUNT, BATCH = 23, 4


class Model(lightning.LightningModule):
    def __init__(self, name, mode="folds", dataset=None):
        super().__init__()
        self.name, self.mode, self.early = name, mode, dataset
        self.layer = torch.nn.Linear(1, 1)

    def setup(self, stage):
        if self.early is not None:
            self.data = self.held = self.early
        elif self.mode == "own class":
            self.data = self.held = Own(COUNT)
        else:
            shared = self.mode == "shared"
            self.data, self.held = (PreloadedDataset(range(COUNT), shared=shared) for _ in "ab")

    def train_dataloader(self):
        if self.mode == "own class":
            return DataLoader(self.data, BATCH, sampler=FoldSampler(self.data))
        if self.mode == "stock loader":
            return DataLoader(self.data, BATCH, shuffle=True)
        return FoldLoader(self.data, BATCH, shuffle=True, exchange=float(self.mode == "exchange"))

    def val_dataloader(self):
        return FoldLoader(self.held, BATCH)

    def predict_dataloader(self):
        return FoldLoader(self.held, BATCH)

    def training_step(self, batch):
        note(self.name, self.global_rank, f"epoch {self.current_epoch}", batch.tolist())
        return self.layer(batch.float()[:, None]).mean()

    def validation_step(self, batch):
        if self.trainer.state.fn == "validate":
            note(self.name, self.global_rank, "validate", batch.tolist())

    def predict_step(self, batch):
        note(self.name, self.global_rank, "predict", batch.tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def note(name, rank, key, values):
    with open(f"seen-{rank}.jsonl", "a") as file:
        print(json.dumps([name, key, values]), file=file)


def trainer(strategy, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"enable_checkpointing": False, "max_epochs": 3} | quiet | options
    return lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **options)


def refused(name, job, model):
    try:
        job.fit(model)
    except Exception as error:
        note(name, os.environ.get("LOCAL_RANK", 0), "error", [str(error)])


def everything(strategy, mode):
    job, model = trainer(strategy), Model(mode, mode)
    job.fit(model)
    job.validate(model, verbose=False)
    job.predict(model, return_predictions=False)


def ddp():
    for mode in ("folds", "exchange", "shared", "own class"):
        everything("ddp", mode)
    for mode in ("folds", "exchange", "shared"):
        for when in ({"every_n_train_steps": 1}, {"every_n_epochs": 1}):
            folder = f"{mode} {next(iter(when))}"
            saver = lightning.pytorch.callbacks.ModelCheckpoint(
                folder, "{step}", save_top_k=-1, **when
            )
            job = trainer("ddp", enable_checkpointing=True, callbacks=[saver], limit_val_batches=0)
            job.fit(Model("saving", mode))
            for step in (3, 4) if "every_n_train_steps" in when else (6,):
                model = Model(f"{mode} from step {step}", mode)
                trainer("ddp").fit(model, ckpt_path=f"{folder}/step={step}.ckpt")
    refused("stock loader", trainer("ddp"), Model("stock loader", "stock loader"))
    refused("overfit", trainer("ddp", overfit_batches=2), Model("overfit"))
    fabric()


def ddp_spawn():
    trainer("ddp_spawn").fit(Model("shared", "shared"))
    # The same launcher and the same pickling, without importing Lightning anew for every call.
    multiprocessing.set_forkserver_preload(["lightning", "partition"])
    quick = partial(lightning.pytorch.strategies.DDPStrategy, start_method="forkserver")
    everything(quick(), "exchange")
    refused("early", trainer(quick()), Model("early", dataset=PreloadedDataset(range(COUNT))))


def early():
    dataset = PreloadedDataset(range(COUNT))
    trainer("ddp").fit(Model("early", dataset=dataset))


def fabric():
    job = lightning.Fabric(accelerator="cpu", devices=2)
    job.launch()

    def loader_for(mode):
        dataset = PreloadedDataset(range(COUNT), shared=mode == "shared")
        loader = FoldLoader(dataset, BATCH, shuffle=True, exchange=float(mode == "exchange"))
        return job.setup_dataloaders(loader)

    for mode in ("folds", "exchange", "shared"):
        loader, step = loader_for(mode), 0
        for epoch in range(3):
            for batch in loader:
                note(f"fabric {mode}", job.global_rank, f"epoch {epoch}", batch.tolist())
                if (step := step + 1) == 4:
                    job.save(f"{mode}.ckpt", {"loader": loader})
        loader = loader_for(mode)
        job.load(f"{mode}.ckpt", {"loader": loader})
        for epoch in (1, 2):
            for batch in loader:
                note(
                    f"fabric {mode} from step 4", job.global_rank, f"epoch {epoch}", batch.tolist()
                )
    try:
        job.setup_dataloaders(DataLoader(PreloadedDataset(range(COUNT))))
    except RuntimeError as error:
        note("fabric stock loader", job.global_rank, "error", [str(error)])


if __name__ == "__main__":
    programs = {"ddp": ddp, "ddp_spawn": ddp_spawn, "early": early}
    programs[sys.argv[1]]()
