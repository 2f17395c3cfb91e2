import warnings

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset

from partition import FoldLoader, FoldSampler, PreloadedDataset, Table, partition
from support.data import Own, frame, ids, sampler_rows
from support.ranks import failure, on_ranks
from support.splits import loaders_over_folds, unrefused_splits


@pytest.fixture
def launch(monkeypatch):
    def launch():
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")

    return launch


class CountsItsFold(Own):
    def __len__(self):
        return len(self.fold)


@pytest.mark.parametrize("build", [Own, CountsItsFold, lambda n: PreloadedDataset(range(n))])
def test_a_leftover_distributed_sampler_raises_unless_guards_are_off(launch, monkeypatch, build):
    launch()
    dataset = build(64)
    with pytest.raises(RuntimeError, match=r"only 1/2 of them.*FoldSampler\(dataset\)"):
        DistributedSampler(dataset, 2, 1)
    monkeypatch.setenv("PARTITION_GUARDS", "0")
    assert len(DistributedSampler(dataset, 2, 1)) == 16


def test_preloading_a_fold_does_not_split_it_again(launch):
    launch()
    with pytest.raises(ValueError, match="split again"):
        PreloadedDataset(Own(64))
    whole = partition(32, rank=0, world_size=1, shuffle=False)
    assert list(PreloadedDataset(Own(64), fold=whole)) == sampler_rows(64, 1, 2)


def test_a_fold_made_before_the_launcher_raises_when_iteration_starts(launch):
    dataset = PreloadedDataset(range(64))
    loaders = FoldLoader(dataset), DataLoader(dataset, sampler=FoldSampler(dataset))
    launch()
    for loader in loaders:
        with pytest.raises(RuntimeError, match=r"made as rank 0 of 1.*now rank 1 of 2.*setup\(\)"):
            next(iter(loader))


def test_a_wrapped_fold_is_not_split_again(launch):
    def through_own_sampler(loader):
        sampler = DistributedSampler(range(len(loader.dataset)), 2, 1)
        list(DataLoader(loader.dataset, sampler=sampler, num_workers=loader.num_workers))

    launch()
    for split in (through_own_sampler, lambda loader: DistributedSampler(loader.dataset, 2, 1)):
        assert unrefused_splits(split, "DistributedSampler") == {}
    for loader in loaders_over_folds().values():
        assert len(list(loader)) == len(loader)
        with pytest.raises(ValueError, match="split again"):
            PreloadedDataset(loader.dataset)


def test_a_frame_of_a_folds_rows_is_not_split_again_and_the_advice_is_no_trap(launch, tmp_path):
    launch()
    frame(64).to_csv(tmp_path / "a.csv", index=False)
    table = Table(tmp_path / "a.csv")
    own = table.take(partition(table))
    for source in (own, own[own["id"] > 3].reset_index(drop=True), own["name"]):
        for split in (PreloadedDataset, partition):
            with pytest.raises(ValueError, match="split again"):
                split(source)
    kept = PreloadedDataset(own, fold=partition(own, rank=0, world_size=1, shuffle=False))
    assert ids(FoldLoader(kept, 8)) == sampler_rows(64, 1, 2)
    with pytest.raises(RuntimeError, match="is splitting"):
        DistributedSampler(kept, 2, 1)
    assert len(PreloadedDataset(table.take(range(64)))) == 32
    assert "DataLoader" not in failure(FoldLoader, kept, sampler=range(3))


class Strided:
    """A library's own sampler for several ranks."""

    def __init__(self, length, world_size, step):
        self._world_size, self.indices = world_size, range(1 % step, length, step)

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self.indices)


def test_any_sampler_that_takes_one_ranks_share_of_a_fold_is_refused(launch):
    launch()
    for data in (Own(64), PreloadedDataset(range(64))):
        assert "Strided is splitting" in failure(ids, DataLoader(data, sampler=Strided(32, 2, 2)))
        for sampler in (Strided(32, 2, 1), Strided(32, 1, 2)):
            assert ids(DataLoader(data, sampler=sampler)) == [data.fold.indices[n] for n in sampler]


def test_a_stock_loader_takes_any_batches_and_keys():
    data = PreloadedDataset(range(4))
    batches = [[1], [], [2, 3]]
    assert list(DataLoader(data, batch_sampler=batches, collate_fn=list)) == batches
    assert ids(DataLoader(data, None, sampler=[[1], [2, 3]])) == [1, 2, 3]


class Strict(dict):
    def __getattr__(self, name):
        raise KeyError(name)


class Everything(Dataset):
    """Holds every row, beside things that are no concern of the guards."""

    def __init__(self, fold):
        self.fold, self.options, self.rows = fold, Strict(), list(range(64))
        self.itself = self

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def test_a_dataset_that_holds_every_row_is_left_to_torch(launch):
    launch()
    for data in (Everything(3), Everything(partition(64))):
        loader = DataLoader(Subset(data, range(64)), sampler=DistributedSampler(data, 2, 1))
        assert ids(loader) == sampler_rows(64, 1, 2)
        assert type(iter(loader)) is type(iter(DataLoader([0])))


def test_no_false_alarm_in_one_process(launch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        alone, chosen = Own(8), Own(8, rank=2, world_size=4)
        assert len(DistributedSampler(alone, 2, 0)) == 4  # it holds every row
        assert len(DistributedSampler(chosen, 1, 0)) == 2
        launch()
        evaluation, training = FoldLoader(chosen), FoldLoader(chosen, shuffle=True)
        for epoch in range(3):
            training.set_epoch(epoch)
            assert sorted(ids(training)) == sorted(ids(evaluation)) == sorted(sampler_rows(8, 2, 4))


def in_groups(rank):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    parallel = PreloadedDataset(range(20), fold=partition(20, process_group=group))
    shared = PreloadedDataset(range(20), shared=True)
    per_machine = Own(20, rank=rank // 2, world_size=2)
    two_levels = [per_machine[n] for n in DistributedSampler(per_machine, 2, rank % 2)]
    rows = ids(FoldLoader(parallel)), [shared[n] for n in DistributedSampler(shared)], two_levels
    return *rows, failure(DistributedSampler, parallel)


def test_no_false_alarm_for_subgroups_a_shared_copy_or_a_split_in_two_levels():
    results = on_ranks(4, in_groups)
    for rank, (parallel, shared, _, refusal) in enumerate(results):
        assert (parallel, shared) == (sampler_rows(20, rank // 2, 2), sampler_rows(20, rank, 4))
        assert "is splitting" in refusal
    assert sorted(row for result in results for row in result[2]) == list(range(20))
