"""The ways in which a fold reaches something that would split it again."""

from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

from partition import PreloadedDataset, partition
from support.ranks import failure

COUNT = 48


class Lists(Dataset):
    """A user's class that keeps its fold's rows in a plain list."""

    def __init__(self, rows):
        self.fold = partition(rows)
        self.samples = [rows[row] for row in self.fold]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class Repeated(Dataset):
    def __init__(self, *datasets):
        self.datasets, self.length = list(datasets), len(datasets[0])

    def __len__(self):
        return 3 * self.length

    def __getitem__(self, index):
        return self.datasets[0][index % self.length]


def loaders_over_folds():
    rows = [{"x": float(row), "labels": 0.0} for row in range(COUNT)]
    fold = PreloadedDataset(rows)
    weighted = WeightedRandomSampler([1.0] * len(fold), len(fold), replacement=False)
    return {
        "plain": DataLoader(fold, 2),
        "own class": DataLoader(Lists(rows), 2, shuffle=True),
        "weighted": DataLoader(fold, 2, sampler=weighted),
        "concatenated, with a worker": DataLoader(fold + fold, 2, num_workers=1),
        "wrapped": DataLoader(Repeated(Lists(rows)), 2),
    }


def unrefused_splits(run, splitter):
    """Return the outcome of `run(loader)` for each loader that it does not refuse to split."""
    errors = {name: failure(run, loader) for name, loader in loaders_over_folds().items()}
    return {name: e for name, e in errors.items() if f"{splitter} is splitting" not in str(e)}
