"""CachedDataset over the classes that people really train on. `make test-vision` runs these."""

import io
import json
import pickle
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from partition import CachedDataset, cached
from support.readers import Reading, counts, epoch, facts, noise, photos, same_as_unwrapped

torchvision = pytest.importorskip("torchvision")
v2 = pytest.importorskip("torchvision.transforms.v2")
from torchvision.io import decode_image, read_image  # noqa: E402

pytestmark = [pytest.mark.usefixtures("linux"), pytest.mark.filterwarnings("ignore:.*deprecated")]


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "train").mkdir()
    for name in ("cat", "dog"):
        photos(tmp_path / "train" / name, 4, (48 + len(name) + ord(name[0]), 40))
    return tmp_path / "train"


def augmentation(*more):
    steps = [v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.RandAugment(), *more]
    return v2.Compose([*steps, v2.ToImage(), v2.ToPureTensor()])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"loader": decode_image}, {"loader": read_image}])
def test_image_folder_with_any_loader(tree, options, workers):
    dataset = torchvision.datasets.ImageFolder(tree, augmentation(), **options)
    stats = same_as_unwrapped(dataset, workers)
    assert counts(stats["readers"]["torchvision" if options else "Pillow"]) == (16, 8)
    assert CachedDataset(dataset).classes == ["cat", "dog"]
    assert epoch(pickle.loads(pickle.dumps(CachedDataset(dataset)))) == epoch(dataset)


@pytest.mark.parametrize("options", [{}, {"loader": decode_image}])
def test_torchvisions_jpeg_augmentation_adds_no_entries(tree, options):
    bare = same_as_unwrapped(torchvision.datasets.ImageFolder(tree, augmentation(), **options))
    dataset = torchvision.datasets.ImageFolder(tree, augmentation(v2.JPEG((50, 52))), **options)
    assert same_as_unwrapped(dataset, epochs=6)["bytes"] == bare["bytes"]


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "gif", "image"])
def test_torchvisions_decoders_of_bytes(kind):
    contents = []
    for seed in range(3):
        Image.fromarray(noise(seed)).save(stream := io.BytesIO(), kind.replace("image", "png"))
        contents.append(torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8))
    decode = getattr(torchvision.io, f"decode_{kind}")
    options = [{}] if kind == "gif" else [{}, {"mode": torchvision.io.ImageReadMode.RGB_ALPHA}]
    if kind == "jpeg":
        options[1] = {"mode": "gray", "device": "cpu"}
    calls = [(content, each) for content in contents for each in options]
    dataset = Reading(lambda call: decode(call[0], **call[1]).add_(1), calls)
    assert counts(same_as_unwrapped(dataset)) == (2 * len(calls), len(calls))


def test_a_hooked_decoder_can_still_be_scripted(tree):
    CachedDataset([0])
    content = torchvision.io.read_file(str(tree / "cat" / "0000.jpg"))
    assert torch.jit.script(decode_image)(content).equal(decode_image(content))


def test_a_cached_function_watches_the_file_that_torchvision_opens(tree):
    folder = str(tree / "cat")
    read = cached(lambda name: decode_image(f"{folder}/{name}.jpg")[:, :8, :8].clone())
    dataset = Reading(read, ["0000"])
    assert counts(same_as_unwrapped(dataset)) == (2, 1)
    data = CachedDataset(dataset)
    data[0]
    Image.fromarray(noise(9)).save(f"{folder}/0000.jpg")
    assert facts(data[0]) == facts(dataset[0])


def test_voc_with_its_palette_masks(tmp_path):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    for name in ("ImageSets/Segmentation", "SegmentationClass"):
        (root / name).mkdir(parents=True)
    for path in sorted(photos(root / "JPEGImages", 3).iterdir()):
        Image.open(path).quantize(21).save(root / "SegmentationClass" / f"{path.stem}.png")
    (root / "ImageSets/Segmentation/train.txt").write_text("0000\n0001\n0002\n")
    dataset = torchvision.datasets.VOCSegmentation(tmp_path, transforms=v2.RandomCrop(16))
    assert counts(same_as_unwrapped(dataset, 1)) == (12, 6)


@pytest.mark.parametrize("packed", [False, True])
def test_timms_dataset_over_a_folder_and_a_tar(tree, packed):
    data = pytest.importorskip("timm.data")
    root = tree
    if packed:
        with tarfile.open(root := tree.with_suffix(".tar"), "w") as archive:
            archive.add(tree, "train")
    steps = data.create_transform(16, is_training=True, auto_augment="rand-m9-n2", re_prob=0.5)
    assert counts(same_as_unwrapped(data.ImageDataset(str(root), transform=steps))) == (16, 8)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("suffix", ["nii.gz", "npy", "png"])
def test_monais_dataset_with_its_random_transforms(tmp_path, suffix, workers):
    monai = pytest.importorskip("monai")
    nibabel = pytest.importorskip("nibabel")
    rows = [{"image": str(tmp_path / f"{seed}.{suffix}")} for seed in range(4)]
    for seed, path in enumerate(row["image"] for row in rows):
        if suffix == "nii.gz":
            nibabel.Nifti1Image(noise(seed).astype(np.int16), np.diag([2, 2, 3, 1])).to_filename(
                path
            )
        elif suffix == "npy":
            np.save(path, noise(seed))
        else:
            Image.fromarray(noise(seed)).save(path)

    def run(wrap):
        steps = monai.transforms.Compose(
            [
                monai.transforms.LoadImaged("image", ensure_channel_first=True),
                monai.transforms.RandSpatialCropd("image", 3),
                monai.transforms.RandGaussianNoised("image", prob=0.5),
            ]
        ).set_random_state(0)
        data = wrap(monai.data.Dataset(rows, steps))
        torch.manual_seed(0)
        loader = monai.data.DataLoader(data, num_workers=workers, batch_size=2, shuffle=True)
        images = [batch["image"] for _ in range(3) for batch in loader]
        return data, json.dumps([(each.tolist(), each.affine.tolist()) for each in images])

    data, samples = run(CachedDataset)
    assert samples == run(lambda dataset: dataset)[1]
    assert data.stats()["hits"] == 8
