"""The data and the orders that every framework is tried with."""

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

from partition import FoldLoader, PreloadedDataset

COUNT, BATCH = 23, 4
WEIGHTS = [1.0 + row % 3 for row in range(COUNT)]


def sample(row):
    return {"id": row, "input_ids": torch.full((row * 5 % 7 + 1,), row + 1.0)}


def jitter(stored):
    return stored | {"input_ids": stored["input_ids"] + torch.rand(())}


def padded(samples):
    rows = [each["input_ids"] for each in samples]
    ids = torch.tensor([each["id"] for each in samples])
    return {"id": ids, "input_ids": pad_sequence(rows, batch_first=True)}


def halved(batch):
    return batch | {"input_ids": batch["input_ids"] / 2}


def padded_and_halved(samples):
    return halved(padded(samples))


class Listed(Dataset):
    """The same samples in a plain list."""

    def __init__(self, transform=jitter):
        self.samples, self.transform = list(map(sample, range(COUNT))), transform

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.transform(self.samples[index])


def preloaded(shared=False, transform=jitter, **options):
    return PreloadedDataset(range(COUNT), sample, shared=shared, transform=transform, **options)


def mixed(data):
    return ConcatDataset([Subset(data, range(20, 9, -1)), Subset(data, range(8))])


class Net(torch.nn.Module):
    def __init__(self, dropout=0.3):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(1, 8), torch.nn.Dropout(dropout), torch.nn.Linear(8, 1)
        )
        self.seen = []

    def forward(self, id, input_ids):
        self.seen.append(id.tolist())
        out = self.layers(input_ids.sum(1, keepdim=True) / 100)[:, 0]
        return {"loss": (out - id / COUNT).square().mean(), "logits": id * 1.0}

    def weights(self):
        return torch.cat([each.detach().flatten() for each in self.parameters()]).tolist()


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


class Batches(BatchSampler):
    """Lightning rebuilds a subclass around its own sampler, and would drop the class itself."""


# What a stock DataLoader takes too.
SAMPLERS = {
    "random": lambda data: {"batch_size": BATCH, "sampler": RandomSampler(data)},
    "weighted": lambda data: {
        "batch_size": BATCH,
        "sampler": WeightedRandomSampler(WEIGHTS[: len(data)], 30, generator=seeded()),
    },
    "batches": lambda data: {
        "batch_sampler": Batches(RandomSampler(data, generator=seeded()), 3, False)
    },
    "distributed": lambda data: {"batch_size": BATCH, "sampler": DistributedSampler(data, seed=3)},
}
# What only FoldLoader takes.
OWN = {
    "shuffled": {"batch_size": BATCH, "shuffle": True},
    "seed": {"batch_size": BATCH, "shuffle": True, "seed": 9},
    "weights": {"batch_size": BATCH, "weights": "id"},
    "tokens": {"max_tokens": 14},
}


def ours(data, order, **options):
    options |= OWN[order] if order in OWN else SAMPLERS[order](data)
    return FoldLoader(data, pad=0, batch_transform=halved, **options)


def stock(data, order, **options):
    options |= OWN[order] if order in OWN else SAMPLERS[order](data)
    return DataLoader(data, collate_fn=padded_and_halved, **options)


def flat(batches):
    return [row for batch in batches for row in batch]
