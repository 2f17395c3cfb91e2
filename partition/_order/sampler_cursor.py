"""The cursor over a user's own sampler, which resumes by running that sampler again.

A state holds the record of one pass: what could be seen of the sampler as that began, and a digest
of its batches. A sampler may keep more than can be seen, and then the digest tells.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from partition._order import sampler_state
from partition._order.checks import whole_number
from partition._order.cursors import Batching, Cursor, Pass, RowMap
from partition._order.sampler_pass import SamplerPass
from partition._order.state import VERSION, Json, read_state
from partition._system.generators import GeneratorStates, generators_kept

_DIGESTED = 16  # batches, in a record that does not say
_UNREPEATED = (
    "The sampler does not repeat the batches that it gave before the state was saved. Build and "
    "seed it as before. If its order follows from anything else, such as losses that change or a "
    "generator kept elsewhere, give it a state_dict and a load_state_dict for that."
)


class SamplerCursor(Cursor, stored_as="SamplerCursor"):
    _packed = (*Cursor._packed, "_earlier", "_at_load", "_put_off", "_opening")
    current: SamplerPass | None = None
    last: SamplerPass | None = None
    resume: Mapping[str, Any] | None = None
    counted_epoch = 0  # for a sampler that has none
    _earlier: Json | None = None  # the record of the newest pass before `last` that gave a batch
    _at_load: Json | None = None  # the sampler's state then, if passes had changed it
    _put_off: Sequence[Callable[[], object]] = ()
    _opening: Sequence[int] = ()  # the digests of the first pass that gave a batch

    def __init__(self, sampler: Any, is_batched: bool, dataset: Sized, rows: RowMap) -> None:
        self.sampler = sampler
        self.is_batched = is_batched
        self.dataset = dataset
        self.rows = rows
        self.first = sampler_state.own_state(sampler)

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """Frameworks call the sampler's own set_epoch, so that knows best."""
        return getattr(sampler_state.epoch_keeper(self.sampler), "epoch", self.counted_epoch)

    @property
    def _within(self) -> SamplerPass | None:
        """The current pass, unless a framework has left it by setting the sampler's epoch."""
        return self.current if self.current and self.current.epoch_left == self.epoch else None

    @property
    def resumes_inside(self) -> bool:
        if self.resume is None:
            return False
        saved = self.resume["pass"]
        return bool(saved["batches"] and saved["epoch"] == self.epoch)

    def steps(self, batching: Batching) -> int:
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        self.counted_epoch = whole_number("epoch", epoch)
        self.current = None
        for part in sampler_state.with_epochs(self.sampler):
            part.set_epoch(epoch)

    def before_pass(self, actions: Sequence[Callable[[], object]], is_usual: bool) -> None:
        """Do what a stock loader's `iter` does to the sampler, once a loaded state is in place.

        Args:
            is_usual: Whether that is done before every pass, and not just the first.
        """
        if self.resume is None:
            for action in actions:
                action()
        elif is_usual or not self.resume["pass"]["own"]:
            self._put_off = actions

    def open(self, batching: Batching) -> SamplerPass | None:
        return self._start() if self.resume is None else None

    def begin(self, batching: Batching, opened: Pass | None = None) -> SamplerPass:
        if self.resume is not None or not isinstance(opened, SamplerPass):
            return self._start()
        # Frameworks may call iter() before set_epoch().
        is_drawn = opened.read and sampler_state.epoch_keeper(self.sampler) is not None
        if opened.epoch_left != self.epoch and not is_drawn:
            opened.epoch = opened.epoch_left = self.epoch
        self.current = self.last = opened
        return opened

    def _start(self) -> SamplerPass:
        resume, self.resume = self.resume, None
        before = self._within
        if self.counts_from_zero and sampler_state.with_epochs(self.sampler):
            if resume is not None:
                self.offset = resume["epoch"] - self.epoch
            self.set_epoch(self.epoch + self.offset)
        elif self.current is not None and self.current.is_over:
            self.counted_epoch += 1
        started = None if resume is None else self._resumed(resume["pass"])
        self._earlier = self._newest_record()
        self.current = self.last = started or self._new_pass()
        self.current.epoch_left = self.epoch
        if before is not None:
            self.current.join(before.siblings)
        return self.current

    def _new_pass(self, drawn: list[Json] | None = None) -> SamplerPass:
        length = len(self.dataset)
        made = SamplerPass(self.sampler, self.is_batched, length, self.epoch, drawn or ())
        if len(self._opening) < 2:
            self._opening = made.digests
        return made

    def _move_to(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.set_epoch(epoch)

    def _resumed(self, saved: Json) -> SamplerPass | None:
        """Bring the sampler to where it was. Return the saved pass, if this epoch goes on in it."""
        epoch = self.epoch
        if epoch < saved["epoch"]:
            return None
        # What the program has set for this pass, such as a curriculum's level, must stay.
        settings = sampler_state.numbers_changed(self.sampler, self._at_load or self.first)
        if earlier := saved.get("earlier"):
            self._catch_up(earlier, earlier["batches"])
        if epoch == saved["epoch"] and (saved["drawn"] or saved["batches"]):
            again = self._go_on(saved)
            self._move_to(epoch)
            return again
        if epoch == saved["epoch"]:
            self._restore(saved, needs_seeds=True)
        elif saved["own"] or saved.get("is_opaque"):
            self._catch_up(saved, None if isinstance(self.sampler, Sized) else saved["batches"])
        self._move_to(epoch)
        sampler_state.restore(self.sampler, settings)
        self.before_pass(self._put_off, is_usual=True)
        return None

    def _is_ours(self, saved: Json) -> bool:
        return bool((saved["rank"], saved["world_size"]) == (self.world.rank, self.world.size))

    def _restore(self, saved: Json, needs_seeds: bool) -> None:
        own, seeds = saved["own"], sampler_state.seeds(self.sampler, self.first)
        is_alike = all(seed == seeds.get(name) for name, seed in saved["seeds"].items())
        if saved["world_size"] != self.world.size:
            own = sampler_state.for_any_rank(own)
        elif needs_seeds and not is_alike and saved["rank"] != self.world.rank:
            raise ValueError(
                f"The state was saved by rank {saved['rank']}, whose sampler has another seed than "
                f"that of rank {self.world.rank}. Save a state on each rank, or seed all alike."
            )
        self._move_to(saved["epoch"])
        try:
            sampler_state.restore(self.sampler, own)
        except AttributeError as error:  # it is another kind of sampler
            raise ValueError(_UNREPEATED) from error

    def _replay(self, saved: Json, batches: int | None) -> tuple[SamplerPass, bool, bool]:
        """Return the pass run again, whether it gave the same, and whether it draws as it goes."""
        with generators_kept():
            again = self._new_pass(saved["drawn"])
            again.keep_up(1 if batches != 0 else 0)
            started = GeneratorStates.now()
            again.pass_over(batches)
            draws_late = GeneratorStates.now() != started
            if saved["is_over"]:
                again.keep_up(again.received + 1)  # what a sampler does as it ends
        by_default: int = min(saved["batches"], _DIGESTED)
        digested = saved.get("digested", by_default)
        return again, again.digests[: digested + 1][-1] == saved["digest"], draws_late

    def _catch_up(self, saved: Json, batches: int | None) -> None:
        """Leave the sampler as that many batches of an earlier pass did, or all.

        No row hangs on its repeating that pass, and one that is unseeded or follows the losses
        will not. But one that gives its very first pass again has lost what it kept.
        """
        self._restore(saved, needs_seeds=bool(saved["own"]))
        self.last, repeats, draws_late = self._replay(saved, batches)
        is_comparable = self._is_ours(saved) and saved.get("batch_size") == self._batch_size
        if saved.get("is_opaque") and is_comparable and not (repeats or draws_late):
            count, digest = saved["opening"]
            if self.last.digests[: count + 1][-1] == digest:
                raise ValueError(_UNREPEATED)

    def _go_on(self, saved: Json) -> SamplerPass:
        self._restore(saved, needs_seeds=True)
        again, repeats, draws_late = self._replay(saved, saved["batches"])
        if again.error is not None or (draws_late and saved["is_over"]):
            return again
        is_all_digested = saved["batches"] <= saved.get("digested", _DIGESTED)
        if draws_late and not (repeats and self._is_ours(saved) and is_all_digested):
            raise ValueError(
                "The sampler draws from a global generator as it goes, so it cannot repeat the "
                "batches that it gave before the state was saved. Give it a generator of its own, "
                "or resume between epochs."
            )
        if self._is_ours(saved) and not repeats:
            raise ValueError(_UNREPEATED)
        return again

    def skip(self, batches: int) -> None:
        self._start().pass_over(batches)
        self.load_state_dict(self.state_dict())

    def identity(self) -> Json:
        rows = {"row count": len(self.dataset), "source": self.rows.source}
        return rows | {"sampler": "the user's own"}

    @property
    def _batch_size(self) -> int | None:
        size = getattr(self.sampler, "batch_size", None)
        return size if type(size) is int else None

    def _newest_record(self) -> Json | None:
        last = self.last
        return _record(last, last.read, last.is_read) if last and last.read else self._earlier

    def state_dict(self, pending: int = 0) -> Json:
        if self.resume is not None:
            return dict(self.resume)
        now = sampler_state.own_state(self.sampler)
        if (current := self._within) is not None:
            self.require_one_place()
            count, is_over = current.received, current.is_finished
            if pending:
                count = (count - pending) % (current.expected_steps() or count + 1)
                is_over = False
            if not is_over:
                current.require_countable()
            record, earlier = _record(current, count, is_over), self._earlier
        else:
            record = {"epoch": self.epoch, "batches": 0, "is_over": False}
            record |= {"own": now, "drawn": [], "digest": 0}
            earlier = self._newest_record()
        saved = self._as_saved(record, now)
        if earlier is not None and saved.get("is_opaque") and not saved["batches"]:
            saved["earlier"] = self._as_saved(earlier, now)  # the only evidence that there is
        epoch = saved["epoch"] + saved["is_over"]
        return {"version": VERSION, "epoch": epoch, "pass": saved, "data": self.identity()}

    def _as_saved(self, record: Json, now: Json) -> Json:
        has_epochs = bool(sampler_state.with_epochs(self.sampler))
        own = sampler_state.what_moves(self.first, record["own"], now, has_epochs)
        used = {*own, *(name for states in record["drawn"] for name in states)}
        seeds = sampler_state.seeds(self.sampler, self.first)
        if sampler_state.is_opaque(self.sampler):
            opening = self._opening or [0]
            record = record | {"is_opaque": True, "batch_size": self._batch_size}
            record["opening"] = [len(opening) - 1, opening[-1]]
        return record | {
            "own": own,
            "seeds": {name: seed for name, seed in seeds.items() if name in used},
            "rank": self.world.rank,
            "world_size": self.world.size,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with read_state(state, self.identity()):
            saved = state["pass"]
            if saved["world_size"] != self.world.size and not saved["is_over"] and saved["batches"]:
                raise ValueError(
                    f"The state was saved inside an epoch on {saved['world_size']} ranks, and "
                    f"there are now {self.world.size}. Your own sampler resumes only on as many; "
                    "change their number between epochs, or use weights= or max_tokens=, which "
                    "resume on any."
                )
            self.set_epoch(state["epoch"])
        self.resume = state
        self._put_off = ()
        self._at_load = sampler_state.own_state(self.sampler) if self.last else None

    def _upgrade(self, state: Any) -> None:
        vars(self).update(state)  # for its loader to read


def _record(made: SamplerPass, batches: int, is_over: bool) -> Json:
    digested = min(batches, made.read)
    return {
        "epoch": made.epoch,
        "batches": batches,
        "is_over": is_over,
        "own": made.own,
        "drawn": made.drawn,
        "digested": digested,
        "digest": made.digests[digested],
    }
