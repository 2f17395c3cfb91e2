"""From Python samples to a Block.

A sample is first frozen, at once, since its maker may reuse a buffer. Many frozen samples then
become columns together. Only exact types are taken apart: a subclass may hold more than its base,
and is pickled so that it comes back as itself.
"""

from __future__ import annotations

import copy
import pickle
import zlib
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from functools import lru_cache
from itertools import chain
from operator import itemgetter, length_hint
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from partition._store.block import Block, Dense, Lists, Ragged, Struct, union
from partition._store.collate import field_names
from partition._store.forms import NONE, NUMBERS, PICKLE, Form, Sample, dumps, is_dense
from partition._store.images import encode_image, is_image
from partition._store.list_array import ListArray
from partition._store.numbers import narrowest
from partition._store.spans import Array, Index, edges_of

BLOCK_BYTES, _BLOCK_ROWS = 2 << 20, 8192
_OBJECT_BYTES = 32  # of a number that waits for its block. Python keeps much of what they took.
_DEEPEST, _WIDEST_TUPLE = 16, 64
_MOST_FORMS = 64  # samples whose keys never repeat, such as bags of words, would need one each
_TUPLES = [Form("tuple", range(length)) for length in range(_WIDEST_TUPLE + 1)]
_ARRAYS = (np.ndarray, ListArray)
_RAW_KINDS = "biufcmM"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_IN_NUMPY = {
    *_INTEGERS.values(),
    *(torch.bool, torch.int8, torch.float16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
# Values that cannot change are their own frozen form. Others become (form, content, shape).
_ATOMS: dict[type, Form] = {
    **{kind: Form(kind.__name__) for kind in (int, float, bool, bytes)},
    **{np.dtype(code).type: Form("scalar", np.dtype(code).str) for code in "?bhilBHILefdFD"},
    str: Form("text"),
    type(None): NONE,
}
_are_atoms, _are_keys = frozenset(_ATOMS).issuperset, frozenset([str, int]).issuperset


class Encoder:
    """Collects samples, and gives them back as Blocks."""

    def __init__(self, first: int = 32, room: int | None = None) -> None:
        self._room = room or BLOCK_BYTES
        self._frozen: list[object] = []
        self._nbytes, self._most = 0, first  # the first blocks are small, for an early forecast

    def add(self, sample: Sample) -> bool:
        """Take a sample as it is now, and say whether there are enough for a block."""
        kind = type(sample)
        if kind is not tuple or len(sample) > _WIDEST_TUPLE:
            self._frozen.append(self._freeze(sample, 0))
        elif _are_atoms(map(type, sample)):
            self._frozen.append((_TUPLES[len(sample)], sample))
            self._nbytes += sum(map(length_hint, sample))
        else:
            self._frozen.append((_TUPLES[len(sample)], (*map(self._freeze, sample),)))
        if self._nbytes < self._room:
            return len(self._frozen) >= self._most
        # Each field costs some Python in each block, so wide samples need larger blocks.
        return self._nbytes >= 2048 * len(sample) if kind is dict else True

    def __len__(self) -> int:
        return len(self._frozen)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def drop_after(self, count: int) -> None:
        del self._frozen[count:]

    def flush(self) -> Block:
        frozen, self._frozen, self._nbytes = self._frozen, [], 0
        self._most = min(_BLOCK_ROWS, max(self._most, 2 * len(frozen)))
        return _column(frozen)

    def _freeze(self, value: Sample, depth: int = 1) -> object:
        """`depth` is 0 for a whole sample, and 1 for its members."""
        kind = type(value)
        if kind in _ATOMS:
            self._nbytes += length_hint(value)
            return value
        if kind in _ARRAYS and (array_form := _array_form(value.dtype, value.ndim)):
            content: Any = value.base  # an image's array is a view of bytes, which cannot change
            is_whole = type(content) is bytes and len(content) == value.nbytes
            if not (is_whole and value.flags.c_contiguous):
                content = value.tobytes()
            self._nbytes += len(content) + 64
            return array_form, content, value.shape
        if kind is torch.Tensor and is_dense(value):
            array, view = as_array(value)
            form = "tensor", array.dtype.str, array.ndim, view
            return self._leaf(form, array.tobytes(), array.shape)
        if depth < _DEEPEST and (found := _members(value, kind)):
            members = found[1]
            if _are_atoms(map(type, members)):
                self._nbytes += _OBJECT_BYTES * len(members) + sum(map(length_hint, members))
                return found
            return found[0], tuple([self._freeze(member, depth + 1) for member in members])
        if isinstance(value, np.generic) and value.dtype.kind in _RAW_KINDS:
            return self._leaf(("scalar", value.dtype.str), value.tobytes(), ())
        if kind is _Shell:
            return self._leaf(("shell",), zlib.compress(dumps(value.mapping), 1))
        if is_image(value):
            name, payload = encode_image(value)
            return self._leaf((name,), payload)
        return self._leaf(PICKLE, dumps(value))

    def _leaf(
        self, form: tuple[object, ...], payload: bytes, shape: tuple[int, ...] | None = None
    ) -> object:
        self._nbytes += len(payload) + 64
        return form, payload, (len(payload),) if shape is None else shape


@lru_cache(maxsize=64)
def _array_form(dtype: np.dtype[np.generic], ndim: int) -> tuple[str, str, int] | None:
    return ("array", dtype.str, ndim) if dtype.kind in _RAW_KINDS else None


def encode(samples: Iterable[Sample]) -> Iterator[Block]:
    """Yield the samples as blocks of bounded size."""
    encoder = Encoder()
    for sample in samples:
        if encoder.add(sample):
            yield encoder.flush()
    if len(rest := encoder.flush()):
        yield rest


def is_raw(array: object) -> bool:
    """Whether this is just an array or tensor of numbers."""
    if type(array) is torch.Tensor:
        return is_dense(array)
    return (
        isinstance(array, np.ndarray)
        and type(array) in (*_ARRAYS, np.memmap)
        and array.dtype.kind in _RAW_KINDS
    )


def as_array(tensor: torch.Tensor) -> tuple[Array, str | None]:
    """Return a tensor's values, and the name of its dtype if NumPy lacks that."""
    if tensor.dtype in _IN_NUMPY:
        return tensor.numpy(force=True), None
    integers = tensor.detach().resolve_conj().resolve_neg().view(_INTEGERS[tensor.element_size()])
    return integers.numpy(force=True), str(tensor.dtype).removeprefix("torch.")


class _Shell:
    """A mapping without its items."""

    def __init__(self, mapping: object) -> None:
        self.mapping = mapping


def _members(value: Sample, kind: type) -> tuple[object, tuple[object, ...]] | None:
    """Return a container's form and members, if it can be put together from those."""
    if kind is dict:
        return (("dict", tuple(value)), (*value.values(),)) if _are_keys(map(type, value)) else None
    if kind is tuple and len(value) <= _WIDEST_TUPLE:
        return _TUPLES[len(value)], value
    if kind is list or kind is tuple:
        return ("list", None, 0, None if kind is list else tuple), tuple(value)
    family, attributes = _family(kind), getattr(value, "__dict__", {})
    if family == "namedtuple" and not attributes:
        return (family, value._fields, 0, kind), tuple(value)
    if family == "dataclass":
        names = field_names(value)
        return (family, names, 0, kind), tuple([getattr(value, name) for name in names])
    if family != "mapping" or not _are_keys(map(type, value)):
        return None
    if kind is OrderedDict and not attributes:
        return ("ordered", tuple(value)), (*value.values(),)
    items, shell = value.data if isinstance(value, UserDict) else value, copy.copy(value)
    if shell is value or any(value[key] is not held for key, held in items.items()):
        return None
    (shell.data if isinstance(value, UserDict) else shell).clear()
    return (family, tuple(items), 0, kind), (*items.values(), _Shell(shell))


@lru_cache(maxsize=256)
def _family(kind: Any) -> str | None:
    try:
        pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):  # a local class cannot leave its process
        return None
    if issubclass(kind, dict | UserDict):
        # One that intercepts changes may refuse to be emptied and filled again.
        own = [
            vars(base)
            for base in kind.__mro__
            if base.__module__.partition(".")[0] not in ("builtins", "collections")
        ]
        return None if any({"__setitem__", "clear"} & names.keys() for names in own) else "mapping"
    hooks = {name for base in kind.__mro__[:-1] for name in vars(base)}
    if hooks & {"__reduce__", "__reduce_ex__"}:
        return None
    if issubclass(kind, tuple):
        return "namedtuple" if hasattr(kind, "_fields") else None
    if "__dataclass_fields__" not in hooks or "__new__" in hooks:
        return None
    slots = {name for base in kind.__mro__ for name in vars(base).get("__slots__", ())}
    saves = getattr(getattr(kind, "__getstate__", None), "__module__", None)
    is_plain = slots <= {*kind.__dataclass_fields__, "__weakref__"} and saves in (
        None,
        "dataclasses",
    )
    return "dataclass" if is_plain and (saves or "__setstate__" not in hooks) else None


def _column(values: Sequence[Any]) -> Block:
    kinds = set(map(type, values))
    if kinds == {tuple} and list(map(itemgetter(0), values)).count(values[0][0]) == len(values):
        return _alike(Form(*values[0][0]), values)
    if len(kinds) == 1 and kinds != {tuple} and (kinds != {int} or _fit(values)):
        return _alike(_ATOMS[kinds.pop()], values)
    groups: dict[Form, list[Any]] = defaultdict(list)
    rows = defaultdict(list)
    for row, value in enumerate(values):
        form = Form(*value[0]) if type(value) is tuple else _ATOMS[type(value)]
        is_new = form not in groups and len(groups) >= _MOST_FORMS
        if is_new or (form.kind == "int" and not _fit([value])):
            payload = dumps(_alike(form, [value]).sample(0) if type(value) is tuple else value)
            form, value = PICKLE, (PICKLE, payload, (len(payload),))
        groups[form].append(value)
        rows[form].append(row)
    return union([(np.array(rows[form]), _alike(form, group)) for form, group in groups.items()])


def _fit(integers: Sequence[int]) -> bool:
    return min(integers) >= -(2**63) and max(integers) < 2**63


def _alike(form: Form, values: Sequence[Any]) -> Block:
    """Return frozen values of one form as a column."""
    if form == NONE:
        return Struct(form, len(values), [])
    if form.kind == "text":
        text = "".join(values)
        if text.isascii():
            return _leaves(form, np.frombuffer(text.encode(), np.uint8), _lengths(values))
        values = [value.encode("utf-8", "surrogatepass") for value in values]
    if form.kind in ("text", "bytes"):
        return _leaves(form, np.frombuffer(b"".join(values), np.uint8), _lengths(values))
    if type(values[0]) is not tuple:
        return Dense(form, np.array(values, form.detail or NUMBERS[form.kind]))
    contents = list(map(itemgetter(1), values))
    if type(contents[0]) is bytes:
        shapes = np.array(list(map(itemgetter(2), values)), np.int64)
        return _leaves(form, np.frombuffer(b"".join(contents), form.detail or np.uint8), shapes)
    if form.kind != "list":
        return Struct(form, len(values), list(map(_column, zip(*contents, strict=True))))
    members, lengths = _column(list(chain.from_iterable(contents))), _lengths(contents)
    if isinstance(members, Dense) and members.form.kind in NUMBERS and form.type is None:
        numbers = members.values.astype(narrowest(members.values))
        return _leaves(Form("numbers", members.form.kind, 1), numbers, lengths)
    return Lists(form, members, edges_of(lengths[:, 0])[:-1], lengths[:, 0])


def _lengths(values: Sequence[Sized]) -> Index:
    return np.fromiter(map(len, values), np.int64, len(values))[:, None]


def _leaves(form: Form, data: Array, shapes: Index) -> Block:
    """Return the column of values with these shapes, which lie back to back in `data`."""
    if form.detail is not None and len(shapes) and (shapes == shapes[0]).all():
        return Dense(form, data.reshape(len(shapes), *shapes[0]))
    column = Ragged(form, data, shapes[:, 0], shapes)
    edges = edges_of(column.counts())
    if edges[-1] != len(data):
        raise ValueError(f"Values of {edges[-1]} elements in all were given {len(data)}.")
    return Ragged(form, data.astype(narrowest(data), copy=False), edges[:-1], shapes)


def stacked(values: Array | torch.Tensor) -> Block:
    """Return the rows of an array or tensor as a column."""
    if isinstance(values, torch.Tensor):
        array, view = as_array(values)
        return Dense(Form("tensor", array.dtype.str, array.ndim - 1, view), array)
    values = np.asarray(values)
    if values.ndim == 1:  # scalars are native-endian
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
    kind = "array" if values.ndim > 1 else "scalar"
    return Dense(Form(kind, values.dtype.str, values.ndim - 1), values)


def of_numbers(values: Array) -> Block:
    """Return a column of Python's numbers, or of NumPy's where Python lacks the type."""
    kinds = [kind for kind, dtype in NUMBERS.items() if dtype == values.dtype.str]
    return Dense(Form(kinds[0]), values) if kinds else stacked(values)


def of_runs(values: Array, lengths: Index) -> Block:
    """Return a column of the flat arrays that lie back to back in `values`."""
    return _leaves(Form("array", values.dtype.str, 1), values, lengths[:, None])


def of_bytes(data: Array, lengths: Index, *, is_text: bool) -> Block:
    return _leaves(Form("text" if is_text else "bytes"), data, lengths[:, None])


def with_nones(present: Block, is_present: NDArray[np.bool_]) -> Block:
    missing = np.flatnonzero(~is_present)
    groups = [(np.flatnonzero(is_present), present), (missing, Struct(NONE, len(missing), []))]
    return union([group for group in groups if len(group[0])])


def record(keys: tuple[Hashable, ...], columns: list[Block]) -> Block:
    """Return a column of dicts."""
    return Struct(Form("dict", keys), len(columns[0]), columns)
