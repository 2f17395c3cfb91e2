"""What `weights=` and `max_tokens=` need to know of a dataset, to make their schedules."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from partition._comm.collective import alone, together
from partition._order.checks import whole_number
from partition._order.draws import Floats
from partition._order.fold import Fold, spec_of
from partition._order.row_map import RowMap
from partition._order.schedule_cursor import ScheduleCursor
from partition._order.shuffles import Index
from partition._order.tokens import TokenBudget
from partition._serve.dataset import PreloadedDataset, placement_of
from partition._serve.parts import Parts, fold_of
from partition._serve.row_maps import source_rows
from partition._store.encoding import encode
from partition._store.lengths import Lengths, lengths_of, scattered
from partition._system.pickles import Stored

_BY_FIELD = "Store each row's weight in its sample, and pass the name of that field."


def _held(rows: RowMap) -> Index:
    """Return the dataset's index for each of a schedule's places."""
    return rows.indices(np.arange(rows.length))


class Weights(Stored, stored_as="Weights"):
    """Gives the weight of each place now, since an exchange changes the rows.

    Args:
        given: A field's name, or numbers.
        by: What those go by: "field", source "row", or "index" of the dataset.
        fold: The fold whose positions the indices are, if they are.
    """

    _packed = ("given", "by")

    def __init__(self, dataset: Any, rows: RowMap, given: Any, by: str, fold: Fold | None = None):
        self.dataset = dataset
        self.rows = rows
        self.given = given
        self.by = by
        self.fold = fold

    def __call__(self) -> Floats:
        if self.by == "index" and self.rows.is_whole:
            return np.asarray(self.given)
        held = _held(self.rows)
        if self.by == "field":
            return _require_some(_numbers(_field(self.dataset, self.given, held)))
        if self.fold is not None and self.fold != self.rows.fold:
            raise RuntimeError(f"The dataset no longer holds the rows of weights=. {_BY_FIELD}")
        own = held if self.by == "index" else source_rows(self.dataset, held)
        return _require_some(self.given[own])

    def _pack(self) -> dict[str, Any]:
        return {"given": self.given, "by": self.by}

    def _unpack(self, values: dict[str, Any]) -> None:
        vars(self).update(values)


def set_weights(cursor: ScheduleCursor, dataset: Any, given: Any) -> None:
    rows = cursor.rows
    if isinstance(given, str | int):
        weights = Weights(dataset, rows, given, "field")
    else:
        weights = _by_number(dataset, rows, _numbers(given))
    if cursor.exchange and weights.fold is not None:
        raise ValueError(
            "exchange= changes the rows at the positions that weights= speaks of. Pass a weight "
            f"for each of the source's {rows.fold.total} rows. Or: {_BY_FIELD}"
        )
    values = _require_some(weights())
    cursor.facts["weights"] = "of each fold"
    if rows.is_whole:
        weights = Weights(dataset, rows, values, "index")
        cursor.facts["weights"] = hashlib.sha256(values.astype("<f8", copy=False).data).hexdigest()[
            :16
        ]
    cursor.weights = weights


def _by_number(dataset: Any, rows: RowMap, values: Floats) -> Weights:
    """Tell by their number what the weights go by."""
    length, total = len(dataset), rows.fold.total
    if fold_of(dataset) is not None and len(values) == total:
        in_dataset = values[source_rows(dataset, np.arange(length))]
        if length == total and not np.array_equal(values, in_dataset):
            raise ValueError(
                f"weights= may go by the source's {total} rows or by the dataset's positions, and "
                f"those are in different orders. {_BY_FIELD}"
            )
        return Weights(dataset, rows, values, "row")
    if len(values) != length:
        either = "" if total == length else f" Or pass one for each of the source's {total} rows."
        raise ValueError(
            f"weights= has shape {values.shape}, but needs one number for each index, of which "
            f"there are {length}.{either} For class weights, pass "
            "class_weights[dataset.array(label)]."
        )
    return Weights(dataset, rows, values, "index", None if rows.is_whole else fold_of(dataset))


def _numbers(weights: Any) -> Floats:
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


def _require_some(weights: Floats) -> Floats:
    if len(weights) and not weights.any():
        raise ValueError(
            "weights= is 0 for each row that this rank can draw. Give one a weight above 0, or "
            "draw from all rows, with shared=."
        )
    return weights


def _field(dataset: Any, name: str | int, indices: Index) -> Any:
    parts, values = Parts(dataset), np.empty(len(indices), object)
    for number, which, own in parts.locate(indices):
        leaf = parts.datasets[number]
        if parts.placements[number]:
            found = leaf.array(name)[own]
        else:
            found = [leaf[index][name] for index in own.tolist()]
        if isinstance(which, slice) or np.ndim(found) != 1:
            return found
        values[which] = found
    return values


def set_budget(
    cursor: ScheduleCursor, dataset: Any, max_tokens: Any, max_rows: int | None, pad: Any
) -> None:
    rows = cursor.rows
    most = whole_number("max_tokens", max_tokens, least=1)
    weights = cursor.weights() if cursor.weights else None
    lengths, weights = _of_all_rows(dataset, rows, pad, weights)
    if len(lengths) and lengths.max() > most:
        item = lengths.argmax(keepdims=True)
        row = spec_of(rows.fold).sharding.row_numbers(item)
        where = f"Index {item[0]}" if rows.is_whole else f"Row {row[0]}"
        raise ValueError(
            f"{where} has length {lengths.max()}, which is more than max_tokens={most}. Raise "
            "that, or cut or drop long samples in load."
        )
    rows_change = weights is not None or bool(cursor.exchange and not rows.is_whole)
    cursor.budget = TokenBudget(lengths, most, max_rows, weights, rows_change)
    cursor.facts["max_tokens"] = [most, max_rows]


def _lengths(dataset: Any, rows: RowMap) -> Lengths:
    """Return the lengths of every field, at each place."""
    if isinstance(dataset, PreloadedDataset) and rows.is_whole:
        return placement_of(dataset).lengths()
    parts, found = Parts(dataset), []
    for number, which, own in parts.locate(_held(rows)):
        if placement := parts.placements[number]:
            found.append((which, {key: held[own] for key, held in placement.lengths().items()}))
            continue
        places = np.arange(rows.length)[which]
        for block in encode(map(parts.datasets[number].__getitem__, own.tolist())):
            found.append((places[: len(block)], lengths_of(block)))
            places = places[len(block) :]
    return scattered(rows.length, found)


def _of_all_rows(
    dataset: Any, rows: RowMap, pad: Any, weights: Floats | None
) -> tuple[Index, Floats | None]:
    """Return each item's length and weight. The ranks of folds tell each other theirs."""
    spec = spec_of(rows.fold)
    sharding = spec.sharding
    with nullcontext(alone()) if rows.is_whole else together(spec.world, "max_tokens=") as ranks:
        lengths = _lengths(dataset, rows)
        extremes = {
            key: (int(held.min()), int(held.max())) for key, held in lengths.items() if len(held)
        }
        key = _measured(ranks.all_gather(extremes), pad) if sharding.count else None
        own = lengths[key] if key in lengths else np.zeros(rows.length, np.uint8)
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


def _measured(pooled: list[dict[Any, tuple[int, int]]], pad: Any) -> Any:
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
