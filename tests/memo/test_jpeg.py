"""A remembered JPEG is unpacked only as far as it is used, which no caller can tell."""

import asyncio
import random

import pytest
from PIL import Image

from partition import CachedDataset
from support.images import STEPS, attempt, inside
from support.readers import Reading, counts, facts, noise, photos, same_as_unwrapped

pytestmark = [pytest.mark.usefixtures("linux"), pytest.mark.filterwarnings("ignore:CachedDataset")]
WIDTH, HEIGHT = 301, 223  # large enough to be read in place


@pytest.fixture
def paths(tmp_path):
    photo = Image.fromarray(noise(0, HEIGHT, WIDTH, 3))
    for mode in ("RGB", "L", "CMYK"):
        photo.convert(mode).save(tmp_path / f"{mode}.jpg", comment=mode)
    return sorted(tmp_path.iterdir())


def test_any_run_of_calls_gives_what_it_gives_unwrapped(paths):
    def read(seed):
        choose = random.Random(seed)
        with open(paths[seed % 3], "rb") as file:
            images, others = [Image.open(file if seed % 2 else paths[seed % 3])], []
            for step in [choose.choice(STEPS[:5]), *choose.choices(STEPS, k=4)]:
                result = attempt(step, choose.choice(images), choose)
                (images if isinstance(result, Image.Image) else others).append(result)
            return others, file.tell(), [attempt(facts, image) for image in images]

    assert same_as_unwrapped(Reading(read, range(300)), epochs=1)["hits"] > 250


def test_a_file_that_is_read_for_the_first_time_gives_what_it_gives_unwrapped(tmp_path):
    def read(seed):
        choose = random.Random(seed)
        original = Image.open(tmp_path / f"{seed}.jpg")
        images, others = [original, original.convert("RGB")], []
        for step in choose.choices(STEPS, k=3):
            result = attempt(step, choose.choice(images), choose)
            (images if isinstance(result, Image.Image) else others).append(result)
        return others, [attempt(facts, image) for image in images]

    for seed in range(100):
        Image.fromarray(noise(seed, 60, 80, 3)).save(tmp_path / f"{seed}.jpg")
    assert same_as_unwrapped(Reading(read, range(100)), epochs=1)["misses"] == 100


def test_an_image_that_outlives_the_access_is_like_any_other(paths):
    def read(path):
        with open(path, "rb") as file:
            image = Image.open(file)
            return image, image.convert(image.mode)

    data = CachedDataset(Reading(read, paths))
    for index in [0, 1, 2] * 2:
        got, expected = data[index], read(paths[index])
        assert [vars(each).keys() for each in got] == [vars(each).keys() for each in expected]
        assert facts(got) == facts(expected)
    assert counts(data.stats()) == (3, 3)


def test_a_file_that_is_closed_too_early_fails_as_it_does_unwrapped(paths):
    def read(is_early):
        with open(paths[2], "rb") as file:
            image = Image.open(file)
            if not is_early:
                return image.convert("RGB")
        return image.convert("RGB")

    assert same_as_unwrapped(Reading(read, [False, True]))["hits"] == 2


def test_a_crop_that_is_too_large_is_refused_as_it_is_unwrapped(paths, monkeypatch):
    def read(path):
        image = Image.open(path)
        with monkeypatch.context() as patch:
            patch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
            return attempt(image.crop, (0, 0, 99, 99))

    assert counts(same_as_unwrapped(Reading(read, paths))) == (6, 3)


def test_a_thread_that_shares_the_access_decodes_during_anothers_hit(tmp_path, paths):
    Image.fromarray(noise(1)).save(tmp_path / "a.png")
    others = iter(paths)

    def read(path):
        image, meanwhile, other = Image.open(path), [], next(others)

        def prepare():
            type(image).load_prepare(image)
            thread = asyncio.to_thread(lambda: facts(Image.open(other)))
            meanwhile.append(asyncio.run(thread))

        image.load_prepare = prepare
        image.load()
        return meanwhile

    data = CachedDataset(Reading(read, [tmp_path / "a.png"]))
    assert [data[0] for _ in paths] == [[facts(Image.open(path))] for path in paths]


def test_workers_that_add_megabytes_at_once_each_find_the_right_pixels(tmp_path):
    def read(path):
        image = Image.open(path).convert("RGB")
        return image.crop(inside(image, random)).resize((9, 9), Image.Resampling.BOX).tobytes()

    folder = photos(tmp_path / "photos", 40, (500, 375))
    stats = same_as_unwrapped(Reading(read, sorted(folder.iterdir())), workers=2, epochs=2)
    assert counts(stats) == (40, 40)
