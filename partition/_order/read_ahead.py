"""Read a user's sampler ahead of the batches, so that nobody can tell.

What a read changes in the sampler is undone at once, and done again when a stock loader would have
made that read. A pass may then be left at any batch.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from partition._order import sampler_state
from partition._system.generators import GeneratorStates

_WHY = 'With shared="job" a sampler is read ahead, which would change its batches.'


class _Variable(NamedTuple):
    """Something in a sampler that a pass may change."""

    name: str
    get: Callable[[], object]
    set: Callable[[Any], None]


class _Change(NamedTuple):
    read: int  # which one makes it, counted from 1
    variable: _Variable
    old: object
    new: object


class ReadAhead:
    """The reads of one pass, after the `done` that were made in the open."""

    def __init__(self, sampler: object, done: int) -> None:
        self._sampler = sampler
        self._iterators = _iterators(sampler)
        self._orderings: list[tuple[_Variable, bytes]] = []  # indices that it may shuffle in place
        variables: dict[object, _Variable] = {}  # its numbers and generators, each once
        for _, part, name, held in sampler_state.attributes(sampler):
            label = f"{type(part).__name__}.{name}"
            if type(held) in (int, float, bool) and held == held:
                ways: Any = partial(getattr, part, name), partial(object.__setattr__, part, name)
                variables[id(part), name] = _Variable(label, *ways)
            elif sampler_state.is_own_generator(held):
                ways = partial(sampler_state.state_of, held), partial(sampler_state.set_state, held)
                variables[id(held)] = _Variable(label, *ways)
            elif (indices := sampler_state.as_indices(held)) is not None:
                ways = (
                    partial(sampler_state.as_indices, held),
                    partial(sampler_state.set_indices, held),
                )
                self._orderings.append((_Variable(label, *ways), indices))
        self._variables = list(variables.values())
        self._done = self._revealed = done
        self._hidden: deque[_Change] = deque()
        self._totals: dict[_Variable, _Change] = {}  # all that is hidden of each variable

    def read(self, read_one: Callable[[], bool], count: int) -> Exception | None:
        """Call `read_one` that often, or until it is false. Return why that cannot be hidden."""
        generators = GeneratorStates.now()
        try:
            for total in self._totals.values():
                _redo(total)
        except RuntimeError as error:
            return error
        try:
            for change in self._changes(read_one, count):
                self._hidden.append(change)
                first = self._totals.get(change.variable, change)
                self._totals[change.variable] = change._replace(old=first.old)
        finally:
            for total in self._totals.values():
                total.variable.set(total.old)
        if GeneratorStates.now() == generators:
            return None
        generators.restore()
        return RuntimeError(
            f"The sampler draws from a global generator as it goes. {_WHY} Give it a generator of "
            "its own, or draw all its indices at its start."
        )

    def _changes(self, read_one: Callable[[], bool], count: int) -> Iterator[_Change]:
        before = [each.get() for each in self._variables]
        for _ in range(count):
            goes_on = read_one()
            self._done += 1
            after = [each.get() for each in self._variables]
            found = [] if after == before else [*zip(self._variables, before, after, strict=True)]
            if not goes_on:  # too costly for every read
                found += [(each, old, each.get()) for each, old in self._orderings]
            yield from (
                _Change(self._done, each, old, new) for each, old, new in found if old != new
            )
            if not goes_on:
                return
            before = after

    def reveal(self, reads: int) -> None:
        """Let the first so many reads of the pass take effect."""
        self._revealed = reads
        while self._hidden and self._hidden[0].read <= reads:
            change = self._hidden.popleft()
            _redo(change)
            total = self._totals.pop(change.variable)
            if total.read > change.read:
                self._totals[change.variable] = total._replace(old=change.new)

    def require_nothing_lost(self) -> None:
        """Raise if the next pass goes on with an iterator that has been read too far."""
        now = _iterators(self._sampler)
        is_kept = any(old is new for old in self._iterators for new in now)
        if is_kept and self._revealed < self._done:
            raise RuntimeError(
                f"The sampler goes on with the iterator of a pass that was left early. {_WHY} Keep "
                "one iter(loader) for all passes, or have the sampler start afresh in __iter__."
            )


def _iterators(sampler: object) -> list[object]:
    """Return the iterators in it that cannot start again."""
    return [
        held
        for held in (sampler, *(held for *_, held in sampler_state.attributes(sampler)))
        if isinstance(held, Iterator) and type(held).__module__ in ("builtins", "itertools")
    ]


def _redo(change: _Change) -> None:
    if change.variable.get() != change.old:
        raise RuntimeError(
            f"Both the sampler and other code change {change.variable.name} during a pass. {_WHY} "
            "Give the sampler a generator that nothing else uses."
        )
    change.variable.set(change.new)
