"""An image whose pixels stay packed, at 3 bytes each, until it is first touched.

Pillow works on 4 bytes a pixel. Augmentation mostly begins with a crop, which needs only a part.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any, NamedTuple, TypeAlias

Image: TypeAlias = Any  # Pillow's, with its private members
Memory: TypeAlias = Any  # the compiled object that holds an image's pixels

PILLOW = range(10, 14)  # the major versions whose internals this is known to fit
MODES = ("RGB", "L")
_PACKED = "_packed_pixels"


def core() -> Any:
    return sys.modules["PIL.Image"].core


def can_be_packed(mode: str, size: tuple[int, int]) -> bool:
    major = int(sys.modules["PIL"].__version__.partition(".")[0])
    return mode in MODES and all(size) and major in PILLOW


def pack(memory: Memory) -> bytes:
    """Do as `tobytes` does, in one piece, and without loading the image again."""
    width, height = memory.size
    encoder = core().raw_encoder(memory.mode, memory.mode)
    encoder.setimage(memory, (0, 0, width, height))
    _, status, pixels = encoder.encode(4 * width * height)
    if status != 1:
        raise OSError(f"encoder status {status}")
    return bytes(pixels)


def fill(memory: Memory, pixels: memoryview, stride: int = 0) -> None:
    decoder = core().raw_decoder(memory.mode, memory.mode, stride)
    decoder.setimage(memory, (0, 0, *memory.size))
    if decoder.decode(pixels) != (-1, 0):
        raise OSError("The stored pixels do not fit this image.")


class Packed(NamedTuple):
    """What `Image._new` and `Image._crop` use of Pillow's image memory."""

    mode: str
    size: tuple[int, int]
    pixels: memoryview

    def crop(self, box: tuple[int, int, int, int]) -> Memory:
        left, top, right, bottom = box
        width, height = self.size
        if not (0 <= left < right <= width and 0 <= top < bottom <= height):
            return self.unpack().crop(box)
        depth = len(self.mode)
        memory = core().new(self.mode, (right - left, bottom - top))
        fill(memory, self.pixels[depth * (top * width + left) :], depth * width)
        return memory

    def unpack(self) -> Memory:
        return self.crop((0, 0, *self.size))


class _Unpacker:
    """An attribute of the class, which Python reaches only where an image lacks its memory."""

    def __get__(self, image: object, owner: type) -> Memory:
        name, state = _memory_name(), {} if image is None else vars(image)
        if packed := state.get(_PACKED):  # unless another thread has just unpacked them
            state.setdefault(name, packed.unpack())
            state.pop(_PACKED, None)
        if name not in state:
            raise AttributeError(name)
        return state[name]


@cache
def _memory_name() -> str:
    """Return the attribute that holds an image's memory, with the unpacker set behind it."""
    kind = sys.modules["PIL.Image"].Image
    name = "_im" if isinstance(vars(kind).get("im"), property) else "im"
    setattr(kind, name, _Unpacker())
    return name


def leave_packed(image: Image, packed: Packed) -> None:
    """Give an image these pixels in place of its memory. They must last until `unpack`."""
    state = image.__dict__
    state[_PACKED] = packed
    del state[_memory_name()]


def unpack(image: Image | None) -> None:
    getattr(image, _memory_name(), None)


def packed_pixels(image: Image) -> Packed | None:
    """Return an image's pixels, if they are still packed."""
    state = vars(image)
    packed: Packed | None = state.get(_PACKED)
    return packed if packed and _memory_name() not in state else None


def is_part(image: Image, box: Any) -> bool:
    """Whether `image.crop(box)` has nothing to do but cut."""
    is_plain = type(box) is tuple and len(box) == 4 and set(map(type, box)) <= {int, float}
    return is_plain and box[0] < box[2] and box[1] < box[3] and box != (0, 0, *image.size)


def crop(image: Image, box: object = None) -> Image:
    """Do as `Image.crop`, and unpack no more than the box."""
    if is_part(image, box) and (packed := packed_pixels(image)):
        return image._new(image._crop(packed, box))
    return type(image).crop(image, box)
