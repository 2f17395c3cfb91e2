"""Four ranks as two data-parallel pairs of peers, which must get the same rows."""

import gc
import logging
import os
import warnings

import pytest
import torch
from integrations import orders
from integrations.orders import BATCH, COUNT, flat
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from partition import FoldLoader, FoldSampler, partition
from support.data import ids, sampler_rows
from support.ranks import as_launched, failure, on_ranks

lightning = pytest.importorskip("lightning")
accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
prepare_loader = pytest.importorskip("partition.integrations.accelerate").prepare_loader
FoldTrainer = pytest.importorskip("partition.integrations.transformers").FoldTrainer


def dataset(group=None, shared=False):
    fold = None if group is None else partition(COUNT, process_group=group)
    return orders.preloaded(shared, transform=None, fold=fold)


def loader(data, **options):
    return FoldLoader(data, BATCH, shuffle="sampler" not in options, pad=0, **options)


def with_fabric(folder):
    strategy = lightning.fabric.strategies.ModelParallelStrategy(lambda model, _: model, 2, 2)
    fabric = lightning.Fabric(accelerator="cpu", devices=4, strategy=strategy)
    fabric.launch()
    plain, fold = lightning.Fabric(accelerator="cpu", devices=4), dataset()
    plain.launch()
    gc.freeze()  # which must not hide the strategy
    whole, stock = dataset(shared=True), DataLoader(fold, sampler=FoldSampler(fold))

    def rows(loader, fabric=fabric):
        torch.manual_seed(0)
        return ids(fabric.setup_dataloaders(loader))

    return {
        "refused": [failure(rows, each) for each in (loader(fold), loader(whole), stock)],
        "group": rows(loader(dataset(strategy.device_mesh["data_parallel"].get_group()))),
        "whole": rows(loader(whole, sampler=RandomSampler(whole))),
        "no mesh": rows(loader(fold), plain),
    }


class Model(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.net, self.make = orders.Net(), make

    def configure_model(self):
        pass

    def train_dataloader(self):
        return self.make(self.trainer.strategy.device_mesh["data_parallel"].get_group())

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def with_lightning(folder):
    def rows(make):
        model, strategy = Model(make), lightning.pytorch.strategies.ModelParallelStrategy(2, 2)
        quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
        options = dict.fromkeys(quiet, False) | {"max_epochs": 1, "strategy": strategy}
        lightning.Trainer(accelerator="cpu", devices=4, **options).fit(model)
        return flat(model.net.seen)

    whole = dataset(shared=True)
    return {
        "refused": [failure(rows, lambda _: loader(dataset()))],
        "group": rows(lambda group: loader(dataset(group))),
        "whole": rows(lambda _: loader(whole, sampler=RandomSampler(whole))),
    }


def with_accelerate(folder):
    # On CPUs Accelerate refuses a ParallelismConfig, but its loaders go by the mesh alone.
    accelerator, whole = accelerate.Accelerator(cpu=True), dataset(shared=True)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "cp"))
    accelerator.state.device_mesh = mesh
    group = init_device_mesh("cpu", (2, 2)).get_group(0)  # as the refusal advises
    wrong = loader(dataset()), loader(whole, sampler=DistributedSampler(whole))
    fold = prepare_loader(loader(dataset(group)), accelerator)
    return {
        "refused": [failure(prepare_loader, each, accelerator) for each in wrong],
        "gathered": ids(accelerator.gather_for_metrics(batch["id"]) for batch in fold),
        "group": ids(prepare_loader(loader(dataset(group)), accelerator)),
        "whole": ids(prepare_loader(loader(whole, sampler=RandomSampler(whole)), accelerator)),
    }


def with_trainer(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))

    def trainer(data=None, mesh=mesh):
        sizes = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": BATCH}
        args = transformers.TrainingArguments(
            folder, use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True, **sizes
        )
        made = FoldTrainer(orders.Net(), args, orders.padded, data)
        made.accelerator.state.device_mesh = mesh
        return made

    def predicted(data, **options):
        return trainer(**options).predict(data).predictions[-1].tolist()

    fold, whole = dataset(mesh.get_group("dp_shard")), dataset(shared=True)
    return {
        "refused": [failure(trainer(dataset()).train), failure(predicted, dataset())],
        "group": ids(trainer(fold).get_train_dataloader()),
        "whole": ids(trainer(whole).get_train_dataloader()),
        "predicted": [
            *map(predicted, (fold, whole)),
            *(predicted(data, mesh=None) for data in (fold, dataset(), whole)),
        ],
    }


CHECKS = with_fabric, with_lightning, with_accelerate, with_trainer


def every_check(rank, folder):
    as_launched()
    os.environ["ACCELERATE_USE_CPU"] = "true"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    return {check.__name__: check(folder) for check in CHECKS}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(4, every_check, tmp_path_factory.mktemp("runs"), timeout=240, frameworks=True)


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_peers_get_the_same_rows_or_a_refusal(ranks, name):
    found = [each[name] for each in ranks]
    for rank, own in enumerate(found):
        assert all("process_group=" in str(error) for error in own["refused"]), own["refused"]
        assert own["group"] == sampler_rows(COUNT, rank // 2, 2)
        assert own["whole"] == found[rank ^ 1]["whole"]
    assert len(found[0]["whole"]) == 12
    assert set(found[0]["whole"] + found[2]["whole"]) == set(range(COUNT))


def test_a_fabric_without_a_mesh_is_not_held_to_anothers(ranks):
    for rank, found in enumerate(ranks):
        assert found["with_fabric"]["no mesh"] == sampler_rows(COUNT, rank, 4)


def test_peers_count_once_in_an_evaluation(ranks):
    for found in ranks:
        assert sorted(found["with_accelerate"]["gathered"]) == list(range(COUNT))
        assert found["with_trainer"]["predicted"] == [list(range(COUNT))] * 5
