import os
from unittest import mock

import pytest
import torch
from integrations import orders as common
from integrations.orders import OWN, SAMPLERS, flat
from torch.utils.data import DataLoader, Subset

from partition import FoldLoader, FoldSampler, PreloadedDataset, gather, partition
from support.data import Own, ids, sampler_rows
from support.ranks import as_launched, failure, on_machines, on_ranks
from support.splits import unrefused_splits

accelerate = pytest.importorskip("accelerate")
prepare_loader = pytest.importorskip("partition.integrations.accelerate").prepare_loader

COUNT, BATCH, WORLD = 29, 2, 3
MODES = ("folds", "exchange", "shared")
STOCK = [
    *((order, {}) for order in ("random", "weighted", "batches")),
    ("random", {"use_seedable_sampler": True, "data_seed": 4}),
    ("batches", {"split_batches": True}),
    ("random", {"even_batches": False}),
]
ORDERS = [*((False, order) for order in OWN), *(("job", order) for order in (*OWN, *SAMPLERS))]


def loader_for(mode, accelerator, count=COUNT, shuffle=True):
    dataset = PreloadedDataset(range(count), shared=mode == "shared")
    loader = FoldLoader(dataset, BATCH, shuffle=shuffle, exchange=float(mode == "exchange"))
    return prepare_loader(loader, accelerator)


def orders(accelerator, folder):
    found = {}
    for mode in MODES:
        loader = accelerator.prepare(loader_for(mode, accelerator))
        found[mode] = [ids(loader) for _ in range(3)]
        loader.set_epoch(1)
        found[mode].append(ids(loader))
    own = Own(COUNT)
    stock = DataLoader(own, BATCH, sampler=FoldSampler(own), num_workers=1)
    return found | {"own class": ids(prepare_loader(stock, accelerator))}


def syncs(accelerator, folder):
    model = torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    flags = []
    for batch in loader_for("folds", accelerator):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch.float()[:, None]).mean())
            flags.append(accelerator.sync_gradients)
            optimizer.step()
            optimizer.zero_grad()
    return flags, model.module.weight.item()


def devices(accelerator, folder):
    device, accelerator.state.device = accelerator.device, torch.device("meta")
    try:
        return {batch.device.type for batch in loader_for("folds", accelerator)}
    finally:
        accelerator.state.device = device


def resumes(accelerator, folder):
    found = {}
    for mode in MODES:
        accelerator.free_memory()
        loader = loader_for(mode, accelerator)
        loader.set_epoch(1)
        batches = iter(loader)
        next(batches)
        accelerator.save_state(folder / mode)
        accelerator.wait_for_everyone()
        expected = ids(batches), ids(loader)
        for skips in (False, True):
            accelerator.free_memory()
            loader = loader_for(mode, accelerator)
            accelerator.load_state(folder / mode)
            if skips:
                found["skip"] = failure(list, accelerator.skip_first_batches(loader, 1))
            else:
                found[mode] = expected, (ids(loader), ids(loader))
    return found


def metrics(accelerator, folder):
    found = {}
    for count in range(1, 15):
        for shuffle in (False, True):
            loader = loader_for("folds", accelerator, count, shuffle)
            loader.set_epoch(int(shuffle))
            found[count, shuffle] = ids(accelerator.gather_for_metrics(rows) for rows in loader)
    return found


def mistakes(accelerator, folder):
    dataset = PreloadedDataset(range(COUNT))
    loaders = FoldLoader(dataset), DataLoader(dataset, sampler=FoldSampler(dataset))
    whole = DataLoader(PreloadedDataset(range(COUNT), shared=True))
    loaders += (FoldLoader(whole.dataset),)
    return (
        [failure(lambda each: list(accelerator.prepare(each)), loader) for loader in loaders],
        failure(prepare_loader, whole, accelerator),
        ids(accelerator.prepare(whole)),
    )


def configured(**options):
    config = accelerate.DataLoaderConfiguration(**options)
    return accelerate.Accelerator(cpu=True, dataloader_config=config)


def passes(loader, count=2):
    """Return each batch, with a number drawn as dropout would, and whether it is the last."""
    state = accelerate.state.GradientState()
    return [
        (batch["input_ids"].tolist(), torch.rand(()).item(), state.end_of_dataloader)
        for _ in range(count)
        for batch in loader
    ]


