import json
import shutil
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from integrations import orders
from integrations.orders import flat
from torch.utils.data import Subset

from partition import FoldLoader, PreloadedDataset, partition
from support.data import sampler_rows
from support.ranks import as_launched, failure, on_machines, on_ranks
from support.splits import unrefused_splits

transformers = pytest.importorskip("transformers")
FoldTrainer = pytest.importorskip("partition.integrations.transformers").FoldTrainer

COUNT, BATCH, STEPS = 23, 4, 3
MODES = ("folds", "exchange", "shared")
SIZES = (1, 5, 21, 24)
GROUPED = {"train_sampling_strategy": "group_by_length"}
STOCK = [
    (True, {}),
    ("job", {"data_seed": 3, "dataloader_num_workers": 1, "dataloader_drop_last": True}),
    ("job", GROUPED),
    (True, GROUPED | {"gradient_accumulation_steps": 2, "seed": 1}),
    ("mixed", {"accelerator_config": {"split_batches": True, "use_seedable_sampler": False}}),
    ("job", {"train_sampling_strategy": "batch_rebalance"}),
    ("mixed", {"train_sampling_strategy": "sequential", "eval_strategy": "epoch"}),
]
ORDERS = [(False, "tokens"), (False, "weights"), ("job", "seed"), ("job", "weighted")]
HOOKS = ("on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_epoch_end")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def forward(self, x, labels, id=None, input_ids=None):
        self.seen += x.int().tolist()
        logits = x * self.scale
        return {"loss": (logits - labels).square().mean(), "logits": logits}


def sample(row):
    return {"x": float(row), "labels": row % 3 * 1.0}


def arguments(folder, **options):
    options = {"save_strategy": "no", "num_train_epochs": 3, "disable_tqdm": True} | options
    return transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        **options,
    )


def train(mode, args, checkpoint=None):
    model = Model()
    dataset = PreloadedDataset(range(COUNT), sample, shared=mode == "shared")
    trainer = FoldTrainer(model, args, train_dataset=dataset, exchange=float(mode == "exchange"))
    trainer.train(checkpoint and str(checkpoint))
    return model.seen, model.scale.item()


def training(folder):
    found = {}
    for mode in MODES:
        found[mode] = train(mode, arguments(folder / mode, save_strategy="steps", save_steps=1))
        for step in (3, 4):
            found[mode, step] = train(mode, arguments(folder), folder / mode / f"checkpoint-{step}")
    torch.distributed.barrier()
    (folder / "exchange/checkpoint-4/fold_loader.json").unlink(missing_ok=True)
    found["no state"] = failure(
        train, "exchange", arguments(folder), folder / "exchange/checkpoint-4"
    )
    found["accumulated"] = train("exchange", arguments(folder, gradient_accumulation_steps=2))
    dataset = PreloadedDataset(range(COUNT), sample)
    stock = transformers.Trainer(Model(), arguments(folder), train_dataset=dataset)
    return found | {"stock": [failure(stock.train), failure(stock.evaluate, dataset)]}


def evaluation(folder):
    def listed(found):
        return {"rows": found.predictions.tolist()}

    found = {}
    for count in SIZES:
        for shared in (False, True):
            dataset = PreloadedDataset(range(count), sample, shared=shared)
            trainer = FoldTrainer(Model(), arguments(folder), compute_metrics=listed)
            found[count, shared] = trainer.evaluate(dataset), trainer.predict(dataset)[:2]
    return found


def run(kind, data, args, checkpoint=None, **options):
    torch.manual_seed(0)
    model = orders.Net()
    trainer = kind(model, args, orders.padded, data, **options)
    trainer.train(checkpoint and str(checkpoint))
    torch.distributed.barrier()
    return model.seen, model.weights()


