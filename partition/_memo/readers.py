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

from partition._memo import pillow
from partition._memo.access import Call, Request, remember

Handler = Callable[[Call], Any]


class Reader(NamedTuple):
    name: str  # in the statistics
    library: str  # the module whose import calls for the hook
    target: str
    handle: Handler
    majors: range | None = None  # the versions whose internals the hook is known to fit
    opens_natively: bool = False  # compiled code opens the path, unseen by Python's audit events


def _by(describe: Callable[..., Request | None]) -> Handler:
    def handle(call: Call) -> Any:
        request = None
        with contextlib.suppress(Exception):
            request = describe(*call.args, **call.kwargs)
        return remember(call, request)

    return handle


def _imread(filename: Any, flags: Any = None) -> Request:
    return Request(os.fspath(filename), flags)


def _imdecode(buf: Any, flags: Any) -> Request:
    return Request(buf.data, (buf.dtype, buf.shape, flags))


def _decode_image(input: Any, *options: Any, **named: Any) -> Request | None:
    if named.get("device", "cpu") != "cpu" or any("cuda" in str(each) for each in options):
        return None
    if type(input) is not torch.Tensor:
        return Request(os.fspath(input), (options, named))
    return Request(np.from_dlpack(input).data, (input.dtype, tuple(input.shape), options, named))


def _read_image(path: Any, *options: Any, **named: Any) -> Request:
    return Request(os.fspath(path), (options, named))


def _read_array(fp: Any, *options: Any, **named: Any) -> Request | None:
    return Request(fp, (options, named)) if isinstance(fp, io.IOBase) else None


def _npz_member(archive: Any, key: str) -> Request:
    members = archive.zip.NameToInfo
    found = [members[name] for name in (key, f"{key}.npy") if name in members]
    places = [(each.header_offset, each.compress_size, each.CRC) for each in found]
    options = (key, places, archive.allow_pickle, archive.max_header_size, archive.pickle_kwargs)
    if type(archive.zip.fp) is not io.BytesIO:
        return Request(archive.zip.fp, options, most=0, moves=False)
    start, size, _ = places[0]
    return Request(memoryview(archive.zip.fp.getvalue())[start : start + size + 1024], options)


def _loadtxt(fname: Any, *options: Any, max_rows: None = None, **named: Any) -> Request | None:
    if max_rows is not None or len(options) > 9:
        return None
    return Request(os.fspath(fname), (options, named, locale.getpreferredencoding(False)))


def _torch_load(f: Any, map_location: Any = None, *, mmap: Any = None, **named: Any) -> Any:
    forced = [os.environ.get(f"TORCH_FORCE_{no}WEIGHTS_ONLY_LOAD") for no in ("", "NO_")]
    allowed = sorted(map(repr, getattr(torch.serialization, "get_safe_globals", list)()))
    return None if mmap else Request(f, (map_location, named, forced, allowed))


def _sound(
    file: Any, frames: int = -1, start: int = 0, stop: None = None, *options: Any, **named: Any
) -> Request | None:
    is_whole = (frames, start, stop) == (-1, 0, None)
    codecs = sys.modules["soundfile"].__libsndfile_version__
    return Request(file, (options, named, codecs)) if is_whole else None


def _open_sound(call: Call) -> None:
    call.run()
    vars(call.args[0])["_opened_at"] = call.access.began


def _read_open_sound(call: Call) -> Any:
    """Serve the first and whole read of a lossless file that this access has opened by name."""

    def describe(file: Any, frames: int = -1, *options: Any, **named: Any) -> Request | None:
        is_fresh = vars(file).pop("_opened_at", None) == call.access.began and file.mode == "r"
        is_lossless = file.subtype.startswith(("PCM", "FLOAT", "DOUBLE")) and file.format != "RAW"
        if is_fresh and is_lossless and frames in (-1, file.frames) and file.tell() == 0:
            whole.append(file)
            return Request(os.fspath(file.name), (frames < 0, options, named))
        return None

    whole: list[Any] = []
    sound = _by(describe)(call)
    for file in whole:
        if file.tell() != file.frames and len(sound) == file.frames:
            file.seek(file.frames)
    return sound