def beside_stock(accelerator, folder):
    found, data = {}, common.preloaded("job")
    for number, (order, options) in enumerate(STOCK):
        accelerator, view = configured(**options), common.mixed if number % 2 else lambda d: d
        torch.manual_seed(1)
        ours = passes(prepare_loader(common.ours(view(data), order), accelerator))
        torch.manual_seed(1)
        found[number] = (
            ours,
            passes(accelerator.prepare(common.stock(view(common.Listed()), order))),
        )
    strided = range(accelerator.process_index, common.COUNT, WORLD)
    accelerator = configured()
    loaders = common.ours(data, "distributed"), FoldLoader(data, 4, sampler=strided, pad=0)
    return found | {"split": [ids(prepare_loader(loader, accelerator)) for loader in loaders]}


def every_order(accelerator, folder):
    found = {}
    for kind, order in ORDERS:
        data, place = common.preloaded(kind, transform=None), folder / f"{kind}-{order}"
        accelerator = configured(use_seedable_sampler=order == "random")
        loader = prepare_loader(common.ours(data, order), accelerator)
        gathered, objects, ends, own = [], [], [], []
        for batch in loader:
            own += batch["id"].tolist()
            gathered += accelerator.gather_for_metrics({"id": batch["id"]})["id"].tolist()
            objects += accelerator.gather_for_metrics(list(map(str, batch["id"].tolist())))
            ends.append(accelerator.gradient_state.end_of_dataloader)
        assert gather(own, loader) == sorted(set(gathered)) or order == "weighted"
        accelerator.save_state(place / "end")
        batches = iter(loader)
        first = next(batches)
        accelerator.save_state(place / "inside")
        accelerator.wait_for_everyone()
        rest = ids(batches), ids(loader)
        expected, resumed = {"end": (ids([first]) + rest[0], rest[1]), "inside": rest}, {}
        for name in expected:
            accelerator.free_memory()
            loader = prepare_loader(common.ours(data, order), accelerator)
            accelerator.load_state(place / name)
            resumed[name] = ids(loader), ids(loader)
        found[kind, order] = gathered, objects, ends, own, expected, resumed
    few = PreloadedDataset(range(2), common.sample, shared=True)
    loader = prepare_loader(common.ours(few, "tokens"), accelerator)
    return found | {"few": ids(accelerator.gather_for_metrics(batch["id"]) for batch in loader)}


def options(accelerator, folder):
    fold, whole = PreloadedDataset(range(COUNT)), PreloadedDataset(range(COUNT), shared=True)

    def prepared(data=fold, size=6, loader=None, **options):
        return prepare_loader(loader or FoldLoader(data, size, shuffle=True), configured(**options))

    split, texts = prepared(split_batches=True), common.preloaded(True)
    found = {"split": ([len(batch) for batch in split], len(split), split.total_batch_size)}
    own = FoldLoader(whole, 2, sampler=range(COUNT))
    found["lengths"] = [each.total_dataset_length for each in (split, prepared(loader=own))]
    found["data_seed"] = ids(prepared(whole, data_seed=11))
    unpadded = PreloadedDataset(range(COUNT), fold=partition(COUNT, pad=False))
    found["uneven"] = ids(prepared(unpadded, even_batches=False))
    found["refused"] = {
        "multiple of 3": failure(prepared, size=4, split_batches=True),
        "no max_tokens": failure(prepared, loader=common.ours(texts, "tokens"), split_batches=True),
        "dispatch_batches": failure(prepared, dispatch_batches=True),
        "pad=False": failure(prepared, even_batches=False),
        "without pad= and batch_transform=": failure(
            accelerator.prepare, common.ours(texts, "random")
        ),
        "plain DataLoader": failure(
            accelerator.skip_first_batches, prepared(loader=common.ours(texts, "random")), 1
        ),
    }
    plugin = accelerate.DeepSpeedPlugin()
    assert plugin.is_auto("train_micro_batch_size_per_gpu")
    accelerator = configured()
    with mock.patch.object(type(accelerator.state), "deepspeed_plugin", plugin):
        for size in (6, 4, 8):
            prepare_loader(FoldLoader(fold, size), accelerator)
    return found | {"deepspeed": plugin.get_value("train_micro_batch_size_per_gpu")}


def guards(accelerator, folder):
    whole = PreloadedDataset(range(30), shared=True)
    errors = unrefused_splits(lambda each: list(accelerator.prepare(each)), "accelerator.prepare()")
    return errors, ids(accelerator.prepare(DataLoader(Subset(whole, range(30)), num_workers=1)))


