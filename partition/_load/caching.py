"""RankCache: one rank's entry, which holds only while all that `load` has read is as it was."""

from __future__ import annotations

import base64
import gc
import marshal
import os
import sys
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable

from partition._disk.entry import Entry, prepare_folder
from partition._disk.entry_file import VERSION, Found, Record
from partition._disk.fingerprint import Walk
from partition._disk.graph import Opaque
from partition._disk.key import DATASET, Recipe, differing, digest_of, identity_of, key_of
from partition._disk.modules import SCRIPT, Watch
from partition._load.arguments import Arguments
from partition._load.checks import LoadChecks
from partition._load.pipeline import Pipeline
from partition._memo.observations import FILE, Observed, file_of, observe
from partition._memo.repeats import users_memos
from partition._sources.source import Fields
from partition._system.generators import GeneratorStates
from partition._system.pickles import MARSHAL

_READS = "what load reads"


def require_support() -> None:
    if sys.platform == "win32":
        raise RuntimeError(
            "cache= does not work on Windows, where a file in use cannot be given its name and an "
            "entry's owner is not checked. Leave cache= out, or run under WSL."
        )


class RankCache:
    """Ranks that load for each other make and open theirs together."""

    def __init__(
        self,
        pipeline: Pipeline,
        arguments: Arguments,
        fields: Fields | None,
        held: list[object],
        checks: LoadChecks,
        threads: int,
    ) -> None:
        assert pipeline.folder is not None
        assert pipeline.recording is not None
        source, load = pipeline.source, arguments.load
        self.pipeline = pipeline
        self.arguments = arguments
        self.recording = pipeline.recording
        read_row = pipeline.users_fetch or getattr(source, "__getitem__", None)
        identity = identity_of(source)
        self.recipe = Recipe(source, identity, fields, load, arguments.cache_key, held, read_row)
        self.key = key_of(self.recipe, pipeline.ranks.all_gather)
        self._ranks = pipeline.ranks
        self._checks = checks
        self._memos = _digest_of_memos([load, source.data])
        self._generators = [digest_of(repr(state)) for state in GeneratorStates.now()]
        self._drawn: list[list[str]] = []  # each rank's of those, if its load set itself up by them
        self._parts: list[str] | None = None  # each rank's reads, once they have loaded
        self.causes: list[str] = []  # what had changed, for each entry that was stale
        prepare_folder(pipeline.folder)
        # Without the proxy, an entry's mapping would last until the next garbage collection.
        self.entry = Entry(pipeline.folder, self.key.name, weakref.proxy(self), threads)

    def open(self, mates: tuple[int, ...] | None) -> Found | None:
        """Return this rank's samples, or None if they must be loaded. Collective.

        `mates` are the ranks of this machine, if it holds only their part of a whole dataset.
        """
        found = self.entry.open()
        if any(self._ranks.all_gather(found is None and self._has_older_formats())):
            from partition._legacy.entries import open_released

            found = open_released(self, found, mates)
        record = self.entry.kept.record if self.entry.kept else {}
        # Each rank has looked at its own part of the reads, which proves nothing of another load's.
        parts = record.get("reads", [])
        shared = digest_of(parts) if len(parts) == self._ranks.size else None
        if len(set(self._ranks.all_gather(shared))) > 1:
            found = None
        if found is None:
            self._explain()
        else:
            self._checks.outline, self._checks.rounding = record.get("outline", ({}, 0.0))
        return found

    def _has_older_formats(self) -> bool:
        names = os.listdir(self.entry.folder)
        return any(
            name.endswith(".fold") and not name.endswith(f".{VERSION}.fold") for name in names
        )

    def pool_reads(self) -> None:
        """Call once `load` has run for the last time. Collective."""
        self.recording.require_named()
        parts = self._ranks.all_gather(self.own_reads())
        drawn = [self._generators[number] for number in sorted(self._checks.first_drawn)]
        self._drawn = self._ranks.all_gather(drawn)
        self.recording.close()
        self._parts = parts if any(parts) else []

    def observed(self) -> Observed:
        """Return what has been read, apart from the files that the evidence covers."""
        observed = self.recording.reads.of_others()
        for path in self.key.evidence.paths:
            observed.get(FILE, {}).pop(path, None)
        return {kind: found for kind, found in observed.items() if found}

    def own_reads(self) -> str:
        """Return them packed, since a rank looks only at its own among those of a whole job."""
        observed, evidence = self.observed(), self.key.evidence
        stamps = observed.get(FILE, {}) if evidence.wants_contents else {}
        files = filter(None, map(file_of, stamps, stamps.values()))
        contents = {file.path: evidence.content(file) for file in files}
        return _packed(observed, contents) if observed else ""

    def record(self, nbytes: int) -> Record:
        return self.key.evidence.record(nbytes) | {
            "frozen": bool(self.arguments.freeze),
            "memos": self._memos,
            "generators": self._drawn,
            "outline": [self._checks.outline, self._checks.rounding],
            "reads": list(filter(None, [self.own_reads()])) if self._parts is None else self._parts,
        }

    def changes(self, recorded: Record) -> set[str]:
        if recorded["frozen"] and not self.arguments.freeze:
            return {"freeze"}
        if changed := self.key.evidence.changes(recorded):
            return changed
        if changed := differing(recorded["settings"], self.key.evidence.settings):
            self.causes.append(min(changed))
            return changed
        parts = recorded["reads"]
        if self._parts is not None:  # another process has committed it while this one loaded
            return set() if parts == self._parts else {_READS}
        if len(parts) == self._ranks.size:
            parts = [parts[self._ranks.rank]]
        cause = next(filter(None, map(self.change_in, parts)), None)
        if recorded["memos"] not in (None, self._memos):
            cause = cause or "what a function under functools.cache had remembered"
        drawn = recorded.get("generators") or [[]]
        is_reseeded = not {*drawn[self._ranks.rank % len(drawn)]} <= {*self._generators}
        if is_reseeded and self.arguments.cache_key is None:
            cause = cause or "the state of a global generator, from which load's first call draws,"
        if cause is not None:
            self.causes.append(cause)
        return set() if cause is None else {_READS}

    def change_in(self, part: str) -> str | None:
        """Return the first of a rank's reads that is no longer as it was."""
        if not part:
            return None
        observed, contents = _unpacked(part)
        for kind, found in observed.items():
            for name, was in found.items():
                now = observe(kind, name)
                if now != was and not self._holds(name, was, now, contents.get(name)):
                    return f"the {kind} {name}"
        return None

    def _holds(self, path: str, was: bytes, now: bytes, content: str | None) -> bool:
        """Say whether only a file's ctime has changed."""
        old, new = file_of(path, was), file_of(path, now)
        if old is None or new is None or (old.size, old.modified) != (new.size, new.modified):
            return False
        return self.key.evidence.holds(new, old.changed, content)

    def _explain(self) -> None:
        """Raise if an entry may not be read, and warn of a rebuild that the user cannot expect."""
        folder, reasons = self.entry.folder, list(self.entry.stale.values())
        for path, fault in self.entry.faulty.items():
            if isinstance(fault, PermissionError):
                raise PermissionError(*fault.args)
            warn(f"The cache entry {path} {fault}, so it is rebuilt. It can be deleted.")
        if {SCRIPT} in reasons:
            warn(
                "The script that defines load has been edited, so the samples are loaded again, "
                f"into a further entry in {folder}. To keep an entry across such edits, move "
                "load to a module of its own, or pass cache_key=."
            )
        if reasons.count({DATASET}) > 1:
            warn(
                f"This cache_key= has {len(reasons)} entries in {folder} for Datasets of this "
                "length, and none with this one's attributes, so it gets a further entry. If they "
                "are all the same data, pass range(len(dataset)) and load=dataset.__getitem__."
            )
        if len(self.causes) > 2:
            warn(
                f"The samples are loaded again, into a further entry in {folder}, since "
                f"{self.causes[0]} has changed. If it does so at every start, have load do "
                "without it."
            )


