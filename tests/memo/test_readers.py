import collections
import functools
import io
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from partition import CachedDataset
from support.programs import run
from support.ranks import in_process
from support.readers import (
    Reading,
    counts,
    epoch,
    facts,
    noise,
    outcome,
    same_as_unwrapped,
    settle,
)

cv2 = pytest.importorskip("cv2")
nibabel = pytest.importorskip("nibabel")
soundfile = pytest.importorskip("soundfile")
tifffile = pytest.importorskip("tifffile")
wavfile = pytest.importorskip("scipy.io.wavfile")

pytestmark = [pytest.mark.usefixtures("linux"), pytest.mark.filterwarnings("ignore:CachedDataset")]


def sound(seed):
    return noise(seed, 2000, 2).astype(np.int16) * 50


def npz(source):
    with np.load(source) as archive:
        return archive["x"]


def open_sound(path):
    with soundfile.SoundFile(path) as file:
        return file.read(dtype="float32"), file.tell(), file.read().shape


def save_volume(path, values):
    image = nibabel.Nifti1Image(values.astype(np.int16), np.eye(4))
    image.header.set_slope_inter(0.5, 3)
    image.to_filename(path)


def in_memory(read):
    return lambda path: read(io.BytesIO(path.read_bytes()))


def opened(read):
    def from_file(path):
        with open(path, "rb") as file:
            return read(file), file.tell()

    return from_file


WRITERS = {
    "jpg": lambda path, seed: Image.fromarray(noise(seed)).save(path),
    "png": lambda path, seed: Image.fromarray(noise(seed)).save(path),
    "npy": lambda path, seed: np.save(path, np.asfortranarray(noise(seed) / 2)),
    "npz": lambda path, seed: np.savez_compressed(path, x=noise(seed), y=seed),
    "txt": lambda path, seed: np.savetxt(path, noise(seed, 5, 4), "%3d"),
    "pt": lambda path, seed: torch.save({"x": torch.from_numpy(noise(seed)), "y": seed}, path),
    "flac": lambda path, seed: soundfile.write(path, sound(seed), 8000),
    "wav": lambda path, seed: wavfile.write(path, 8000, sound(seed)),
    "tif": lambda path, seed: tifffile.imwrite(path, noise(seed, 5, 8, 9), compression="zlib"),
    "nii.gz": lambda path, seed: save_volume(path, noise(seed)),
}
READS = {
    "Pillow": ("jpg", lambda path: np.array(Image.open(path))),
    "cv2.imread": ("jpg", lambda path: cv2.imread(str(path))),
    "cv2.imread grey": ("png", lambda path: cv2.imread(path, flags=cv2.IMREAD_GRAYSCALE)),
    "cv2.imdecode": ("jpg", lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 1)),
    "numpy.load": ("npy", lambda path: np.load(path)),
    "numpy.load of an open file": ("npy", opened(lambda file: np.load(file))),
    "numpy.load of bytes": ("npy", in_memory(lambda file: np.load(file))),
    "numpy.load npz": ("npz", npz),
    "numpy.load npz of bytes": ("npz", in_memory(npz)),
    "numpy.loadtxt": ("txt", lambda path: np.loadtxt(path, np.float32, ndmin=2, unpack=True)),
    "torch.load": ("pt", lambda path: torch.load(path, map_location="cpu", weights_only=True)),
    "torch.load of an open file": ("pt", opened(lambda file: torch.load(file))),
    "torch.load of bytes": ("pt", in_memory(lambda file: torch.load(file))),
    "soundfile": ("flac", lambda path: soundfile.read(path, dtype="int16")),
    "soundfile of bytes": ("flac", in_memory(lambda file: soundfile.read(file))),
    "soundfile opened": ("flac", open_sound),
    "scipy.io.wavfile": ("wav", lambda path: wavfile.read(path)),
    "scipy.io.wavfile of an open file": ("wav", opened(lambda file: wavfile.read(file))),
    "tifffile": ("tif", lambda path: tifffile.imread(path)),
    "tifffile page": ("tif", lambda path: tifffile.imread(path, key=2)),
    "tifffile of bytes": ("tif", in_memory(lambda file: tifffile.imread(file))),
    "nibabel": ("nii.gz", lambda path: nibabel.load(path).get_fdata()),
    "nibabel's proxy": ("nii.gz", lambda path: nibabel.load(path).dataobj[...]),
}


