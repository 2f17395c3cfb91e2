"""Form: the Python type that a column's values had, and the way back to it."""

from __future__ import annotations

import io
import pickle
import zlib
from collections import OrderedDict, UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import repeat, starmap
from typing import Any, NamedTuple

import torch

from partition._store.images import decode_frame, decode_pages, encode_image, is_image
from partition._store.spans import Array

Sample = Any  # whatever the user's code gives or gets, or a part of that


class Form(NamedTuple):
    """One kind of value. Forms are stored as plain tuples, so their words never change.

    Numbers: int, float, bool and scalar (NumPy's). With axes: array, tensor and numbers (a list).
    As bytes: the keys of DECODERS. Containers: none, list, tuple, dict, ordered, namedtuple,
    dataclass and mapping.
    """

    kind: str
    # The values' NumPy dtype, a container's keys, or the kind of a list's numbers.
    detail: Any = None
    ndim: int = 0
    # A container's class, or the name of a torch dtype that NumPy lacks and holds as integers.
    type: Any = None

    @property
    def dtype(self) -> Any:
        """The type of an array's elements, which may be held in a narrower one."""
        return NUMBERS[self.detail] if self.kind == "numbers" else self.detail


NONE, PICKLE = Form("none"), Form("pickle")
NUMBERS = {"int": "<i8", "float": "<f8", "bool": "|b1"}


def to_tensor(form: Form) -> Callable[[Array], torch.Tensor]:
    if form.type is None:
        return torch.from_numpy
    return lambda array: torch.from_numpy(array).view(getattr(torch, form.type))


def rebuild(form: Form, rows: Iterable[Sequence[object]]) -> Iterator[object]:
    """Return a container of this form for each tuple of members."""
    if form.kind == "dict" and (make := _dict_maker(form.detail)):
        return starmap(make, rows)
    if form.kind in ("dict", "ordered"):
        return map(
            dict if form.kind == "dict" else OrderedDict, map(zip, repeat(form.detail), rows)
        )
    if form.kind in ("tuple", "namedtuple"):
        return map(tuple.__new__, repeat(form.type or tuple), rows)
    if form.kind == "none":
        return (None for _ in rows)
    return map(partial(_dataclass if form.kind == "dataclass" else _mapping, form), rows)


@lru_cache(maxsize=64)
def _dict_maker(keys: tuple[Hashable, ...]) -> Callable[..., object] | None:
    """Compile a dict literal, which Python builds in half the time of `dict(zip(...))`."""
    if len(keys) > 256 or not all(type(key) is str for key in keys):
        return None
    names = [f"v{number}" for number in range(len(keys))]
    items = ", ".join(f"{key!a}: {name}" for key, name in zip(keys, names, strict=True))
    return eval(f"lambda {', '.join(names)}: {{{items}}}", {})  # type: ignore[no-any-return]


def _dataclass(form: Form, members: Iterable[object]) -> object:
    value = object.__new__(form.type)  # as pickle does: __init__ may convert or check its arguments
    for name, member in zip(form.detail, members, strict=True):
        object.__setattr__(value, name, member)
    return value


def _mapping(form: Form, members: Sequence[Sample]) -> object:
    """The last member is the mapping without its items, which keeps its other attributes."""
    shell = members[-1]
    items = shell.data if isinstance(shell, UserDict) else shell
    for key, member in zip(form.detail, members[:-1], strict=True):
        items[key] = member
    return shell


DECODERS: dict[str, Callable[[memoryview], object]] = {
    "text": lambda payload: str(payload, "utf-8", "surrogatepass"),
    "bytes": bytes,
    "image": decode_frame,
    "pages": decode_pages,
    "pickle": pickle.loads,
    "shell": lambda payload: pickle.loads(zlib.decompress(payload)),
}


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Sample) -> Any:
        if isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta"):
            return value.detach().cpu().__reduce_ex__(4)
        # Pickling a view of a tensor would write the whole storage behind it.
        is_tensor = isinstance(value, torch.Tensor) and is_dense(value)
        if is_tensor and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(4)
        if is_image(value) and (found := encode_image(value))[0] == "pages":
            return decode_pages, (found[1],)  # Pillow pickles one frame
        return NotImplemented


def dumps(value: object) -> bytes:
    stream = io.BytesIO()
    try:
        _Pickler(stream, protocol=4).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"A {type(value).__name__} cannot be stored, because it cannot be pickled ({error}). "
            "Store arrays, tensors, images, numbers, text or bytes, in tuples or dicts."
        ) from error
    return stream.getvalue()