def _packed(observed: Observed, contents: dict[str, str | None]) -> str:
    """Return the same text in whichever order threads have read."""
    kinds = {}
    for kind, found in sorted(observed.items()):
        names = sorted(found)
        joined = zlib.compress("\0".join(names).encode(errors="surrogatepass"), 1)
        kinds[kind] = joined, list(map(found.__getitem__, names))
    return base64.b64encode(marshal.dumps((kinds, sorted(contents.items())), MARSHAL)).decode()


def _unpacked(part: str) -> tuple[Observed, dict[str, str | None]]:
    kinds, contents = marshal.loads(base64.b64decode(part))
    observed = {}
    for kind, (joined, values) in kinds.items():
        names = zlib.decompress(joined).decode(errors="surrogatepass").split("\0")
        observed[kind] = dict(zip(names, values, strict=True))
    return observed, dict(contents)


def _digest_of_memos(roots: Iterable[Callable[..., object] | None]) -> str | None:
    """Return a digest of what the user's memoised functions hold, whose reads are long past."""
    filled = [memo for memo in users_memos(roots) if memo.cache_info().currsize]
    try:
        walk = Walk(Watch(), follows_names=False)
        return walk.digest([gc.get_referents(memo) for memo in filled]) if filled else None
    except Opaque:
        return None


def warn(message: str) -> None:
    """Warn at the user's line."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_globals["__name__"].startswith("partition."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
