"""WebDataset tar shards: each is opened by one rank, and all ranks get equally many samples.

    python datasets/shards.py [folder]
    torchrun --nproc-per-node 2 datasets/shards.py [folder]

The folder holds .tar files, in which a sample is an image in `7.jpg` and its class number in
`7.cls`. Without one, small shards of unequal sizes are made up.
"""

import io
import sys
import tarfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from _training import example_file, job, train
from PIL import Image

from partition import Files, FoldLoader, PreloadedDataset, value_counts


def samples(path: Path) -> Iterator[dict[str, Any]]:
    for _, rows in groupby(Files(path), lambda row: Path(row["path"]).with_suffix("")):
        members = {Path(row["path"]).suffix: row["bytes"] for row in rows}
        yield {"jpg": members[".jpg"], "label": int(members[".cls"])}  # kept compressed


def decode(sample: dict[str, Any]) -> tuple[torch.Tensor, int]:
    image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB").resize((8, 8))
    return torch.tensor(np.array(image)).flatten() / 255 - 0.5, sample["label"]


def main(folder: Path) -> None:
    shards = sorted(folder.glob("*.tar"))
    if not shards:
        sys.exit(f"{folder} is not a folder of .tar files.")
    data = PreloadedDataset(shards, samples, flatten=True, transform=decode)
    classes = 1 + max(value_counts(data.column("label"), data.fold).index)
    train(torch.nn.Linear(8 * 8 * 3, classes), FoldLoader(data, 16, shuffle=True))


def make_up(folder: Path) -> None:
    folder.mkdir()
    for shard, keys in enumerate(np.split(np.arange(200), [90, 100, 160])):
        with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
            for key in keys:
                image = io.BytesIO()
                Image.new("RGB", (20, 20), ("red", "green", "blue")[key % 3]).save(image, "JPEG")
                for suffix, content in {"jpg": image.getvalue(), "cls": b"%d" % (key % 3)}.items():
                    member = tarfile.TarInfo(f"{key}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    with job(), example_file(sys.argv, "shards", make_up) as path:
        main(path)
