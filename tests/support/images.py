"""Things that a user's code may do to an image, each a function of it and of a generator."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import ImageDraw, ImageOps

from support.readers import facts


def anywhere(image, choose):
    edges = [0, 1, image.width - 1, image.width, image.height, -3, 400, 2.5, 7.5]
    return tuple(choose.choice([*edges, *choose.sample(range(300), 6)]) for _ in range(4))


def inside(image, choose):
    left, right = sorted(choose.sample(range(image.width + 1), 2))
    top, bottom = sorted(choose.sample(range(image.height + 1), 2))
    return left, top, right, bottom


STEPS = [
    lambda image, _: image.convert(image.mode),
    lambda image, _: image.convert("RGB"),
    lambda image, _: image.convert(mode="L"),
    lambda image, choose: image.crop(inside(image, choose)),
    lambda image, choose: image.crop(anywhere(image, choose)),
    lambda image, choose: image.crop(np.array(inside(image, choose)).tolist()),
    lambda image, _: image.crop((0, 0, *image.size)),
    lambda image, _: image.crop((0.2, 0.2, 0.3, 0.3)),
    lambda image, _: image.paste(9, (0, 0, 50, 50)),
    lambda image, _: ImageDraw.Draw(image).line((0, 0, 99, 99), 7),
    lambda image, _: image.load().__setitem__((1, 1), 5),
    lambda image, _: image.putalpha(9),
    lambda image, _: image.thumbnail((40, 40)),
    lambda image, _: image.draft("L", (70, 50)),
    lambda image, _: image.info.update(seen=True),
    lambda image, _: image.close(),
    lambda image, _: image.tobytes("raw", "RGBX"),
    lambda image, _: ImageOps.exif_transpose(image),
    lambda image, _: copy.copy(image),
    lambda image, _: facts(pickle.loads(pickle.dumps(image.convert(image.mode)))),
    lambda image, _: list(ThreadPoolExecutor(2).map(facts, [image.convert(image.mode)] * 2)),
]


def attempt(work, *arguments):
    try:
        return work(*arguments)
    except Exception as error:
        return type(error), str(error)
