"""The table of readers.

Most have a function with the reader's own parameters, which says what decides the result. A call
that does not fit it, or for which it returns None, is simply made.
"""

from __future__ import annotations

import contextlib
import io
import locale
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from partition._memo import jpeg, pillow
from partition._memo.access import Call, Request, remember
from partition._store.packed_images import PILLOW

Handler = Callable[[Call], object]


class Hooked(NamedTuple):
    name: str  # in the statistics
    library: str  # the module whose import calls for the hook
    target: str
    handle: Handler
    majors: range | None = None  # the versions whose internals the hook is known to fit
    opens_natively: bool = False  # compiled code opens the path, unseen by Python's audit events


def _by(describe: Callable[..., Request | None]) -> Handler:
    def handle(call: Call) -> object:
        request = None
        with contextlib.suppress(Exception):
            request = describe(*call.args, **call.kwargs)
        return remember(call, request)

    return handle


def _whole(source: object, *options: object, **named: object) -> Request:
    return Request(source, (options, named))


def _imread(filename: str, flags: int | None = None) -> Request:
    return Request(os.fspath(filename), flags)


def _imdecode(buf: NDArray[np.uint8], flags: int) -> Request:
    return Request(buf.data, (buf.dtype, buf.shape, flags))


def _decode_image(input: torch.Tensor | str, *options: object, **named: object) -> Request:
    if not isinstance(input, torch.Tensor):
        return Request(os.fspath(input), (options, named))
    return Request(np.from_dlpack(input).data, (input.dtype, tuple(input.shape), options, named))


def _npz_member(archive: Any, key: str) -> Request:
    members = archive.zip.NameToInfo
    found = [members[name] for name in (key, f"{key}.npy") if name in members]
    places = [(each.header_offset, each.compress_size, each.CRC) for each in found]
    options = (key, places, archive.allow_pickle, archive.max_header_size, archive.pickle_kwargs)
    if type(archive.zip.fp) is not io.BytesIO:
        return Request(archive.zip.fp, options, most=0, moves=False)
    start, size, _ = places[0]
    return Request(memoryview(archive.zip.fp.getvalue())[start : start + size + 1024], options)


def _loadtxt(fname: str, *options: object, **named: object) -> Request | None:
    if named.get("max_rows") is not None or len(options) > 9:
        return None
    return Request(os.fspath(fname), (options, named, locale.getpreferredencoding(False)))


def _torch_load(f: object, *options: object, **named: object) -> Request | None:
    forced = [os.environ.get(f"TORCH_FORCE_{no}WEIGHTS_ONLY_LOAD") for no in ("", "NO_")]
    return None if named.get("mmap") else Request(f, (options, named, forced))


def _sound(
    file: object,
    frames: int = -1,
    start: int = 0,
    stop: int | None = None,
    *options: object,
    **named: object,
) -> Request | None:
    codecs = sys.modules["soundfile"].__libsndfile_version__
    is_whole = (frames, start, stop) == (-1, 0, None)
    return Request(file, (options, named, codecs)) if is_whole else None


def _open_sound(call: Call) -> None:
    call.run()
    vars(call.args[0])["_opened_at"] = call.access.began


def _read_open_sound(call: Call) -> object:
    """Serve the first and whole read of a lossless file that this access has opened by name."""
    file, *options = call.args
    frames = options[0] if options else call.kwargs.get("frames", -1)
    is_fresh = vars(file).pop("_opened_at", None) == call.access.began and file.mode == "r"
    is_lossless = file.subtype.startswith(("PCM", "FLOAT", "DOUBLE")) and file.format != "RAW"
    is_named = isinstance(file.name, str) and not file.closed and file.seekable()
    if not (is_fresh and is_lossless and is_named and frames in (-1, file.frames)) or file.tell():
        return remember(call, None)
    sound = remember(call, Request(file.name, (options, call.kwargs)))
    if not file.tell():
        file.seek(len(sound))
    return sound


def _tiff(
    files: Any, *, key: object = None, series: object = None, **named: object
) -> Request | None:
    is_pattern = isinstance(files, str) and ("*" in files or "?" in files)
    if is_pattern or not named.keys() <= {"level", "squeeze", "maxworkers"}:
        return None
    is_page = key is None or isinstance(key, int | np.integer)
    start = files.tell() if isinstance(files, io.IOBase) else None

    def is_alone() -> bool:
        """Microscopes spread one image over several files."""
        with contextlib.ExitStack() as stack:
            if start is not None:
                stack.callback(files.seek, files.tell())
                files.seek(start)
            tiff = stack.enter_context(sys.modules["tifffile"].TiffFile(files))
            names = re.findall(r'(?:FileName|MetadataFile)="([^"]*)"', tiff.ome_metadata or "")
            return set(names) <= {tiff.filename} and not (tiff.is_micromanager or tiff.is_ndtiff)

    return Request(files, (key, series, named), is_alone=is_alone) if is_page else None


