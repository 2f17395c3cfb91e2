"""Files that are slow to decode, and a Dataset that decodes one and augments it at each access."""

from __future__ import annotations

import io
import math
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

WIDTH, HEIGHT = 500, 375
_VOXELS = 208  # a side of 36 MB of float32
_RATE = 16_000
_MEAN = torch.tensor([0.485, 0.456, 0.406]).reshape(3, 1, 1)
_DEVIATION = torch.tensor([0.229, 0.224, 0.225]).reshape(3, 1, 1)


@dataclass(frozen=True)
class Kind:
    title: str
    suffix: str
    write: Callable[[Path, np.random.Generator], None]
    read: Callable[[Path], Any]
    augment: Callable[[Any], Any]
    needs: str = "PIL"

    def files(self, data: Path, count: int, copy: str = "") -> list[Path]:
        """Return the files, writing them unless an earlier run has. Copies share no entries."""
        folder = data / f"memo-{self.suffix}-{count}{copy}"
        paths = [folder / f"{number}.{self.suffix}" for number in range(count)]
        if not (folder / "done").exists():
            folder.mkdir(exist_ok=True)
            generator = np.random.default_rng(0)
            originals = self.files(data, count) if copy else []
            for number, path in enumerate(paths):
                if copy:
                    shutil.copy(originals[number], path)
                else:
                    self.write(path, generator)
            (folder / "done").touch()
        return paths


class Augmented(Dataset[Any]):
    def __init__(self, items: list[Any], read: Callable[[Any], Any], kind: Kind) -> None:
        self.items = items
        self.read = read
        self.augment = kind.augment

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.augment(self.read(self.items[index]))


def _write_photo(path: Path, generator: np.random.Generator) -> None:
    """Write blotches with grain, which compress to ImageNet's usual 100 KB or so."""
    blotches = Image.fromarray(generator.integers(32, 224, (24, 32, 3), np.uint8))
    grain = generator.integers(0, 32, (HEIGHT, WIDTH, 1), np.uint8)
    Image.fromarray(np.asarray(blotches.resize((WIDTH, HEIGHT))) + grain).save(path, quality=90)


def _read_photo(path: Path) -> Image.Image:
    with open(path, "rb") as file:  # as torchvision's ImageFolder does
        return Image.open(file).convert("RGB")


def as_for_imagenet(image: Image.Image) -> Any:
    """ImageNet's RandomResizedCrop(224), RandomHorizontalFlip, ToTensor and Normalize."""
    area = random.uniform(0.08, 1) * image.width * image.height
    aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
    width = min(image.width, round(math.sqrt(area * aspect)))
    height = min(image.height, round(math.sqrt(area / aspect)))
    left = random.randint(0, image.width - width)
    top = random.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height))
    image = image.resize((224, 224), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
    return pixels.float().div_(255).sub_(_MEAN).div_(_DEVIATION)


def _compress(image: Image.Image) -> Any:
    stream = io.BytesIO()
    image.save(stream, "jpeg", quality=random.randint(60, 90))
    return as_for_imagenet(Image.open(stream))


def _voxels(generator: np.random.Generator) -> Any:
    return generator.integers(0, 256, (_VOXELS,) * 3).astype(np.float32)


def _write_array(path: Path, generator: np.random.Generator) -> None:
    np.save(path, _voxels(generator))


def _write_volume(path: Path, generator: np.random.Generator) -> None:
    import_module("nibabel").Nifti1Image(_voxels(generator), np.eye(4)).to_filename(path)


def _read_volume(path: Path) -> Any:
    return import_module("nibabel").load(path).get_fdata(dtype=np.float32)


def _crop(volume: Any) -> Any:
    corner = [random.randint(0, _VOXELS - 64) for _ in range(3)]
    return volume[tuple(slice(start, start + 64) for start in corner)].copy()


def _write_sound(path: Path, generator: np.random.Generator) -> None:
    tone = np.sin(np.arange(12 * _RATE) * generator.uniform(0.02, 0.2)) / 4
    import_module("soundfile").write(path, tone + generator.normal(0, 0.01, tone.size), _RATE)


def _read_sound(path: Path) -> Any:
    return import_module("soundfile").read(path, dtype="float32")[0]


def _clip_and_noise(sound: Any) -> Any:
    start = random.randint(0, len(sound) - 2 * _RATE)
    noise = np.random.standard_normal(2 * _RATE).astype(np.float32)
    return sound[start : start + 2 * _RATE] * random.uniform(0.5, 1.5) + noise / 100


PHOTOS = Kind("500 x 375 JPEGs", "jpg", _write_photo, _read_photo, as_for_imagenet)
COMPRESSED = Kind(PHOTOS.title, "jpg", _write_photo, _read_photo, _compress)
ARRAYS = Kind("36 MB volumes in .npy files", "npy", _write_array, np.load, _crop)
VOLUMES = Kind("36 MB volumes in .nii.gz", "nii.gz", _write_volume, _read_volume, _crop, "nibabel")
SOUNDS = Kind("12 s of FLAC", "flac", _write_sound, _read_sound, _clip_and_noise, "soundfile")
