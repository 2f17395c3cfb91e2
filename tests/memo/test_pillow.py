import io
import os
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFile, ImageOps, ImageSequence, PngImagePlugin, features

from partition import CachedDataset
from support.readers import Reading, counts, facts, noise, same_as_unwrapped, settle

pytestmark = [pytest.mark.usefixtures("linux"), pytest.mark.filterwarnings("ignore:CachedDataset")]

MODES = {
    "jpg": "L RGB CMYK",
    "png": "1 L LA P RGB RGBA I;16",
    "tif": "1 L LA P PA RGB RGBA CMYK YCbCr LAB I F I;16 I;16B",
    "gif": "L P",
    "bmp": "1 RGB",
    "ppm": "1 RGB",
    "tga": "RGB RGBA",
    "jp2": "L RGB RGBA I;16",
    "webp": "RGB RGBA",
    "avif": "RGB RGBA",
}
FEATURES = {"jp2": "jpg_2000", "webp": "webp", "avif": "avif"}


def picture(seed, mode="RGB", size=(32, 24)):
    image = Image.frombytes(mode, size, noise(seed, size[0] * size[1] * 4).tobytes())
    if mode in ("P", "PA"):
        image.putpalette(noise(seed + 1, 768).tobytes())
    return image


def loaded(source):
    image = Image.open(source)
    image.load()
    return image, image.fp is None


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("suffix", MODES)
def test_every_mode_of_every_format_comes_back_as_pillow_gives_it(tmp_path, suffix, workers):
    if suffix in FEATURES and FEATURES[suffix] not in features.get_supported():
        pytest.skip("this build of Pillow lacks the format")
    paths = []
    for seed, mode in enumerate(MODES[suffix].split()):
        paths.append(tmp_path / f"{seed}.{suffix}")
        options = {"compression": "tiff_adobe_deflate"} if suffix == "tif" else {}
        picture(seed, mode).save(paths[-1], **options)
    stats = same_as_unwrapped(Reading(loaded, paths), workers)
    assert counts(stats["readers"]["Pillow"]) == (2 * len(paths), len(paths))


def test_files_that_pillow_maps_or_that_it_has_no_hook_for_are_simply_read(tmp_path):
    paths = []
    for name, mode in [("a.tif", "L"), ("b.tif", "RGBA"), ("c.bmp", "P"), ("d.ico", "RGBA")]:
        picture(0, mode, (32, 32)).save(tmp_path / name)
        paths.append(tmp_path / name)

    def by_name_and_by_file(path):
        with open(path, "rb") as file:
            return facts(loaded(file)), loaded(path)

    same_as_unwrapped(Reading(by_name_and_by_file, paths))