def _volume(proxy: Any, slicer: object) -> Request | None:
    parts = slicer if type(slicer) is tuple else (slicer,)
    is_whole = all(part is ... or (type(part) is slice and part == slice(None)) for part in parts)
    is_plain = type(proxy).__name__ == "ArrayProxy" and not hasattr(proxy, "_opener")
    if not (is_whole and is_plain and len(parts) <= len(proxy.shape)):
        return None
    layout = (tuple(map(int, proxy.shape)), proxy.dtype, proxy.offset, proxy.order, proxy._mmap)
    return Request(os.fspath(proxy.file_like), (layout, repr(parts)))


def _encoding(length: Callable[[Call, Any], int]) -> Handler:
    """Note how long an encoder's output is, to know it again when it is decoded."""

    def handle(call: Call) -> object:
        result = call.run()
        with contextlib.suppress(Exception):
            call.access.encoded += (length(call, result),)
        return result

    return handle


_saving = _encoding(lambda call, _: len([*call.args, *call.kwargs.values()][1].getvalue()))
_VISION = "torchvision.io.image"
_NPZ = "numpy.lib.npyio:NpzFile.__getitem__"
_PROXY = "nibabel.arrayproxy:ArrayProxy._get_unscaled"


def _pillow(target: str, handle: Handler) -> Hooked:
    return Hooked("Pillow", "PIL.Image", f"PIL.{target}", handle, PILLOW)


def _vision(name: str, handle: Handler, takes_path: bool = False) -> Hooked:
    return Hooked("torchvision", _VISION, f"{_VISION}:{name}", handle, opens_natively=takes_path)


READERS = [
    _pillow("Image:_getdecoder", pillow.get_decoder),
    _pillow("ImageFile:ImageFile.load", pillow.load),
    _pillow("TiffImagePlugin:TiffImageFile._load_libtiff", pillow.load),
    _pillow("WebPImagePlugin:WebPImageFile._open", pillow.open_whole),
    _pillow("AvifImagePlugin:AvifImageFile._open", pillow.open_whole),
    _pillow("Image:Image.convert", jpeg.convert),
    _pillow("Image:Image.crop", jpeg.crop),
    _pillow("Image:Image.save", _saving),
    Hooked("cv2.imread", "cv2", "cv2:imread", _by(_imread), opens_natively=True),
    Hooked("cv2.imdecode", "cv2", "cv2:imdecode", _by(_imdecode)),
    Hooked("cv2.imencode", "cv2", "cv2:imencode", _encoding(lambda _, result: result[1].size)),
    _vision("decode_image", _by(_decode_image), takes_path=True),
    _vision("read_image", _by(_decode_image), takes_path=True),
    _vision("read_file", Call.run, takes_path=True),
    *(_vision(f"decode_{kind}", _by(_decode_image)) for kind in ("jpeg", "png", "webp", "gif")),
    _vision("encode_jpeg", _encoding(lambda _, result: result.numel())),
    Hooked("numpy.load", "numpy", "numpy.lib.format:read_array", _by(_whole)),
    Hooked("numpy.load", "numpy", _NPZ, _by(_npz_member), range(1, 3)),
    Hooked("numpy.loadtxt", "numpy", "numpy:loadtxt", _by(_loadtxt)),
    Hooked("torch.load", "torch", "torch:load", _by(_torch_load)),
    Hooked("soundfile", "soundfile", "soundfile:read", _by(_sound)),
    Hooked("soundfile", "soundfile", "soundfile:SoundFile.__init__", _open_sound, range(1), True),
    Hooked("soundfile", "soundfile", "soundfile:SoundFile.read", _read_open_sound, range(1)),
    Hooked("scipy.io.wavfile", "scipy.io.wavfile", "scipy.io.wavfile:read", _by(_whole)),
    Hooked("tifffile", "tifffile", "tifffile:imread", _by(_tiff)),
    Hooked("nibabel", "nibabel", _PROXY, _by(_volume), range(5, 6)),
]