def _wav(filename: Any, mmap: bool = False) -> Request | None:
    return None if mmap else Request(filename)


def _tiff(files: Any, *, key: Any = None, series: Any = None, **named: Any) -> Request | None:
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


def _volume(proxy: Any, slicer: Any) -> Request | None:
    parts = slicer if type(slicer) is tuple else (slicer,)
    is_whole = all(part is ... or (type(part) is slice and part == slice(None)) for part in parts)
    is_plain = type(proxy).__name__ == "ArrayProxy" and not hasattr(proxy, "_opener")
    if not (is_whole and is_plain and len(parts) <= len(proxy.shape)):
        return None
    layout = (tuple(map(int, proxy.shape)), proxy.dtype, proxy.offset, proxy.order, proxy._mmap)
    return Request(os.fspath(proxy.file_like), (layout, repr(parts)))


def _encoding(length: Callable[[Call, Any], int]) -> Handler:
    """Note how long an encoder's output is, to know it again when it is decoded."""

    def handle(call: Call) -> Any:
        result = call.run()
        with contextlib.suppress(Exception):
            call.access.encoded += (length(call, result),)
        return result

    return handle


_saving = _encoding(lambda call, _: len([*call.args, call.kwargs.get("fp")][1].getvalue()))
_PILLOW, _VISION = range(10, 14), "torchvision.io.image"

READERS = [
    Reader("Pillow", "PIL.Image", "PIL.Image:_getdecoder", pillow.get_decoder, _PILLOW),
    *(
        Reader("Pillow", "PIL.Image", target, handle, _PILLOW)
        for target, handle in [
            ("PIL.ImageFile:ImageFile.load", pillow.load),
            ("PIL.TiffImagePlugin:TiffImageFile._load_libtiff", pillow.load),
            ("PIL.WebPImagePlugin:WebPImageFile._open", pillow.open_whole),
            ("PIL.AvifImagePlugin:AvifImageFile._open", pillow.open_whole),
            ("PIL.Image:Image.save", _saving),
        ]
    ),
    Reader("cv2.imread", "cv2", "cv2:imread", _by(_imread), opens_natively=True),
    Reader("cv2.imdecode", "cv2", "cv2:imdecode", _by(_imdecode)),
    Reader("", "cv2", "cv2:imencode", _encoding(lambda _, result: result[1].size)),
    *(
        Reader("torchvision", _VISION, f"{_VISION}:{name}", handle, opens_natively=takes_path)
        for name, handle, takes_path in [
            ("decode_image", _by(_decode_image), True),
            ("read_image", _by(_read_image), True),
            ("read_file", Call.run, True),
            *((f"decode_{kind}", _by(_decode_image), False) for kind in ("jpeg", "png", "webp")),
            ("decode_gif", _by(_decode_image), False),
            ("encode_jpeg", _encoding(lambda _, result: result.numel()), False),
        ]
    ),
    Reader("numpy.load", "numpy", "numpy.lib.format:read_array", _by(_read_array)),
    Reader(
        "numpy.load", "numpy", "numpy.lib.npyio:NpzFile.__getitem__", _by(_npz_member), range(1, 3)
    ),
    Reader("numpy.loadtxt", "numpy", "numpy:loadtxt", _by(_loadtxt)),
    Reader("torch.load", "torch", "torch:load", _by(_torch_load)),
    Reader("soundfile", "soundfile", "soundfile:read", _by(_sound)),
    Reader("soundfile", "soundfile", "soundfile:SoundFile.__init__", _open_sound, range(1), True),
    Reader("soundfile", "soundfile", "soundfile:SoundFile.read", _read_open_sound, range(1)),
    Reader("scipy.io.wavfile", "scipy.io.wavfile", "scipy.io.wavfile:read", _by(_wav)),
    Reader("tifffile", "tifffile", "tifffile:imread", _by(_tiff)),
    Reader(
        "nibabel",
        "nibabel",
        "nibabel.arrayproxy:ArrayProxy._get_unscaled",
        _by(_volume),
        range(5, 6),
    ),
]