def test_transparency_and_what_follows_the_pixels_of_a_png_are_kept(tmp_path):
    late = PngImagePlugin.PngInfo()
    late.add(b"prIv", b"late", after_idat=True)
    picture(0, "P").save(tmp_path / "0.png", transparency=noise(0, 256).tobytes())
    picture(1, "P").save(tmp_path / "1.gif", transparency=3)
    picture(2, "RGB", (300, 300)).save(tmp_path / "2.png", transparency=(1, 2, 3), pnginfo=late)
    stream = io.BytesIO()
    PngImagePlugin.putchunk(stream, b"tEXt", b"label\0cat")
    content = (tmp_path / "2.png").read_bytes()
    (tmp_path / "3.png").write_bytes(content[:-12] + stream.getvalue() + content[-12:])

    def read(path):
        image = Image.open(path)
        return image.convert("RGBA"), image, getattr(image, "private_chunks", None)

    data = Reading(read, sorted(tmp_path.iterdir()))
    assert data[3][1].info["label"] == "cat"
    assert counts(same_as_unwrapped(data)) == (8, 4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_turns_the_image_as_it_does_unwrapped(tmp_path, suffix):
    for turn in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = turn
        options = {"compression": "tiff_lzw"} if suffix == "tif" and turn % 2 else {}
        picture(turn).save(tmp_path / f"{turn}.{suffix}", exif=exif, **options)

    def read(path):
        image = Image.open(path)
        return ImageOps.exif_transpose(image), image

    assert counts(same_as_unwrapped(Reading(read, sorted(tmp_path.iterdir())))) == (16, 8)


def test_each_draft_and_reduction_is_an_entry_of_its_own(tmp_path):
    picture(0, size=(128, 96)).save(tmp_path / "a.jpg")
    picture(0, size=(128, 96)).save(tmp_path / "a.jp2")

    def read(choice):
        if isinstance(choice, int):
            image = Image.open(tmp_path / "a.jp2")
            image.reduce = choice
        else:
            image = Image.open(tmp_path / "a.jpg")
            image.draft(*choice)
        image.load()
        return image

    choices = [("RGB", (128, 96)), ("RGB", (64, 48)), ("L", (64, 48)), ("YCbCr", (16, 12)), 0, 1]
    assert counts(same_as_unwrapped(Reading(read, choices))) == (12, 6)


@pytest.mark.parametrize("name", ["a.tif", "lzw.tif", "a.gif", "a.png", "a.webp", "a.mpo"])
def test_pages_come_in_any_order_also_after_painting_into_one(tmp_path, name):
    first, *rest = (picture(seed) for seed in range(4))
    options = {"compression": "tiff_lzw"} if name == "lzw.tif" else {}
    first.save(tmp_path / name, save_all=True, append_images=rest, **options)

    def read(order):
        with Image.open(tmp_path / name) as image:
            if order is None:
                return [page.copy() for page in ImageSequence.Iterator(image)]
            pages = []
            for number in order:
                image.seek(number)
                pages.append(image.copy())
                image.paste(number, (0, 0, 9, 9))
            return pages

    stats = same_as_unwrapped(Reading(read, [None, [0], [2], [3, 1, 0], [1, 2, 2], [4]]))
    is_misread = name == "a.mpo" and Image.__version__.startswith("10.")  # as a malformed file
    assert stats["hits"] or is_misread or name in ("a.png", "a.webp")  # pages build on each other


def test_painting_into_an_image_changes_no_later_one(tmp_path):
    picture(0).save(tmp_path / "a.jpg")
    picture(0, "P").save(tmp_path / "a.png")

    def read(path):
        image = Image.open(path)
        before = facts(image)
        ImageDraw.Draw(image).line((0, 0, np.random.randint(32), 20), fill=7)
        image.load()[0, 0] = 5
        image.info["seen"] = True
        return before, image

    assert counts(same_as_unwrapped(Reading(read, sorted(tmp_path.iterdir())))) == (4, 2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif"])
def test_a_cut_file_fails_again_once_leniency_is_switched_off(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"a.{suffix}"
    picture(0, size=(200, 200)).save(path)
    os.truncate(path, path.stat().st_size // 2)
    dataset = Reading(loaded, [path, tmp_path / "missing.jpg", tmp_path, __file__])
    data = CachedDataset(dataset)
    for is_lenient in (False, True, False):
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)
        same_as_unwrapped(dataset)
    with pytest.raises(OSError, match="truncated"):
        data[0]


def test_bytes_from_memory_and_from_archives_are_decoded_once(tmp_path):
    contents = []
    for seed in range(10):
        picture(seed).save(tmp_path / "a.png")
        contents.append((tmp_path / "a.png").read_bytes())
        if seed in (2, 3, 4, 5):
            with zipfile.ZipFile(tmp_path / "a.zip", "a", zipfile.ZIP_DEFLATED) as archive:
                archive.write(tmp_path / "a.png", str(seed))
        elif seed in (6, 7):
            with tarfile.open(tmp_path / "a.tar", "a") as archive:
                archive.add(tmp_path / "a.png", str(seed))
        elif seed in (8, 9):
            with tarfile.open(tmp_path / f"{seed}.tgz", "w:gz") as archive:
                archive.add(tmp_path / "a.png", "a")

    def read(seed):
        if seed < 2:
            stream = io.BytesIO(contents[seed])
            return facts(loaded(stream)), stream.tell()
        if seed < 6:
            with zipfile.ZipFile(tmp_path / "a.zip") as archive, archive.open(str(seed)) as file:
                return facts(loaded(file)), file.tell()
        with tarfile.open(tmp_path / ("a.tar" if seed < 8 else f"{seed}.tgz")) as archive:
            return facts(loaded(archive.extractfile(str(seed) if seed < 8 else "a")))

    assert counts(same_as_unwrapped(Reading(read, range(10)))) == (16, 14)


def test_an_image_that_is_decoded_after_the_access_is_pillows_own(tmp_path):
    picture(0).save(tmp_path / "a.jpg")
    picture(0).save(tmp_path / "a.webp")
    assert counts(same_as_unwrapped(Reading(Image.open, sorted(tmp_path.iterdir())))) == (0, 0)


def test_what_an_open_file_had_read_ahead_never_answers_for_its_new_content(tmp_path):
    path = tmp_path / "a.ppm"
    picture(0, size=(8, 8)).save(path)
    with open(path, "rb") as held:
        held.read(1)
        with open(path, "r+b") as file:
            picture(1, size=(8, 8)).save(file, "ppm")
        settle()
        data = CachedDataset(Reading(lambda source: loaded(source)[0], [held, path]))
        data[0]
        assert data[1].tobytes() == picture(1, size=(8, 8)).tobytes()