def written(folder, suffix, count=3, first=0):
    paths = [folder / f"{number}.{suffix}" for number in range(count)]
    for seed, path in enumerate(paths, first):
        WRITERS[suffix](path, seed)
    return paths


def paint(value):
    if isinstance(value, dict | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            paint(member)
    elif isinstance(value, torch.Tensor) or (hasattr(value, "flags") and value.flags.writeable):
        value[random.randrange(len(value))] = random.randrange(100)
    return value


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", READS)
def test_a_reader_runs_once_and_its_result_is_the_callers_own(tmp_path, name, workers):
    suffix, read = READS[name]
    dataset = Reading(lambda path: paint(read(path)), written(tmp_path, suffix))
    stats = same_as_unwrapped(dataset, workers)
    reader = stats["readers"][name.split()[0].removesuffix("'s")]
    assert reader["hits"] == 6
    reads_parts = name in ("soundfile opened", "nibabel")  # nibabel in some of its versions
    assert reader["misses"] == 3 or (reads_parts and reader["misses"] == 12)
    assert reader["bytes"] == stats["bytes"] > 0


def read_all(_, folder):
    reads = [functools.partial(read, folder / f"0.{suffix}") for suffix, read in READS.values()]
    data = CachedDataset(Reading(lambda read: read(), reads), directory=folder / "entries")
    return epoch(data), data.stats()["hits"], data.stats()["bytes"]


def test_every_reader_finds_the_entries_of_another_job(tmp_path):
    for suffix in WRITERS:
        written(tmp_path, suffix, 1)
    samples, _, held = in_process(read_all, tmp_path)
    assert read_all(0, tmp_path) == (samples, len(READS), held)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READS)
def test_files_that_are_rewritten_cut_or_removed_are_read_again(tmp_path, name):
    suffix, read = READS[name]
    paths = written(tmp_path, suffix)
    dataset = Reading(read, paths)
    data = CachedDataset(dataset)
    for first in (10, 20, 30):
        epoch(data)
        times = [os.stat(path) for path in paths]
        written(tmp_path, suffix, first=first)
        for path, status in zip(paths, times, strict=True):
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert epoch(data) == epoch(dataset)
        settle()
    epoch(data)
    os.truncate(paths[0], 20)
    paths[1].unlink()
    settle()
    assert epoch(data) == epoch(data) == epoch(dataset)


def test_a_file_rewritten_at_every_access_is_never_taken_for_the_last_one(tmp_path):
    def write_and_read(_):
        number = random.randrange(1000)
        np.save(tmp_path / "scratch.npy", number)
        return np.load(tmp_path / "scratch.npy") - number

    stats = same_as_unwrapped(Reading(write_and_read, range(100)))
    assert (stats["hits"], stats["bytes"]) == (0, 0)


def test_labels_that_are_written_through_a_mapping_are_read_again(tmp_path):
    labels = np.lib.format.open_memmap(tmp_path / "labels.npy", "w+", np.int64, (4,))
    labels[:] = 1
    data = CachedDataset(Reading(np.load, [tmp_path / "labels.npy"]))
    for value in (2, 3, 4):
        labels[:] = value
        settle()
        assert data[0].tolist() == [value] * 4