def every_check(rank, folder):
    as_launched()
    on_machines(rank, [0, 0, 1])
    os.environ["ACCELERATE_USE_CPU"] = "true"
    found = {}
    for check in (
        *(orders, syncs, devices, resumes, metrics, mistakes),
        *(beside_stock, every_order, options, guards),
    ):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
        assert accelerator.num_processes == WORLD
        found[check.__name__] = check(accelerator, folder)
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(WORLD, every_check, tmp_path_factory.mktemp("states"), frameworks=True)


def test_every_row_is_kept_and_each_pass_is_the_next_epoch(ranks):
    for rank, found in enumerate(found["orders"] for found in ranks):
        stock = [sampler_rows(COUNT, rank, WORLD, epoch) for epoch in (0, 1, 2, 1)]
        assert found["exchange"] == found["shared"] == stock
        first, second, third, again = found["folds"]
        assert found["own class"] == first == stock[0]
        assert sorted(first) == sorted(second) == sorted(third)
        assert first != second == again != third


def test_gradients_are_synchronised_on_the_last_batch(ranks):
    for found in ranks:
        assert found["syncs"] == ([False, False, True, False, True], ranks[0]["syncs"][1])


def test_batches_arrive_on_the_accelerators_device(ranks):
    assert [found["devices"] for found in ranks] == [{"meta"}] * WORLD


@pytest.mark.parametrize("mode", MODES)
def test_load_state_goes_on_mid_epoch(ranks, mode):
    for found in ranks:
        expected, resumed = found["resumes"][mode]
        assert resumed == expected
        assert list(map(len, resumed)) == [8, 10]


def test_skipping_batches_after_load_state_is_refused(ranks):
    assert all("would leave out more" in found["resumes"]["skip"] for found in ranks)


def test_gather_for_metrics_gives_each_row_once(ranks):
    for found in ranks:
        for (count, _), rows in found["metrics"].items():
            assert sorted(rows) == list(range(count))


def test_prepare_refuses_a_fold_and_splits_a_shared_copy(ranks):
    for errors, unsplit, _ in (found["mistakes"] for found in ranks):
        assert all("accelerator.prepare() is splitting" in str(error) for error in errors), errors
        assert "For data that is not split yet" in unsplit
    assert {row for found in ranks for row in found["mistakes"][2]} == set(range(COUNT))


@pytest.mark.parametrize("number", range(len(STOCK)), ids=list(map(str, STOCK)))
def test_a_sampler_gives_the_batches_of_accelerators_prepare(ranks, number):
    for found in ranks:
        ours, stock = found["beside_stock"][number]
        assert ours == stock


def test_a_sampler_that_is_split_already_is_not_split_again(ranks):
    for rank, found in enumerate(ranks):
        strided = list(range(rank, common.COUNT, WORLD))
        distributed = sampler_rows(common.COUNT, rank, WORLD, seed=3)
        assert found["beside_stock"]["split"] == [distributed, strided]


@pytest.mark.parametrize("case", ORDERS, ids=str)
def test_every_order_gathers_syncs_and_resumes(ranks, case):
    visited = flat(found["every_order"][case][3] for found in ranks)
    for found in ranks:
        gathered, objects, ends, _, expected, resumed = found["every_order"][case]
        if case[1] == "weighted":
            assert gathered == list(SAMPLERS["weighted"](common.WEIGHTS)["sampler"])
        else:
            assert sorted(gathered) == sorted(visited if case[1] == "weights" else set(visited))
            assert case[1] == "weights" or len(gathered) == common.COUNT
        assert objects == list(map(str, gathered))
        assert ends == [False] * (len(ends) - 1) + [True]
        assert resumed == expected
        assert expected["end"][0] != expected["end"][1]
        assert sorted(found["every_order"]["few"]) == [0, 1]


def test_each_loader_option_is_honoured_or_refused(ranks):
    for rank, found in enumerate(found["options"] for found in ranks):
        assert found["split"] == ([2] * 5, 5, 6)
        assert found["data_seed"] == sampler_rows(COUNT, rank, WORLD, seed=11)
        assert found["deepspeed"] == 4
        assert found["lengths"] == [COUNT, COUNT]
        assert all(cause in str(error) for cause, error in found["refused"].items()), found
    assert sorted(flat(found["options"]["uneven"] for found in ranks)) == list(range(COUNT))


def test_a_wrapped_fold_is_refused_and_a_wrapped_whole_dataset_is_split(ranks):
    assert [found["guards"][0] for found in ranks] == [{}] * WORLD
    assert sorted(flat(found["guards"][1] for found in ranks)) == list(range(30))
