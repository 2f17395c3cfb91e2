import contextlib
import io
import os
import runpy
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from partition import CachedDataset
from support.programs import ROOT, free_port
from support.ranks import as_launched, on_ranks
from support.readers import Photos, counts, photos, seed_all

pytestmark = pytest.mark.usefixtures("linux")


def run_example(rank, port, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE="4", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    path = ROOT / "datasets/augmented.py"
    sys.argv, sys.path[:0] = [str(path), str(folder)], [str(path.parent)]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(str(path), run_name="__main__")
    return out.getvalue()


def test_the_example_ends_with_the_unwrapped_runs_weights_on_four_ranks(tmp_path):
    for name in "ab":
        photos(tmp_path / name, 40)
    out = on_ranks(4, run_example, str(free_port()), tmp_path, group=False)[0]
    assert "Pillow: 40 hits, 20 misses" in out
    assert "The weights are the unwrapped run's." in out


def linear():
    seed_all(0)
    return torch.nn.Linear(16 * 16 * 3, 3)


def under_lightning(data, folder):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.head = linear()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.head(batch[0].flatten(1)), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = {"accelerator": "cpu", "devices": 4, "strategy": "ddp", "barebones": True}
    trainer, model = lightning.Trainer(max_epochs=3, **options), Model()
    trainer.fit(model, DataLoader(data, 2, shuffle=True, num_workers=1))
    return model.head


def under_trainer(data, folder):
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = linear()

        def forward(self, x, labels):
            return {"loss": torch.nn.functional.cross_entropy(self.head(x.flatten(1)), labels)}

    def collate(samples):
        return dict(zip(("x", "labels"), torch.utils.data.default_collate(samples), strict=True))

    options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=2, num_train_epochs=3, **options
    )
    model = Model()
    transformers.Trainer(model, arguments, collate, train_dataset=data).train()
    return model.head


def train_both_ways(rank, folder, train):
    as_launched()
    os.environ.update(MASTER_PORT=str(free_port()), TORCHELASTIC_RUN_ID="0")
    data = CachedDataset(Photos(folder))
    heads = [linear(), *(globals()[train](each, folder) for each in (Photos(folder), data))]
    return [head.weight.tolist() for head in heads], counts(data.stats())


@pytest.mark.parametrize(
    ("framework", "train"), [("lightning", "under_lightning"), ("transformers", "under_trainer")]
)
def test_a_framework_ends_with_the_unwrapped_runs_weights(tmp_path, framework, train):
    pytest.importorskip(framework)
    ranks = on_ranks(4, train_both_ways, photos(tmp_path / "photos"), train, frameworks=True)
    for (untrained, unwrapped, wrapped), _ in ranks:
        assert untrained != unwrapped == wrapped
    hits, misses = map(sum, zip(*(counted for _, counted in ranks), strict=True))
    assert hits + misses >= 72
    assert misses == 24