def beside_stock(folder):
    found = {}
    for number, (kind, options) in enumerate(STOCK):
        view = orders.mixed if kind == "mixed" else lambda data: data
        data, listed = view(orders.preloaded(kind == "mixed" or kind)), view(orders.Listed())
        held = {"eval_dataset": [orders.sample(row) for row in range(8)]}
        found[number] = (
            run(FoldTrainer, data, arguments(folder, **options), **held),
            run(transformers.Trainer, listed, arguments(folder, **options), **held),
        )
    return found


def resumed(folder, kind, data, steps, **options):
    """Return a run's batches, and those of runs from its checkpoints."""
    whole = run(kind, data, arguments(folder, save_strategy="steps", save_steps=1, **options))[0]
    paths = {step: folder / f"checkpoint-{step}" for step in steps}
    return whole, {n: run(kind, data, arguments(folder, **options), paths[n])[0] for n in paths}


def every_order(folder):
    found = {}
    for kind, order in ORDERS:

        class Own(FoldTrainer):
            def get_train_dataloader(self, order=order):
                return orders.ours(self.train_dataset, order)

        data = orders.preloaded(kind)
        found[kind, order] = resumed(folder / order, Own, data, [4], num_train_epochs=2)
    data = orders.preloaded("job", transform=None)
    found["grouped"] = resumed(
        folder / "grouped", FoldTrainer, data, [4], num_train_epochs=2, **GROUPED
    )
    return found


def released_checkpoint(folder):
    """The release kept FoldLoader's order, at seed 0, over a whole dataset too."""
    place = folder / "released"
    if torch.distributed.get_rank() == 0:
        shutil.copytree(
            folder / "shared/checkpoint-4", place, ignore=shutil.ignore_patterns("fold*")
        )
        data = {"row count": COUNT, "seed": 0, "shuffle": True, "drop_last": False, "pad": True}
        state = {"version": 1, "epoch": 1, "follows_end": False, "legs": [[2, BATCH]]}
        state |= {"mixed": False, "route": [[1, 1, 1.0, 2]], "data": data | {"source": None}}
        (place / "fold_loader.json").write_text(json.dumps(state))
    torch.distributed.barrier()
    return train("shared", arguments(folder), place)[0]


class Tally(torch.nn.Module):
    """Each weight counts the steps on one row."""

    def __init__(self):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(32))

    def forward(self, x):
        return {"loss": -self.counts[x].sum() * 4}  # over two ranks and two batches a step


