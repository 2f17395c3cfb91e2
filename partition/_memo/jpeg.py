"""A plain JPEG, whose remembered pixels stay packed while they can.

Most classes go on with `convert("RGB")`, which only copies, and `crop`, which needs a part. Those
two work on the packed pixels. Anything else unpacks them, and so does the end of the access.
"""

from __future__ import annotations

import sys
import weakref

from partition._memo.access import Access, Call
from partition._memo.arena import Bytes
from partition._store import packed_images
from partition._store.packed_images import MODES, Image, Packed, is_part, packed_pixels

# Set on an image whose `load` need not give access to the pixels. A miss leaves them there.
_CAN_WAIT = "_can_wait"


def _leave_packed(access: Access, image: Image, packed: Packed) -> None:
    packed_images.leave_packed(image, packed)
    held = weakref.ref(image)
    access.endings += (lambda: packed_images.unpack(held()),)


def is_plain(image: Image) -> bool:
    plugin = sys.modules.get("PIL.JpegImagePlugin")
    return plugin is not None and type(image) is plugin.JpegImageFile and image.mode in MODES


def load(call: Call, pixels: Bytes, position: int) -> object:
    """Leave the image as Pillow's `load` does, which has nothing to do for it but decode."""
    image = call.args[0]
    _leave_packed(call.access, image, Packed(image.mode, image.size, pixels.data))
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    else:
        image.fp.seek(position)
    image.map = image.fp = None
    image.tile = []
    image.readonly = 0
    return None if _CAN_WAIT in vars(image) else call.run()


def note_decoded(image: Image, pixels: Bytes) -> None:
    if _CAN_WAIT in vars(image):
        image.__dict__[_CAN_WAIT] = Packed(image.mode, image.size, pixels.data)


def _load_unseen(image: Image) -> Packed | None:
    """Load a plain JPEG. Return its pixels if they have just been decoded, and packed too."""
    state = image.__dict__
    if not (state.get("tile") and is_plain(image)):
        return None
    state[_CAN_WAIT] = None
    try:
        image.load()
    finally:
        decoded: Packed | None = state.pop(_CAN_WAIT)
    return decoded


def convert(call: Call) -> Image:
    image, *options = call.args
    is_copy = len(options) == 1 and not call.kwargs and options[0] in MODES
    if not is_copy or options[0] != image.mode:
        return call.run()
    if decoded := _load_unseen(
        image
    ):  # the copy takes the memory, as the original is mostly dropped
        copy = image._new(image.im)
        _leave_packed(call.access, image, decoded)
    elif packed := packed_pixels(image):
        copy = image._new(packed)
        _leave_packed(call.access, copy, packed)
    else:
        return call.run()
    return copy


def crop(call: Call) -> Image:
    image, *options = call.args
    if len(options) != 1 or call.kwargs or not is_part(image, options[0]):
        return call.run()
    _load_unseen(image)
    return packed_images.crop(image, options[0]) if packed_pixels(image) else call.run()
