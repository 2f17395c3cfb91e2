"""A wide numeric CSV under Lightning: standardised by the whole file, and evaluated exactly.

    python datasets/wide_table.py [table.csv]
    torchrun --nproc-per-node 2 datasets/wide_table.py [table.csv]

Every column is a feature, except a `label` of 0 or 1. Without a file, a small one is made up.
"""

import os
import sys
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import pandas as pd
import torch
from _training import example_file

from partition import FoldLoader, PreloadedDataset, Table, describe, gather, partition


class Classifier(lightning.LightningModule):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.features = [name for name in Table(path).columns if name != "label"]
        self.layer = torch.nn.Linear(len(self.features), 2)
        self.register_buffer("median", torch.zeros(len(self.features)))
        self.register_buffer("deviation", torch.ones(len(self.features)))
        self.right: list[torch.Tensor] = []

    def setup(self, stage: str) -> None:
        # Here, and not in __init__, the ranks exist.
        table = Table(self.path, dtype=dict.fromkeys(self.features, "float32"))
        columns: dict[str, Any] = {"x": self.features, "y": "label"}
        whole = PreloadedDataset(table, columns=columns)
        summary = describe(whole.column("x"), whole.fold)
        del whole
        self.median = torch.tensor(summary.T["50%"].tolist())
        self.deviation = torch.tensor(summary.T["std"].tolist()).clamp(min=1e-12)

        rows = np.random.default_rng(0).permutation(len(table))
        self.held_out, self.training_set = (
            PreloadedDataset(table, columns=columns, fold=partition(table, rows=part))
            for part in np.split(rows, [len(table) // 5])
        )

    def train_dataloader(self) -> FoldLoader:
        return FoldLoader(self.training_set, 16, shuffle=True, exchange=1.0)

    def val_dataloader(self) -> FoldLoader:
        return FoldLoader(self.held_out, 16)

    def forward(self, x: torch.Tensor) -> Any:
        return self.layer((x - self.median) / self.deviation)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self(batch["x"]), batch["y"])

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.right.append(self(batch["x"]).argmax(1) == batch["y"])

    def on_validation_epoch_end(self) -> None:
        right = gather(torch.cat(self.right), self.held_out.fold)  # without the padding
        self.right.clear()
        self.print(f"epoch {self.current_epoch}: {right.sum()} of {len(right)} held-out rows right")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.03)


def make_up(path: Path) -> None:
    labels = np.arange(205) % 2
    values = 1e3 + 50 * np.random.default_rng(0).normal(labels[:, None], 1, (len(labels), 300))
    pd.DataFrame(values).add_prefix("f").assign(label=labels).to_csv(path, index=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    with example_file(sys.argv, "table.csv", make_up) as path:
        lightning.Trainer(
            devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
            max_epochs=3,
            num_sanity_val_steps=0,  # gather() needs a whole pass
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        ).fit(Classifier(path))
