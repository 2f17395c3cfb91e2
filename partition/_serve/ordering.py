"""From FoldLoader's arguments to the rows that it runs over, and to their schedule."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from partition._comm.collective import alone, together
from partition._order.checks import whole_number
from partition._order.cursor import Cursor, Holder
from partition._order.draws import Floats, WeightedSchedule, checked_weights, weights_digest
from partition._order.fold import Fold, Origin, origin_of
from partition._order.sharding import Sharding
from partition._order.shuffles import Index
from partition._order.tokens import TokenBudget, TokenSchedule
from partition._serve.dataset import PreloadedDataset, placement_of
from partition._serve.parts import Parts, leaves
from partition._store.encoding import encode
from partition._store.lengths import Lengths, lengths_of, scattered


def is_whole(dataset: Any) -> bool:
    """Whether it reaches all rows of our datasets in it, and there is one."""
    found = list(leaves(dataset))
    ours = [placement_of(leaf).is_whole for leaf in found if isinstance(leaf, PreloadedDataset)]
    return bool(ours) and sum(ours) == sum(hasattr(leaf, "fold") for leaf in found)


def holder_of(dataset: Any, shuffle: bool) -> Holder:
    fold = getattr(dataset, "fold", None)
    if not isinstance(dataset, PreloadedDataset) and is_whole(dataset):
        return _View(dataset, shuffle)
    if not isinstance(fold, Fold):
        fix = "Pass it to PreloadedDataset first, or set self.fold = partition(...) in your class."
        if isinstance(dataset, Subset | ConcatDataset):
            fix = (
                'Make the datasets in it whole, with shared=True or shared="job". To stay with '
                "folds, choose rows with partition(rows=...), or pass Table a list of files."
            )
        raise TypeError(f"A {type(dataset).__name__} has no .fold. {fix}")
    holder = placement_of(dataset) if isinstance(dataset, PreloadedDataset) else _Own(dataset)
    if len(dataset) != holder.length:
        raise ValueError(
            f"The dataset has {len(dataset)} samples, but its fold has {holder.length} rows. Keep "
            "one sample for each row; filter before the split, with partition(rows=...) or "
            "flatten=True. A dataset that holds every row takes a stock DistributedSampler."
        )
    return holder


class _Own(Holder):
    """The rows of a user's own class, which may replace its fold."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset.fold)
        self._dataset = dataset

    @property
    def fold(self) -> Fold:
        return self._dataset.fold  # type: ignore[no-any-return]


class _View(Holder):
    """Subsets and concatenations of whole datasets, dealt as DistributedSampler would."""

    is_whole = True

    def __init__(self, dataset: Any, shuffle: bool) -> None:
        placements = [
            placement_of(leaf) for leaf in leaves(dataset) if isinstance(leaf, PreloadedDataset)
        ]
        first = placements[0]
        if odd := [
            each.world
            for each in placements
            if (each.world.rank, each.world.size) != (first.world.rank, first.world.size)
        ]:
            raise ValueError(
                f"One dataset was made as rank {first.world.rank} of {first.world.size}, and "
                "another "
                f"as {odd[0].rank} of {odd[0].size}. Give all the same process_group=."
            )
        sharding = Sharding(len(dataset), first.world.size, first.seed, shuffle)
        super().__init__(Fold(Origin(sharding, first.world, sharding.start(0))))
        self.is_default = all(placement.is_default for placement in placements)
        self.source = view_digest(dataset)


def view_digest(dataset: Any) -> str | None:
    """Return a digest of which rows of which sources a whole dataset has."""
    parts = Parts(dataset)
    sources = [placement.source if placement else None for placement in parts.placements]
    if isinstance(dataset, PreloadedDataset):
        return sources[0]
    some = np.linspace(0, len(dataset) - 1, min(len(dataset), 1024)).astype(np.int64)
    text = repr([sources, [(number, own.tolist()) for number, _, own in parts.locate(some)]])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def configure(
    cursor: Cursor, dataset: Any, weights: Any, max_tokens: Any, max_rows: int | None, pad: Any
) -> None:
    """Give the cursor the schedule that these arguments ask for."""
    holder, current = cursor.holder, None
    if weights is not None:
        is_named = isinstance(weights, str | int)
        if cursor.exchange and not holder.is_whole and not is_named:
            raise ValueError(
                "exchange= changes the rows that weights= speaks of. Store each row's weight in "
                "its sample, and pass the name of that field."
            )
        current = partial(_weights, dataset, holder, weights)
        values = current()
        if holder.is_whole or not is_named:
            current = partial(np.asarray, values)
        cursor.facts["weights"] = weights_digest(values) if holder.is_whole else "of each fold"
        cursor.make_schedule = partial(WeightedSchedule, weights=current)
    if max_tokens is not None:
        most = whole_number("max_tokens", max_tokens, least=1)
        lengths, all_weights = _of_all_rows(dataset, holder, pad, current() if current else None)
        if len(lengths) and lengths.max() > most:
            index = int(lengths.argmax())
            row = (
                index
                if holder.is_whole
                else origin_of(holder.fold).sharding.row_numbers(np.array([index]))[0]
            )
            raise ValueError(
                f"{'Index' if holder.is_whole else 'Row'} {row} has length {lengths[index]}, "
                "which is "
                f"more than max_tokens={most}. Raise that, or cut or drop long samples in load."
            )
        changes = weights is not None or bool(cursor.exchange and not holder.is_whole)
        budget = TokenBudget(lengths, most, max_rows, all_weights, changes)
        cursor.facts["max_tokens"] = [most, max_rows]
        cursor.make_schedule = partial(TokenSchedule, budget=budget)


