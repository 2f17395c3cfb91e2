"""What `weights=` and `max_tokens=` need to know of a dataset, to make their schedules."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sized
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from partition._comm.collective import alone, together
from partition._frameworks import usage
from partition._order.checks import whole_number
from partition._order.fold import Fold, spec_of
from partition._order.schedule import Floats
from partition._order.schedule_cursor import ScheduleCursor
from partition._order.shuffles import Index
from partition._order.tokens import TokenBudget
from partition._serve.dataset import PreloadedDataset, placement_of
from partition._serve.parts import Parts, fold_of
from partition._serve.row_maps import source_rows
from partition._store.encoding import encode
from partition._store.lengths import FieldKey, Lengths, lengths_of, scattered
from partition._system.pickles import Stored

_BY_FIELD = "Store each row's weight in its sample, and pass the name of that field."


class Weights(Stored, stored_as="Weights"):
    """Gives the weight of each of a cursor's places now, since an exchange changes the rows.

    Args:
        given: A field's name, or numbers by the dataset's index or, if `by_row`, the source's row.
        fold: The fold whose positions the indices are, if they are.
    """

    _packed = ("given",)

    def __init__(
        self, dataset: object, given: Any, by_row: bool = False, fold: Fold | None = None
    ) -> None:
        self.dataset = dataset
        self.given = given
        self.by_row = by_row
        self.fold = fold

    def __call__(self, cursor: ScheduleCursor) -> Floats:
        if self.fold is not None and self.fold != cursor.rows.fold:
            raise RuntimeError(f"The dataset no longer holds the rows of weights=. {_BY_FIELD}")
        if isinstance(self.given, str | int):
            weights = _numbers(_field(self.dataset, self.given, cursor.indices()))
        elif self.by_row:
            weights = self.given[source_rows(self.dataset, cursor.indices())]
        else:
            weights = self.given if cursor.rows.is_whole else self.given[cursor.indices()]
        if len(weights) and not weights.any():
            raise ValueError(
                "weights= is 0 for each row that this rank can draw. Give one a weight above 0, or "
                "draw from all rows, with shared=."
            )
        return weights

    def _pack(self) -> dict[str, object]:
        return {"given": self.given}

    def _unpack(self, values: dict[str, Any]) -> None:
        self.given = values["given"]


def set_weights(cursor: ScheduleCursor, dataset: Any, given: object) -> None:
    is_named = isinstance(given, str | int)
    weights = Weights(dataset, given) if is_named else _by_number(cursor, dataset, given)
    values = weights(cursor)
    cursor.facts["weights"] = "of each fold"
    if cursor.rows.is_whole:
        weights = Weights(dataset, values)
        digest = hashlib.sha256(values.astype("<f8", copy=False).data)
        cursor.facts["weights"] = digest.hexdigest()[:16]
    cursor.weights = weights


def _by_number(cursor: ScheduleCursor, dataset: Sized, given: object) -> Weights:
    """Tell by their number what the weights go by."""
    values = _numbers(given)
    length, total = len(dataset), cursor.rows.fold.total
    if len(values) == total and not cursor.by_row:
        if length == total and (values != values[source_rows(dataset, np.arange(total))]).any():
            raise ValueError(
                f"weights= may go by the source's {total} rows or by the dataset's positions, and "
                f"those are in different orders. {_BY_FIELD}"
            )
        return Weights(dataset, values, by_row=True)
    by_source = "" if total == length else f" Or pass one for each of the source's {total} rows."
    if len(values) != length:
        raise ValueError(
            f"weights= has shape {values.shape}, but needs one number for each index, of which "
            f"there are {length}.{by_source} For class weights, pass "
            "class_weights[dataset.array(label)]."
        )
    fold = None if cursor.rows.is_whole else fold_of(dataset)
    if cursor.exchange and fold is not None:
        raise ValueError(
            f"exchange= changes the rows that weights= speaks of. {_BY_FIELD}{by_source}"
        )
    if fold is not None and usage.may_be_stale(given, fold):
        raise ValueError(
            "weights= goes by position, and may be that of other rows, such as those before an "
            f"exchange. {_BY_FIELD}{by_source}"
        )
    return Weights(dataset, values, fold=fold)


def _numbers(weights: object) -> Floats:
    """Return a checked copy."""
    if isinstance(weights, torch.Tensor):
        weights = weights.detach().cpu().double().numpy()
    try:
        values = np.array(weights, np.float64)
    except (TypeError, ValueError):
        raise ValueError("weights= needs one number for each row.") from None
    if values.ndim != 1:
        raise ValueError(f"weights= has shape {values.shape}, but needs one number for each row.")
    if len(values) and not (values.min() >= 0 and values.max() < np.inf):
        index = int(np.argmin(np.isfinite(values) & (values >= 0)))
        kind = "NaN" if np.isnan(values[index]) else "negative" if values[index] < 0 else "infinite"
        raise ValueError(
            f"weights= is {kind} at index {index} ({values[index]}). Give every row a finite "
            "weight of at least 0."
        )
    return values


def _field(dataset: object, name: str | int, indices: Index) -> object:
    parts, values = Parts(dataset), np.empty(len(indices), object)
    for number, which, own in parts.locate(indices):
        leaf = parts.datasets[number]
        if number in parts.placements:
            found = leaf.array(name)[own]
        else:
            found = [leaf[index][name] for index in own.tolist()]
        if isinstance(which, slice) or np.ndim(found) != 1:
            return found
        values[which] = found
    return values


def set_budget(
    cursor: ScheduleCursor, dataset: object, max_tokens: int, max_rows: int | None, pad: object
) -> None:
    rows = cursor.rows
    most = whole_number("max_tokens", max_tokens, least=1)
    weights = cursor.weights(cursor) if cursor.weights else None
    lengths, weights = _of_all_rows(dataset, cursor, pad, weights)
    if len(lengths) and lengths.max() > most:
        item = np.array([lengths.argmax()])
        row = spec_of(rows.fold).sharding.row_numbers(item)
        where = f"Index {item[0]}" if rows.is_whole else f"Row {row[0]}"
        raise ValueError(
            f"{where} has length {lengths.max()}, which is more than max_tokens={most}. Raise "
            "that, or cut or drop long samples in load."
        )
    rows_change = weights is not None or bool(cursor.exchange and not rows.is_whole)
    cursor.budget = TokenBudget(lengths, most, max_rows, weights, rows_change)
    cursor.facts["max_tokens"] = [most, max_rows]


def _lengths(dataset: object, cursor: ScheduleCursor) -> Lengths:
    """Return the lengths of every field, at each place."""
    if isinstance(dataset, PreloadedDataset) and cursor.rows.is_whole:
        return placement_of(dataset).lengths()
    parts, indices, found = Parts(dataset), cursor.indices(), []
    for number, which, own in parts.locate(indices):
        if placement := parts.placements.get(number):
            found.append((which, {key: held[own] for key, held in placement.lengths().items()}))
            continue
        places = np.arange(len(indices))[which]
        for block in encode(map(parts.datasets[number].__getitem__, own.tolist())):
            found.append((places[: len(block)], lengths_of(block)))
            places = places[len(block) :]
    return scattered(len(indices), found)


def _of_all_rows(
    dataset: object, cursor: ScheduleCursor, pad: object, weights: Floats | None
) -> tuple[Index, Floats | None]:
    """Return each item's length and weight. The ranks of folds tell each other theirs."""
    rows = cursor.rows
    spec = spec_of(rows.fold)
    sharding = spec.sharding
    with nullcontext(alone()) if rows.is_whole else together(spec.world, "max_tokens=") as ranks:
        lengths = _lengths(dataset, cursor)
        extremes = {
            key: (int(held.min()), int(held.max())) for key, held in lengths.items() if len(held)
        }
        key = _measured(ranks.all_gather(extremes), pad) if sharding.count else None
        own = lengths[key] if key in lengths else np.zeros(len(cursor.indices()), np.uint8)
        if rows.is_whole:
            return own, weights
        ranks.require_equal(
            {**sharding.identity, "current fold": spec.history[-1], "source": rows.source}
        )
        all_lengths, all_weights = zip(*ranks.all_gather((own, weights)), strict=True)
    assignment = sharding.assign(spec.history)
    # A row that drop_last has cut is on no rank. If an exchange brings it, it may be the longest.
    longest = max(theirs.max(initial=0) for theirs in all_lengths)
    by_item = np.full(sharding.count, longest, np.result_type(*all_lengths))
    weights = None if weights is None else np.zeros(sharding.count)
    for rank in range(sharding.world_size):
        items = sharding.items(assignment, rank)
        by_item[items] = all_lengths[rank]
        if weights is not None:
            weights[items] = all_weights[rank]
    return by_item, weights


def _measured(pooled: list[dict[FieldKey, tuple[int, int]]], pad: object) -> FieldKey:
    """Return the field whose length counts: the first that `pad` names, or else that varies."""
    found = dict.fromkeys(key for extremes in pooled for key in extremes)
    keys, lack = sorted(found, key=lambda key: key[0]), "they have none"
    if isinstance(pad, Mapping) and pad:
        named = next(iter(pad))
        keys = [key for key in keys if key[1][:1] == (named,)]
        lack = f"they have no such field {named!r}"
    varying = [
        key for key in keys if len({n for theirs in pooled for n in theirs.get(key, ())}) > 1
    ]
    for key in [*varying, *keys]:
        if not key[0] or all(is_text for is_text, _ in keys):
            return key
    raise ValueError(
        f"max_tokens= measures an array, list or text in the stored samples, and {lack}. "
        "Tokenise in load=, and name the field first in pad={...}."
    )
