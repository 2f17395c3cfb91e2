"""Pillow's decoding. Only the pixels are remembered, as its decoders leave them.

Except for a plain JPEG, a hit runs Pillow's own `load` with decoders that do nothing. So the
format, the palette, EXIF, later pages and the closing of the file stay Pillow's work.
"""

from __future__ import annotations

import contextlib
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from partition._memo import jpeg
from partition._memo.access import ACCESS, Call, Lookup, Request, remember
from partition._memo.arena import Bytes
from partition._store import packed_images
from partition._store.packed_images import Image

# Their decoders leave nothing behind but pixels and a position in the file.
_FORMATS = frozenset({"JPEG", "MPO", "PNG", "TIFF", "JPEG2000", "BMP", "GIF", "PPM", "TGA", "QOI"})
_UNREAD = "_PngImageFile__idat"  # the bytes of the current chunk that lie past that position
_TAIL = struct.Struct("<qq")  # those two, which follow the pixels
_thread = threading.local()  # while it `is_replaying`, its decoders do nothing


def load(call: Call) -> object:
    image = call.args[0]
    if not image.tile or image.format in ("WEBP", "AVIF"):
        return call.run()
    lookup = Lookup(call, _request(image) or Request(None), to_read=True)
    if lookup.payload is not None:
        return _replay(call, image, lookup.payload)
    if not lookup.may_keep(image.width * image.height * len(image.getbands())):
        return call.run()
    entries = []

    def take() -> None:
        # A mapped file is not decoded, and a PNG that ends early has read ahead.
        is_plain = not getattr(image, "map", None) and not (_is_png(image) and image.png.queue)
        with contextlib.suppress(Exception):
            if is_plain and lookup.is_unchanged():  # before Pillow closes the file
                pixels = np.frombuffer(packed_images.pack(image.im), np.uint8)
                tail = _TAIL.pack(image.fp.tell(), vars(image)[_UNREAD] if _is_png(image) else 0)
                entries.append([pixels, np.frombuffer(tail, np.uint8)])

    result = _run(call, image, take)
    if entries:
        lookup.keep(entries[0])
        jpeg.note_decoded(image, entries[0][0])
    return result


def _replay(call: Call, image: Image, payload: Bytes) -> object:
    position, unread = _TAIL.unpack_from(payload.data, -_TAIL.size)
    if jpeg.is_plain(image):
        return jpeg.load(call, payload, position)

    def fill() -> None:
        _thread.is_replaying = False
        if not getattr(image, "map", None):
            packed_images.fill(image.im, payload.data)
            image.fp.seek(position)
            if _is_png(image):
                setattr(image, _UNREAD, unread)

    _thread.is_replaying = True
    try:
        return _run(call, image, fill)
    finally:
        _thread.is_replaying = False


def _run(call: Call, image: Image, after_decoding: Callable[[], None]) -> object:
    def load_end() -> None:
        del image.load_end
        after_decoding()
        image.load_end()

    image.load_end = load_end
    try:
        return call.run()
    finally:
        image.__dict__.pop("load_end", None)


def _is_png(image: Image) -> bool:
    return bool(image.format == "PNG")


def _request(image: Image) -> Request | None:
    if image.format not in _FORMATS or not type(image).__module__.startswith("PIL."):
        return None
    if _is_png(image) and image.is_animated:
        return None
    is_lenient = sys.modules["PIL.ImageFile"].LOAD_TRUNCATED_IMAGES
    tiles = [tuple(tile) for tile in image.tile]
    if vars(image).get("_im", vars(image).get("im")) is not None:
        # The decoder paints over an earlier page, so it must be sure to cover that.
        covers = len(tiles) == 1 and tiles[0][1] == (0, 0, *image.size)
        if is_lenient or not covers or image.format not in ("TIFF", "MPO"):
            return None
    if image.format == "JPEG2000":
        tiles = [(*tile[:3], tile[3][:3]) for tile in tiles]  # without the file's descriptor
    codecs = getattr(packed_images.core(), "jpeglib_version", None)
    width, height = image.size
    arguments = f"{image.mode} {width} {height} {tiles} {image.decoderconfig} {is_lenient} {codecs}"
    return Request(image.fp, arguments, most=8 * width * height + 2**23)


class _IdleDecoder:
    pulls_fd = True  # so Pillow reads nothing for it

    def decode(self, data: bytes) -> tuple[int, int]:
        return -1, 0

    def setimage(self, *arguments: object) -> None:
        pass

    setfd = cleanup = setimage


def get_decoder(call: Call) -> object:
    return _IdleDecoder() if getattr(_thread, "is_replaying", False) else call.run()


def open_whole(call: Call) -> None:
    """Open a WebP or AVIF file, whose decoder is given all its bytes at once."""
    image = call.args[0]
    start = image.fp.tell()
    call.run()
    if image.n_frames == 1 and hasattr(image, "_decoder"):
        image.fp.seek(start)
        image._decoder = _WholeDecoder(call, image._decoder, image.fp.read())


class _WholeDecoder:
    def __init__(self, opening: Call, decoder: object, content: bytes) -> None:
        self._reader = opening.reader
        self._build = opening.build
        self._decoder = decoder
        self._content: bytes | None = content

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._decoder, name)
        if name not in ("get_next", "get_frame"):
            return method
        content, self._content = self._content, None  # a decoder may answer otherwise next time
        if content is None or (access := ACCESS.get()) is None:
            return method

        def decode(*arguments: int) -> tuple[Any, ...] | None:
            frame = method(*arguments)
            return frame and (np.frombuffer(frame[0], np.uint8), *frame[1:])

        def remembered(*arguments: int) -> tuple[Any, ...] | None:
            call = Call(access, self._reader, self._build, decode, arguments, {})
            choice = getattr(sys.modules.get("PIL.AvifImagePlugin"), "DECODE_CODEC_CHOICE", "auto")
            frame = remember(call, Request(memoryview(content), (arguments, choice)))
            return frame and (frame[0].tobytes(), *frame[1:])

        return remembered
