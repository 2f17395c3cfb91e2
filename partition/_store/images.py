"""Pillow's images as bytes, and back. Pillow is imported only by those who have an image."""

from __future__ import annotations

import contextlib
import pickle
import struct
import sys
from functools import cache
from typing import IO, TYPE_CHECKING, Any, SupportsIndex

from partition._store.packed_images import Packed, can_be_packed, leave_packed, pack

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage


def is_image(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    if pillow is None or not isinstance(value, pillow.Image):
        return False
    return type(value).__module__.startswith("PIL.") or type(value) is _paged_class()


def encode_frame(image: PillowImage) -> bytes:
    image.load()
    pixels = pack(image.im) if can_be_packed(image.mode, image.size) else image.tobytes()
    palette = None
    if image.mode in ("P", "PA") and image.palette is not None:
        palette = image.getpalette(image.palette.mode), image.palette.mode
    about = pickle.dumps((image.mode, image.size, palette, image.info), 4)
    return b"".join([struct.pack("<q", len(about)), about, pixels])


def decode_frame(payload: memoryview, may_stay_packed: bool = False) -> PillowImage:
    from PIL import Image

    end = 8 + struct.unpack_from("<q", payload)[0]
    mode, size, palette, info = pickle.loads(payload[8:end])
    if may_stay_packed and can_be_packed(mode, size):
        packed = Packed(mode, size, payload[end:])
        image = Image.Image()._new(packed)  # type: ignore[arg-type]
        leave_packed(image, packed)
    else:
        image = Image.frombytes(mode, size, payload[end:])
    if palette is not None:
        image.putpalette(*palette)
    image.info = info
    return image


def encode_image(image: PillowImage) -> tuple[str, bytes]:
    """Return "image" and its pixels, or "pages" and all frames of one that can seek to several."""
    shown, count = encode_frame(image), 1  # first: seeking drops what was done to it in place
    # Once its file is closed, the frame that was loaded is all that anyone can reach.
    with contextlib.suppress(ValueError, AttributeError, OSError):
        count = getattr(image, "n_frames", 1)
    file = getattr(image, "_fp", None) if count > 1 else None
    if count == 1 or (type(image) is not _paged_class() and _is_closed(file)):
        return "image", shown
    current, frames = image.tell(), []
    for number in range(count):
        image.seek(number)
        frames.append(shown if number == current else encode_frame(image))
    image.seek(current)
    return "pages", pickle.dumps((frames, current), 4)


def _is_closed(file: IO[bytes] | None) -> bool:
    try:
        return bool(file is not None and file.closed)
    except ValueError:  # Pillow leaves a stand-in that raises
        return True


def decode_pages(payload: bytes | memoryview) -> object:
    return _paged_class()(*pickle.loads(payload))


@cache
def _paged_class() -> Any:
    from PIL import Image

    class Pages(Image.Image):
        """An image that seeks to frames in memory, as one opened from a file does."""

        is_animated = True

        def __init__(self, frames: list[bytes], current: int) -> None:
            super().__init__()
            self._frames, self._current, self.n_frames = frames, -1, len(frames)
            self.seek(current)

        def seek(self, frame: int) -> None:
            if not 0 <= frame < self.n_frames:
                raise EOFError("attempt to seek outside sequence")
            if frame != self._current:
                vars(self).update(vars(decode_frame(memoryview(self._frames[frame]))))
                self._current = frame

        def tell(self) -> int:
            return self._current

        def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
            return decode_pages, (encode_image(self)[1],)

    return Pages