def preempted(folder):
    found = {}
    for shared in (False, True):
        data = PreloadedDataset([{"x": row} for row in range(32)], shared=shared)
        for hook in HOOKS:
            plain = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant"}
            plain |= {"max_grad_norm": 0, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
            args = arguments(folder / f"{shared}-{hook}", enable_jit_checkpoint=True, **plain)
            trainer = FoldTrainer(Tally(), args, train_dataset=data)
            (jit,) = (c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
            stock = getattr(jit, hook)

            def signalled(args, state, *rest, jit=jit, stock=stock, **options):
                jit.jit_manager.is_checkpoint_requested = state.global_step > 0
                stock(args, state, *rest, **options)

            setattr(jit, hook, signalled)
            # Each of Trainer's ranks sees its marker file and then removes it, so two may race.
            with mock.patch("os.remove", lambda path: Path(path).unlink(missing_ok=True)):
                trainer.train()
            torch.distributed.barrier()
            again = FoldTrainer(Tally(), args, train_dataset=data)
            again.train(resume_from_checkpoint=True)
            found[shared, hook] = trainer.state.global_step, again.model.counts.tolist()
    return found


def options(folder):
    fold, whole = (PreloadedDataset(range(COUNT), sample, shared=s) for s in (False, "job"))

    def trainer(data=fold, **options):
        return FoldTrainer(Model(), arguments(folder, **options), None, data, data)

    def predicted(data=fold, **options):
        return trainer(**options).predict(data).predictions.tolist()

    alone = partition(len(fold), rank=0, world_size=1)
    split, workers = {"accelerator_config": {"split_batches": True}}, {"dataloader_num_workers": 1}
    loader = trainer(dataloader_in_order=False, dataloader_prefetch_factor=3, **workers)
    loader, kept = (
        loader.get_train_dataloader(),
        trainer(dataloader_persistent_workers=True, **workers),
    )
    found = {
        "passed": (loader.in_order, loader.prefetch_factor),
        "persistent": kept.get_eval_dataloader() is kept.get_eval_dataloader(),
        "split": [len(b["x"]) for b in trainer(**split).get_train_dataloader()],
        "data_seed": train(
            "exchange",
            arguments(folder, data_seed=5, num_train_epochs=1, auto_find_batch_size=True),
        )[0],
        "predicted": [
            predicted(**split),
            predicted(eval_use_gather_object=True),
            predicted(whole, **workers),
            predicted(Subset(whole, range(COUNT - 1, -1, -1)))[::-1],
        ],
        "refused": {
            "shared=True": failure(trainer(**GROUPED).train),
            "Leave the option": failure(
                trainer(accelerator_config={"dispatch_batches": True}).train
            ),
            "pad=False": failure(trainer(accelerator_config={"even_batches": False}).train),
            "different data": failure(predicted, PreloadedDataset(fold, fold=alone)),
            "or a ConcatDataset": failure(trainer(fold + fold).train),
        },
    }

    def train_stock(loader):
        stock = transformers.Trainer(Model(), arguments(folder), train_dataset=loader.dataset)
        stock._get_train_sampler = lambda _: loader.sampler
        stock.train()

    found["stock"] = unrefused_splits(train_stock, "accelerator.prepare()")
    objects = trainer()
    listed = ([{"x": x} for x in batch["x"].tolist()] for batch in objects.get_eval_dataloader())
    found["objects"] = flat(map(objects.accelerator.gather_for_metrics, listed))

    class ByTokens(FoldTrainer):
        def get_test_dataloader(self, data):
            return FoldLoader(data, max_tokens=14, pad=0)

    scored = PreloadedDataset(range(COUNT), lambda row: orders.sample(row) | sample(row))
    output = ByTokens(Model(), arguments(folder)).predict(scored)
    found["tokens"] = output.predictions.tolist(), output.metrics["test_loss"]
    return found


def inexact_options(folder):
    def trainer(**options):
        data = PreloadedDataset(range(COUNT), sample, transform=dict)
        return FoldTrainer(Model(), arguments(folder / "inexact", **options), None, data, data)

    dropping = trainer(dataloader_drop_last=True)
    saving = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 1}
    unordered = trainer(dataloader_in_order=False, dataloader_num_workers=1, **saving)
    found = {"dropping": dropping.predict(dropping.eval_dataset).predictions.tolist()}
    unordered.train()
    torch.distributed.barrier()
    gather = unordered.accelerator.gather_for_metrics
    found["gathering"] = failure(list, (gather(b["x"]) for b in unordered.get_train_dataloader()))
    paths = (str(folder / f"inexact/checkpoint-{step}") for step in (1, STEPS))
    return found | {"resumed": [failure(trainer().train, path) for path in paths]}


def every_check(rank, folder, trains):
    as_launched()
    on_machines(rank, [0, 1, 1])
    warnings.simplefilter("ignore")
    found = evaluation(folder) | (training(folder) if trains else {})
    checks = beside_stock, every_order, released_checkpoint, preempted, options, inexact_options
    return found | {check.__name__: check(folder) for check in checks if trains}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return on_ranks(2, every_check, folder, True, timeout=240, frameworks=True)


def test_training_sees_every_row(two_ranks):
    for rank, found in enumerate(two_ranks):
        stock = flat(sampler_rows(COUNT, rank, 2, epoch, seed=42) for epoch in range(3))
        assert found["exchange"][0] == found["accumulated"][0] == stock
        epochs = np.reshape(found["folds"][0], (3, -1)).tolist()
        assert all(sorted(rows) == sorted(sampler_rows(COUNT, rank, 2)) for rows in epochs)
        assert len(set(map(tuple, epochs))) == 3


@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.parametrize("mode", MODES)
def test_a_checkpoint_ends_with_the_same_weights(two_ranks, mode, step):
    for found in two_ranks:
        rows, weight = found[mode]
        assert found[mode, step] == (rows[step * BATCH :], weight)


def test_a_stock_trainers_checkpoint_inside_an_epoch_is_refused_over_a_fold(two_ranks):
    assert all("has no fold_loader.json" in found["no state"] for found in two_ranks)


def test_the_stock_trainer_is_refused(two_ranks):
    assert all("FoldTrainer" in str(error) for found in two_ranks for error in found["stock"])


@pytest.mark.parametrize("world", [2, 3])
def test_evaluation_is_exact(request, tmp_path, world):
    if world == 2:
        ranks = request.getfixturevalue("two_ranks")
    else:
        ranks = on_ranks(world, every_check, tmp_path, False, frameworks=True)
    for found in ranks:
        for count in SIZES:
            rows = np.arange(count)
            for metrics, (predictions, labels) in (found[count, False], found[count, True]):
                assert metrics["eval_rows"] == predictions.tolist() == rows.tolist()
                assert labels.tolist() == (rows % 3).tolist()
                assert metrics["eval_loss"] == pytest.approx(np.mean((rows - rows % 3) ** 2))


@pytest.mark.parametrize("number", range(len(STOCK)), ids=list(map(str, STOCK)))
def test_over_a_whole_dataset_the_weights_are_those_of_the_stock_run(two_ranks, number):
    for found in two_ranks:
        ours, stock = found["beside_stock"][number]
        assert ours == stock


@pytest.mark.parametrize("case", [*ORDERS, "grouped"], ids=str)
def test_every_order_goes_on_with_the_next_batch(two_ranks, case):
    for found in two_ranks:
        whole, again = found["every_order"][case]
        assert again == {step: whole[step:] for step in again}


def test_a_checkpoint_of_the_release_finishes_in_its_own_order(two_ranks):
    for rank, found in enumerate(two_ranks):
        rest = sampler_rows(COUNT, rank, 2, 1)[BATCH:] + sampler_rows(COUNT, rank, 2, 2)
        assert found["released_checkpoint"] == rest


def test_a_checkpoint_on_sigterm_resumes_with_every_row_once(two_ranks):
    for found in two_ranks:
        for case, (stopped, counts) in found["preempted"].items():
            assert stopped < 4
            assert counts == [2] * 32, case


def test_each_loader_option_is_honoured_or_refused(two_ranks):
    for rank, found in enumerate(found["options"] for found in two_ranks):
        assert (found["passed"], found["persistent"]) == ((False, 3), True)
        assert found["split"] == [BATCH // 2] * 6
        assert found["data_seed"] == sampler_rows(COUNT, rank, 2, seed=5)
        assert found["predicted"] == [list(range(COUNT))] * 4
        assert sorted(each["x"] for each in found["objects"]) == list(range(COUNT))
        rows = np.arange(COUNT)
        assert found["tokens"][0] == rows.tolist()
        assert found["tokens"][1] == pytest.approx(np.mean((rows - rows % 3) ** 2))
        assert not [pair for pair in found["refused"].items() if pair[0] not in str(pair[1])]
        assert found["stock"] == {}


def test_options_that_could_be_inexact_are_right_or_refused(two_ranks):
    for found in (found["inexact_options"] for found in two_ranks):
        assert found["dropping"] == list(range(COUNT))
        inside, at_the_end = found["resumed"]
        assert ("dataloader_in_order=False" in inside, at_the_end) == (True, None)
        assert "Leave out in_order=False" in found["gathering"]
