"""Lightning and Fabric with every order, on two ranks that count as two machines."""

import logging
import os
import warnings

import pytest
import torch
from integrations import orders
from integrations.orders import COUNT, OWN, SAMPLERS, flat
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

from partition import FoldLoader, PreloadedDataset, gather
from support.data import ids, sampler_rows
from support.ranks import as_launched, on_machines, on_ranks
from support.splits import unrefused_splits

lightning = pytest.importorskip("lightning")

NODES = {"accelerator": "cpu", "devices": 1, "num_nodes": 2, "strategy": "ddp"}
# The kind of dataset, whether it is mixed from Subsets, the order, and the number of workers.
STOCK = [
    *((True, False, "shuffled", 0), ("job", False, "shuffled", 1), ("job", True, "shuffled", 0)),
    *(("job", False, order, 0) for order in SAMPLERS),
    *((True, True, "weighted", 1), ("exchange", False, "shuffled", 0)),
]
RESUMED = [
    *((False, order) for order in ("seed", "weights", "tokens")),
    *(("job", order) for order in (*OWN, *SAMPLERS)),
]


class Model(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.net, self.make = orders.Net(), make

    def train_dataloader(self):
        return self.make()

    def training_step(self, batch):
        if not isinstance(batch, dict):
            batch = {"id": batch, "input_ids": batch[:, None] * 1.0}
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.net(**batch)

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    options = {"enable_checkpointing": False, "max_epochs": 3} | quiet | options
    return lightning.Trainer(**NODES, **options)


def fit(make, checkpoint=None, seed=42, **options):
    lightning.seed_everything(seed, verbose=False)
    model = Model(make)
    trainer(limit_val_batches=0, **options).fit(model, ckpt_path=checkpoint)
    return model.net.seen, model.net.weights()


def beside_stock(rank, folder):
    found = {}
    for case in STOCK:
        kind, is_mixed, order, workers = case
        view = orders.mixed if is_mixed else lambda data: data
        data = view(orders.preloaded(kind != "exchange" and kind))
        listed, extra = view(orders.Listed()), {"exchange": 1.0} if kind == "exchange" else {}
        found[case] = (
            fit(lambda: orders.ours(data, order, num_workers=workers, **extra)),  # noqa: B023
            fit(lambda: orders.stock(listed, order, num_workers=workers)),  # noqa: B023
        )
    data = orders.preloaded(True)
    return found | {"seed + rank": fit(lambda: orders.ours(data, "shuffled"), seed=7 + rank)[0]}


def resumes(rank, folder):
    found = {}
    for kind, order in RESUMED:
        data, place = orders.preloaded(kind), folder / f"{kind}-{order}"
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            place, "{step}", save_top_k=-1, every_n_train_steps=1
        )

        def make(data=data, order=order):
            return orders.ours(data, order)

        whole = fit(make, callbacks=[saver], enable_checkpointing=True, max_epochs=2)[0]
        steps = range(len(whole) // 2 + (order not in ("tokens", "weighted")), len(whole) // 2 + 2)
        again = {n: fit(make, place / f"step={n}.ckpt", max_epochs=2)[0] for n in steps}
        found[kind, order] = whole, again
    return found


def evaluates(rank, folder):
    found = {}
    for kind, order in (*RESUMED[:3], ("job", "seed"), ("job", "tokens"), ("job", "random")):
        data, model, job = orders.preloaded(kind), Model(None), trainer()
        job.validate(model, orders.ours(data, order), verbose=False)
        model.predict_dataloader = lambda data=data, order=order: orders.ours(data, order)
        found[kind, order] = (
            model.net.seen,
            job.predict(model),
            job.predict_dataloaders.batch_sampler.seen_batch_indices,
        )
    return found


def with_fabric(rank, folder):
    fabric, found = lightning.Fabric(**NODES), {}
    fabric.launch()

    def set_up(make, data, order):
        lightning.seed_everything(42, verbose=False)
        return fabric.setup_dataloaders(make(data, order))

    def rows(loader, epochs):
        return [batch["id"].tolist() for _ in range(epochs) for batch in loader]

    for kind, order in RESUMED:
        data = orders.preloaded(kind, transform=None)
        loader = set_up(orders.ours, data, order)
        whole = rows(loader, 1)
        assert gather(flat(whole), loader) == list(range(COUNT)) or "weight" in order
        batches = iter(loader)
        whole.append(next(batches)["id"].tolist())
        fabric.save(folder / "fabric.ckpt", {"loader": loader})
        rest = [batch["id"].tolist() for batch in batches] + rows(loader, 1)
        loader = set_up(orders.ours, data, order)
        fabric.load(folder / "fabric.ckpt", {"loader": loader})
        found[kind, order] = {"whole": whole + rest, "rest": rest, "resumed": rows(loader, 2)}
        if order in (*SAMPLERS, "shuffled"):
            found[kind, order]["stock"] = rows(set_up(orders.stock, orders.Listed(dict), order), 3)
    found["refused"] = unrefused_splits(
        lambda each: list(fabric.setup_dataloaders(each)), "DistributedSampler"
    )
    fold, whole = PreloadedDataset(range(40)), PreloadedDataset(range(40), shared=True)
    weighted = DataLoader(fold, 2, sampler=WeightedRandomSampler([1.0] * 20, 20, False))
    found["rightful"] = (
        ids(fabric.setup_dataloaders(weighted, use_distributed_sampler=False)),
        ids(fabric.setup_dataloaders(DataLoader(Subset(whole, range(40)), 2, num_workers=1))),
    )
    return found


def guards(rank, folder):
    found = unrefused_splits(lambda each: fit(lambda: each), "DistributedSampler")
    fold, whole = PreloadedDataset(range(40)), PreloadedDataset(range(40), shared="job")
    rightful = (
        fit(lambda: DataLoader(fold, 2), use_distributed_sampler=False),
        fit(lambda: FoldLoader(Subset(whole, range(40)), 2, num_workers=1)),
    )
    return found, [flat(seen) for seen, _ in rightful]


def every_check(rank, folder):
    as_launched()
    on_machines(rank, [0, 1])
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    # Every Trainer would search all installed packages for callbacks.
    lightning.pytorch.trainer.connectors.callback_connector._load_external_callbacks = lambda _: []
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    checks = beside_stock, resumes, evaluates, with_fabric, guards
    return {check.__name__: check(rank, folder) for check in checks}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(2, every_check, tmp_path_factory.mktemp("runs"), timeout=240, frameworks=True)


@pytest.mark.parametrize("case", STOCK, ids=str)
def test_the_weights_are_those_of_the_stock_run(ranks, case):
    for found in ranks:
        ours, stock = found["beside_stock"][case]
        assert ours == stock


def test_ranks_with_seeds_of_their_own_share_one_order(ranks):
    for rank, found in enumerate(ranks):
        stock = [sampler_rows(COUNT, rank, 2, epoch, seed=7) for epoch in range(3)]
        assert flat(found["beside_stock"]["seed + rank"]) == flat(stock)


@pytest.mark.parametrize("case", RESUMED, ids=str)
def test_lightning_goes_on_with_the_next_batch(ranks, case):
    for found in ranks:
        whole, again = found["resumes"][case]
        assert again == {step: whole[step:] for step in again}


def test_prediction_has_each_row_once_and_names_it_in_batch_indices(ranks):
    for case in ranks[0]["evaluates"]:
        validated, predicted, noted = zip(*(r["evaluates"][case] for r in ranks), strict=True)
        assert noted == predicted
        assert sorted(flat(flat(predicted))) == list(range(COUNT)) or case[1] == "weights"
        for seen, rows in zip(map(flat, validated), map(flat, predicted), strict=True):
            assert [row for row in seen if row in rows] == rows or case[1] in ("random", "weights")


@pytest.mark.parametrize("case", RESUMED, ids=str)
def test_fabric_has_its_stock_order_and_resumes(ranks, case):
    for found in (found["with_fabric"][case] for found in ranks):
        assert found["resumed"] == found["rest"]
        assert found["whole"] == found.get("stock", found["whole"])


def test_a_wrapped_fold_is_not_split_again(ranks):
    for found in ranks:
        assert found["guards"][0] == found["with_fabric"]["refused"] == {}


def test_what_loses_no_row_is_not_refused(ranks):
    for way in range(2):
        assert sorted(flat(r["guards"][1][way] for r in ranks)) == sorted([*range(40)] * 3)
        assert sorted(flat(r["with_fabric"]["rightful"][way] for r in ranks)) == list(range(40))
