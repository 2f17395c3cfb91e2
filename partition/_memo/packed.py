"""A JPEG's remembered pixels, which stay packed until the image is first touched.

Most classes go on with `convert("RGB")`, which only copies, and `crop`, which needs a part. Those
two work on the packed pixels. Anything else unpacks them, and so does the end of the access.
"""

from __future__ import annotations

import sys
import weakref
from functools import cache
from typing import Any, NamedTuple

from partition._memo.access import Access, Call
from partition._memo.arena import Bytes

CAN_WAIT = "_can_wait"  # an attribute of an image whose `load` need not give access to the pixels
_PACKED = "_packed_pixels"


def core() -> Any:
    return sys.modules["PIL.Image"].core


def fill(memory: Any, pixels: memoryview, stride: int = 0) -> None:
    decoder = core().raw_decoder(memory.mode, memory.mode, stride)
    decoder.setimage(memory, (0, 0, *memory.size))
    if decoder.decode(pixels) != (-1, 0):
        raise OSError("The remembered pixels do not fit this image.")


class _Packed(NamedTuple):
    """What `Image._new` and `Image._crop` use of Pillow's image memory."""

    mode: str
    size: tuple[int, int]
    pixels: memoryview

    def crop(self, box: tuple[int, int, int, int]) -> Any:
        left, top, right, bottom = box
        width, height = self.size
        if not (0 <= left < right <= width and 0 <= top < bottom <= height):
            return self.unpack().crop(box)
        depth = len(self.mode)
        memory = core().new(self.mode, (right - left, bottom - top))
        fill(memory, self.pixels[depth * (top * width + left) :], depth * width)
        return memory

    def unpack(self) -> Any:
        return self.crop((0, 0, *self.size))


class _Unpacker:
    """An attribute of the class, which Python reaches only where an image lacks its memory."""

    def __get__(self, image: object, owner: type) -> Any:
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


def _leave_packed(access: Access, image: Any, packed: _Packed) -> None:
    state = vars(image)
    state[_PACKED] = packed
    del state[_memory_name()]
    held = weakref.ref(image)
    access.endings += (lambda: getattr(held(), _memory_name(), None),)


def is_plain_jpeg(image: Any) -> bool:
    plugin = sys.modules.get("PIL.JpegImagePlugin")
    return plugin is not None and type(image) is plugin.JpegImageFile and image.mode in ("RGB", "L")


def load(call: Call, pixels: Bytes, position: int) -> Any:
    """Leave a plain JPEG as Pillow's `load` does, which has nothing to do for it but decode."""
    image = call.args[0]
    _leave_packed(call.access, image, _Packed(image.mode, image.size, pixels.data))
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    else:
        image.fp.seek(position)
    image.map = image.fp = None
    image.tile = []
    image.readonly = 0
    return None if CAN_WAIT in vars(image) else call.run()


def _packed_pixels(image: Any) -> _Packed | None:
    """Load a plain JPEG, and return an image's pixels if they are still packed."""
    state = vars(image)
    if state.get("tile") and is_plain_jpeg(image):
        state[CAN_WAIT] = True
        try:
            image.load()
        finally:
            del state[CAN_WAIT]
    packed: _Packed | None = state.get(_PACKED)
    return packed if packed and _memory_name() not in state else None


def convert(call: Call) -> Any:
    image, *options = call.args
    is_copy = len(options) == 1 and not call.kwargs and options[0] in ("RGB", "L")
    if not is_copy or options[0] != image.mode or (packed := _packed_pixels(image)) is None:
        return call.run()
    copy = image._new(packed)
    _leave_packed(call.access, copy, packed)
    return copy


def crop(call: Call) -> Any:
    image, *options = call.args
    box: Any = options[0] if len(options) == 1 and not call.kwargs else None
    is_plain = type(box) is tuple and len(box) == 4 and set(map(type, box)) <= {int, float}
    is_part = is_plain and box[0] < box[2] and box[1] < box[3] and box != (0, 0, *image.size)
    if not is_part or (packed := _packed_pixels(image)) is None:
        return call.run()
    return image._new(image._crop(packed, box))