def test_a_link_and_a_relative_path_follow_the_file_that_they_lead_to(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.txt").write_text(str(ord(name)))
    data = CachedDataset(Reading(np.loadtxt, ["x.txt", tmp_path / "link.txt"]))
    for name in "abab":
        monkeypatch.chdir(tmp_path / name)
        (tmp_path / "link.txt").unlink(missing_ok=True)
        (tmp_path / "link.txt").symlink_to(tmp_path / name / "x.txt")
        assert data[0] == data[1] == ord(name)
    assert counts(data.stats()) == (6, 2)


def test_arrays_that_follow_each_other_in_one_file_are_told_apart(tmp_path):
    with open(tmp_path / "all.npy", "wb") as file:
        for seed in range(3):
            np.save(file, noise(seed))

    def read(file):
        return [np.load(file) for _ in range(3)]

    reads = [opened(read), in_memory(read)]
    assert same_as_unwrapped(Reading(lambda read: read(tmp_path / "all.npy"), reads))["hits"] >= 6


def test_an_archive_that_the_class_keeps_open_is_remembered_by_member(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **{str(seed): noise(seed) for seed in range(4)})
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("notes", "text")
    with np.load(tmp_path / "a.npz") as archive:
        dataset = Reading(lambda name: archive[name], ["0", "1", "2", "3.npy", "notes", "absent"])
        assert same_as_unwrapped(dataset)["hits"] == 10


def test_parts_of_files_and_mapped_files_are_simply_read(tmp_path):
    flac, npy, wav, txt, volume, pt = (
        written(tmp_path, suffix, 1)[0] for suffix in ("flac", "npy", "wav", "txt", "nii.gz", "pt")
    )
    save_volume(tmp_path / "plain.nii", noise(0))

    def into_buffer():
        buffer = np.zeros((2000, 2))
        soundfile.read(flac, out=buffer)
        return buffer

    def second_half():
        with soundfile.SoundFile(flac) as file:
            file.seek(1000)
            return file.read()

    reads = [
        lambda: soundfile.read(flac, start=random.randrange(100), frames=50),
        into_buffer,
        second_half,
        lambda: np.load(npy, mmap_mode="r"),
        lambda: wavfile.read(wav, mmap=True),
        lambda: np.loadtxt(txt, skiprows=random.randrange(3), max_rows=2),
        lambda: np.loadtxt(txt, converters=lambda text: random.random()),
        lambda: np.loadtxt(io.StringIO(str(random.random()))),
        lambda: nibabel.load(volume).dataobj[random.randrange(9) :, 3],
        lambda: nibabel.load(tmp_path / "plain.nii").dataobj.get_unscaled(),
        lambda: torch.load(pt, mmap=True),
        lambda: torch.load(pt, map_location="meta")["x"].device,
    ]
    stats = same_as_unwrapped(Reading(lambda read: read(), reads))
    assert (stats["hits"], stats["bytes"]) == (0, 0)


def test_a_tiff_that_is_spread_over_files_follows_all_of_them(tmp_path):
    def plane(number):
        uuid = f'<UUID FileName="{number}.ome.tif">urn:uuid:{number}</UUID>'
        return f'<TiffData FirstZ="{number}" IFD="0" PlaneCount="1">{uuid}</TiffData>'

    def write(number, seed):
        sizes = 'SizeX="9" SizeY="8" SizeZ="2" SizeC="1" SizeT="1"'
        pixels = (
            f'<Pixels DimensionOrder="XYZCT" Type="uint8" {sizes}>{plane(0)}{plane(1)}</Pixels>'
        )
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{number}"><Image>{pixels}</Image></OME>'
        path = tmp_path / f"{number}.ome.tif"
        tifffile.imwrite(path, noise(seed, 8, 9), description=xml, metadata=None, ome=False)

    write(0, 0)
    data = CachedDataset(Reading(tifffile.imread, [tmp_path / "0.ome.tif"]))
    for seed in (1, 2):
        write(1, seed)
        settle()
        assert np.array_equal(data[0][1], noise(seed, 8, 9))


class Box:
    def __repr__(self):
        return "Box"


def test_tensors_of_every_kind_come_back_as_torch_loads_them(tmp_path):
    base = torch.arange(24.0).reshape(2, 3, 4)
    kept = [
        *(base.to(kind) for kind in (torch.bfloat16, torch.bool, torch.complex64, torch.int8)),
        *(base.permute(2, 0, 1), base[:, 1], base[0, 0, 0], base[:0], base[:1].expand(5, 3, 4)),
        collections.OrderedDict(a=[base, base], b=(None, 1.5, "text", torch.Size([2]))),
        {"array": np.arange(3, dtype=">i2"), "scalar": np.float16(2), "text": np.array(["é"])},
        np.zeros(2, [("a", "i1"), ("b", "M8[s]")]),
    ]
    read = [torch.nn.Parameter(base), base.clone().requires_grad_(), base.to_sparse()]
    read += [[base, base[0]], Box(), np.array([None])]
    for number, value in enumerate(kept + read):
        torch.save(value, tmp_path / f"{number:02}.pt")

    def load(path):
        value = torch.load(path, weights_only=False)
        if isinstance(value, dict | list):
            next(iter(value.values() if isinstance(value, dict) else [value]))[0] += 1
        return value

    stats = same_as_unwrapped(Reading(load, sorted(tmp_path.iterdir())))
    assert stats["hits"] == 2 * len(kept)


def test_a_large_array_is_the_callers_own_and_keeps_no_descriptor(tmp_path):
    np.save(tmp_path / "a.npy", noise(0, 5 << 20))
    data = CachedDataset(Reading(np.load, [tmp_path / "a.npy"]))
    data[0]
    descriptors = len(os.listdir("/proc/self/fd"))
    held = [data[0] for _ in range(20)]
    held[0][:] = 0
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert counts(data.stats()) == (20, 1)
    assert np.array_equal(data[0], noise(0, 5 << 20))
    del data
    assert np.array_equal(held[1], noise(0, 5 << 20))


def test_outside_a_cached_dataset_readers_remember_nothing(tmp_path):
    data = CachedDataset(Reading(np.load, written(tmp_path, "npy")))
    before = outcome(data, 0), data.stats()
    assert facts(np.load(tmp_path / "0.npy")) == before[0]
    assert data.stats() == before[1]
    for reader in (cv2.imread, np.loadtxt, torch.load, soundfile.read, functools.reduce):
        assert pickle.loads(pickle.dumps(reader)) is reader


HELD_EARLY = """
import functools, inspect, pickle, sys
import cv2, numpy as np, torch
from cv2 import imread
from numpy import loadtxt
from torch.utils.data import DataLoader
from partition import CachedDataset

def by_default(path, flags, read=cv2.imread):
    return read(path, flags)

class Early:
    of_class = cv2.imread
    static = staticmethod(cv2.imread)

    def __init__(self):
        self.loader = cv2.imread
        self.by_suffix = {"jpg": cv2.imread}
        self.partial = functools.partial(cv2.imread)
        self.fixed = (cv2.imread,)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if index == 8:
            return loadtxt(sys.argv[2])
        if index == 9:
            from tifffile import imread as late
            return late(sys.argv[3])
        readers = [imread, by_default, self.of_class, self.static, self.loader]
        readers += [self.by_suffix["jpg"], self.partial, self.fixed[0]]
        return readers[index](sys.argv[1], [0, 1, 16, 17, 32, 33, 64, 65][index])

if __name__ == "__main__":
    dataset = Early()
    signature = inspect.signature(torch.load)
    expected = [dataset[index] for index in range(9)]
    data = CachedDataset(dataset)
    loader = DataLoader(
        data, None, num_workers=1, multiprocessing_context="spawn", persistent_workers=True
    )
    for samples in (loader, loader, loader, [data[index] for index in range(9)]):
        assert all(map(np.array_equal, list(samples), expected))
    assert inspect.signature(torch.load) == signature
    print({name: each["hits"] for name, each in data.stats()["readers"].items()})
"""


def test_readers_are_found_under_any_name_also_in_a_spawned_worker(tmp_path):
    (tmp_path / "early.py").write_text(HELD_EARLY)
    paths = [written(tmp_path, suffix, 1)[0] for suffix in ("jpg", "txt", "tif")]
    hits = run(tmp_path / "early.py", *paths)
    assert hits.strip() == str({"cv2.imread": 21, "numpy.loadtxt": 3, "tifffile": 1})