def _weights(dataset: Any, holder: Holder, weights: Any) -> Floats:
    if isinstance(weights, str | int):
        parts, values = Parts(dataset), np.empty(holder.length, object)
        for number, which, own in parts.locate(np.arange(holder.length)):
            leaf = parts.datasets[number]
            found = (
                leaf.array(weights)[own]
                if parts.placements[number]
                else [leaf[i][weights] for i in own.tolist()]
            )
            if isinstance(which, slice) or np.ndim(found) != 1:
                values = found  # type: ignore[assignment]
                break
            values[which] = found
        weights = values
    return checked_weights(
        weights, holder.length, "index" if holder.is_whole else "position of this rank's fold"
    )


def _lengths(dataset: Any, length: int) -> Lengths:
    parts, found = Parts(dataset), []
    if isinstance(dataset, PreloadedDataset):
        return placement_of(dataset).lengths()
    for number, which, own in parts.locate(np.arange(length)):
        if placement := parts.placements[number]:
            found.append((which, {key: held[own] for key, held in placement.lengths().items()}))
            continue
        places = np.arange(length)[which]
        for block in encode(map(parts.datasets[number].__getitem__, own.tolist())):
            found.append((places[: len(block)], lengths_of(block)))
            places = places[len(block) :]
    return scattered(length, found)


def _of_all_rows(
    dataset: Any, holder: Holder, pad: Any, weights: Floats | None
) -> tuple[Index, Floats | None]:
    """Return each item's length and weight. The ranks of folds tell each other theirs."""
    sharding, world, history, _ = origin_of(holder.fold)
    with nullcontext(alone()) if holder.is_whole else together(world, "max_tokens=") as ranks:
        lengths = _lengths(dataset, holder.length)
        extremes = {
            key: (int(held.min()), int(held.max())) for key, held in lengths.items() if len(held)
        }
        key = _measured(ranks.all_gather(extremes), pad) if sharding.count else None
        own = lengths.get(key, np.zeros(holder.length, np.uint8))  # type: ignore[arg-type]
        if holder.is_whole:
            return own, weights
        ranks.require_equal(
            {**sharding.identity, "current fold": history[-1], "source": holder.source}
        )
        pooled, assignment = ranks.all_gather((np.array(own), weights)), sharding.assign(history)
    # A row that drop_last has cut is on no rank. If an exchange brings it, it may be the longest.
    every = np.full(
        sharding.count,
        max(theirs.max(initial=0) for theirs, _ in pooled),
        np.result_type(*(theirs for theirs, _ in pooled)),
    )
    all_weights = None if weights is None else np.zeros(sharding.count)
    for rank, (theirs, their_weights) in enumerate(pooled):
        items = sharding.items(assignment, rank)
        every[items] = theirs
        if all_weights is not None:
            all_weights[items] = their_weights
    return every, all_weights


def _measured(pooled: list[dict[Any, tuple[int, int]]], pad: Any) -> Any:
    """Return the field whose length counts: the first that `pad` names, or else that varies."""
    keys = sorted(
        dict.fromkeys(key for extremes in pooled for key in extremes), key=lambda key: key[0]
    )
    if isinstance(pad, Mapping) and pad:
        keys = [key for key in keys if key[1][:1] == (next(iter(pad)),)]
    varying = [
        key for key in keys if len({n for theirs in pooled for n in theirs.get(key, ())}) > 1
    ]
    for key in [*varying, *keys]:
        if not key[0] or all(is_text for is_text, _ in keys):
            return key
    field = (
        f"they have no such field {next(iter(pad))!r}"
        if isinstance(pad, Mapping) and pad
        else "they have none"
    )
    raise ValueError(
        f"max_tokens= measures an array, list or text in the stored samples, and {field}. "
        "Tokenise in load=, and name the field first in pad={...}."
    )
