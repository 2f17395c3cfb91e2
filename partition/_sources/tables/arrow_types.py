"""The few Arrow types that leave a reader, and the way from any other type to them."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

TEXT = pa.large_string()
BYTES = pa.large_binary()


def is_any_list(kind: pa.DataType) -> bool:
    return bool(
        types.is_list(kind)
        or types.is_large_list(kind)
        or types.is_fixed_size_list(kind)
        or types.is_list_view(kind)
        or types.is_large_list_view(kind)
    )


def has_no_nan(kind: pa.DataType) -> bool:
    """Whether NumPy holds this type, but not a missing value of it."""
    return bool(types.is_integer(kind) or types.is_boolean(kind))


def is_plain(kind: pa.DataType) -> bool:
    """Whether this is a number or a boolean."""
    return has_no_nan(kind) or bool(types.is_floating(kind))


def normalise(kind: pa.DataType) -> pa.DataType:
    """Return the type with no dictionary, view, extension or 32-bit offset in it.

    >>> str(normalise(pa.list_(pa.dictionary(pa.int8(), pa.string()))))
    'large_list<item: large_string>'
    """
    if isinstance(kind, pa.FixedShapeTensorType):
        return reduce(pa.list_, reversed(kind.shape), kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return normalise(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return normalise(kind.value_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return TEXT
    if types.is_binary(kind) or types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return BYTES
    if types.is_map(kind):
        pair = [("key", normalise(kind.key_type)), ("value", normalise(kind.item_type))]
        return pa.large_list(pa.struct(pair))
    if types.is_fixed_size_list(kind):
        return pa.list_(normalise(kind.value_type), kind.list_size)
    if is_any_list(kind):
        return pa.large_list(normalise(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, normalise(field.type)) for field in kind])
    return kind


def with_element(kind: pa.DataType, element: pa.DataType) -> pa.DataType:
    """Return what `dtype=` makes of a column: a list column keeps its shape."""
    if is_any_list(element) or not is_any_list(kind):
        return element
    inner = with_element(kind.value_type, element)
    if types.is_fixed_size_list(kind):
        return pa.list_(inner, kind.list_size)
    return pa.large_list(inner)


def unify(name: str, fields: Sequence[tuple[str, pa.Field]]) -> pa.Field:
    """Return one field that holds a column of several files, given with their labels."""
    source, kind = fields[0][0], fields[0][1].type
    for label, field in fields[1:]:
        if field.type == kind:
            continue
        pair = [pa.schema([(name, each)]) for each in (kind, field.type)]
        try:
            wider = pa.unify_schemas(pair, promote_options="permissive").field(0).type
        except pa.ArrowException:
            raise ValueError(
                f"Column {name!r} is {kind} in {source} but {field.type} in {label}. "
                "Pass dtype= to convert it, or leave it out with columns=."
            ) from None
        if wider != kind:
            source, kind = label, normalise(wider)
    return pa.field(name, kind, any(field.nullable for _, field in fields))


def conform(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Return the same values as a normalised type. Raises rather than lose a value."""
    have = array.type
    if have == kind:
        return array
    if types.is_null(have):
        return pa.nulls(len(array), kind)
    if isinstance(have, pa.FixedShapeTensorType):
        return conform(_unfold(array), kind)
    if isinstance(have, pa.BaseExtensionType):
        return conform(array.storage, kind)
    if types.is_dictionary(have):
        try:
            return conform(array.dictionary_decode(), kind)
        except pa.ArrowException:
            return conform(array.dictionary, kind).take(array.indices)
    if types.is_struct(have) and types.is_struct(kind) and kind.num_fields:
        children = dict(zip((field.name for field in have), array.flatten(), strict=True))
        arrays = [conform(children.get(f.name, pa.nulls(len(array))), f.type) for f in kind]
        return pa.StructArray.from_arrays(arrays, fields=list(kind), mask=array.is_null())
    if types.is_map(have):
        pairs = pa.list_(pa.field("entries", array.values.type, nullable=False))
        buffers, entries = array.buffers()[:2], [array.values]
        return conform(
            pa.Array.from_buffers(pairs, len(array), buffers, -1, array.offset, entries), kind
        )
    if is_any_list(have) and types.is_large_list(kind):
        offsets = pa.array(list_offsets(array))
        values = conform(array.flatten(), kind.value_type)
        return pa.LargeListArray.from_arrays(offsets, values, mask=array.is_null())
    if types.is_integer(have) and types.is_floating(kind) and kind != pa.float64():
        return array.cast(kind, safe=False)
    if types.is_floating(have) and types.is_floating(kind) and kind.bit_width < have.bit_width:
        narrow = array.cast(kind)
        if (infinite := count_infinite(narrow)) and infinite > count_infinite(array):
            raise pa.ArrowInvalid("a value is too large for it")
        return narrow
    try:
        return array.cast(kind)
    except pa.ArrowNotImplementedError:
        return pa.array(array.to_pylist(), kind)


def list_offsets(array: pa.Array) -> NDArray[np.int64]:
    """Return where each list starts in `array.flatten()`, and where the last one ends."""
    offsets = np.zeros(len(array) + 1, np.int64)
    np.cumsum(array.value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    return offsets


def objects(values: Sequence[object]) -> NDArray[np.object_]:
    """Return a 1-d array of these objects, even if they are arrays of one shape."""
    return np.fromiter(values, object, len(values))


def count_infinite(array: pa.Array) -> int:
    return int(np.count_nonzero(np.isinf(array.to_numpy(zero_copy_only=False))))


def _unfold(array: pa.Array) -> pa.Array:
    values, axes = array.storage.flatten(), list(array.type.permutation or [])
    if array.null_count or axes != sorted(axes):
        raise pa.ArrowInvalid("tensor columns with nulls or permuted axes are not supported")
    for size in reversed(array.type.shape):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    return values
