"""Find the cache entries of earlier releases, and see whether they still hold.

They have no record of what `load` read. So a few rows are loaded again: if that reads files, or
gives other samples, the entry is built anew. Otherwise a `.trusted` file beside it says so.
An entry in format 2 is then used where it lies, and one in format 1 is converted.
"""

from __future__ import annotations

import ast
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from partition._disk import drafts
from partition._disk.entry import Entry
from partition._disk.entry_file import Damaged, EntryFile, Found, Note
from partition._disk.fingerprint import Facts
from partition._disk.graph import Opaque
from partition._disk.key import columns_in, digest_of, key_of
from partition._legacy.format1 import migrate, samples_in
from partition._legacy.key1 import released_fingerprint
from partition._legacy.key2 import Walk2
from partition._legacy.tables import ReleasedReader, reads_alike, released_readers
from partition._load import uneven
from partition._load.caching import RankCache, warn
from partition._load.plan import stretch
from partition._load.probe import FIRST_SAMPLES, Probe
from partition._load.reading import BATCH_ROWS
from partition._memo.observations import FILE, FOLDER, VARIABLE, file_of
from partition._memo.repeats import Repeater
from partition._memo.sameness import OTHER_BATCH, SAME_CALL, difference, snapshot
from partition._order.fold import Fold, sampler_positions, spec_of
from partition._sources.frames import FrameSource
from partition._sources.kinds import parse_source
from partition._sources.objects import Deferred, HuggingFace, is_plain
from partition._sources.source import columns_of
from partition._sources.tables import Table, TableReader, reader_of
from partition._sources.tabular import TableSource
from partition._store.encoding import encode
from partition._store.spans import Index
from partition._system.generators import generators_kept
from partition._system.segment import writing_to

_COMPARED = 8
Mates = tuple[int, ...] | None


class _Readers(NamedTuple):
    today: TableReader
    released: ReleasedReader
    columns: Sequence[str] = ()


class _Name(NamedTuple):
    key: str
    tables: list[_Readers]


def open_released(cache: RankCache, found: Found | None, mates: Mates) -> Found | None:
    """Return what was `found`, or else a released entry that still holds. Collective."""
    of_format_2 = list(_entries_of_format_2(cache))
    if found is not None or cache.causes:
        return found
    of_format_1 = list(_names_of_format_1(cache))  # before `load` runs, and changes what it holds
    for entry, name in of_format_2:
        found = entry.open()
        cache.entry.faulty |= entry.faulty
        if found is not None:
            return found if _holds_in_place(cache, entry, found, name, mates) else None
    if cache.entry.stale or any(entry.stale for entry, _ in of_format_2):
        return None
    return next(filter(None, (_converted(cache, name, mates) for name in of_format_1)), None)


def _readers(cache: RankCache) -> list[_Readers | None]:
    source = cache.pipeline.source
    if not isinstance(source, TableSource):
        return [None]
    reader = reader_of(source.data)
    columns = list(map(str, columns_of(cache.recipe.fields or {})))
    return [_Readers(reader, released, columns) for released in released_readers(reader)]


def _entries_of_format_2(cache: RankCache) -> Iterator[tuple[Entry, _Name]]:
    all_gather = cache.pipeline.ranks.all_gather
    for pair in _readers(cache):
        recipe = cache.recipe
        if pair is not None:
            recipe = replace(recipe, identity=Facts(pair.released.cache_identity()))
        for has_facts in (False, True):
            met: list[object] = []
            key = key_of(recipe, all_gather, partial(Walk2, has_facts, met))
            held = [reader_of(each) for each in met if isinstance(each, Table)]
            tables = [_Readers(reader, next(released_readers(reader))) for reader in held]
            entry = Entry(cache.entry.folder, key.name, key.evidence, cache.entry.threads, 2)
            yield entry, _Name(key.name, [pair, *tables] if pair else tables)
            if not any(all_gather(any(isinstance(each, Fold) for each in met))):
                break


def _names_of_format_1(cache: RankCache) -> Iterator[_Name]:
    recipe = cache.recipe
    if not any(len(path.stem) == 32 for path in Path(cache.entry.folder).glob("*.fold")):
        return
    columns = None if recipe.fields is None else list(recipe.fields.items())
    try:
        digest = partial(released_fingerprint, recipe.code, cache.key.imported)
        codes = dict.fromkeys([digest(has_facts=False), digest(has_facts=True)])
    except Opaque:
        return
    for pair in _readers(cache):
        content = _content_in_format_1(cache) if pair is None else pair.released.identity()
        for code in codes:
            yield _Name(digest_of([content, columns, code, recipe.held]), [pair] if pair else [])


def _content_in_format_1(cache: RankCache) -> object:
    source = cache.pipeline.source
    with contextlib.suppress(Opaque):
        if isinstance(source, FrameSource):
            held = columns_in(source).items()
            return [(str(n), str(s.dtype), released_fingerprint(s.to_numpy())) for n, s in held]
        if isinstance(source, HuggingFace):
            return source.data._fingerprint
        if is_plain(source.data):
            return released_fingerprint(source.data)
    return len(source)


def _holds_in_place(
    cache: RankCache, entry: Entry, found: Found, name: _Name, mates: Mates
) -> bool:
    assert entry.kept is not None
    path = entry.path(entry.kept.number)
    suffix = "frozen" * bool(cache.arguments.freeze)
    today = digest_of([cache.key.name, cache.key.evidence.settings])
    mark = path.with_name(f"{path.stem}.{today[:16]}{suffix}.trusted")
    with contextlib.suppress(OSError, ValueError, EOFError, SyntaxError):
        reads, lists = ast.literal_eval(mark.read_text())
        if cache.change_in(reads) is None:
            found.note["lists"] = lists
            return True
    if isinstance(cache.pipeline.source, Deferred) and cache.pipeline.ranks.rank:
        return True  # rank 0 answers for all
    if not _holds(cache, name, found.note, lambda at: found.store.take(at).samples(), mates):
        return False
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        if os.access(entry.folder, os.W_OK):
            segment, draft = entry.draft(cleanup)
            segment.write(0, ascii((cache.own_reads(), found.note["lists"])).encode())
            os.replace(draft, mark)
    return True


def _converted(cache: RankCache, name: _Name, mates: Mates) -> Found | None:
    entry = cache.entry
    path = Path(entry.folder, f"{name.key}.fold")
    if not path.exists():
        return None
    # The old file stays, since a job of the old release may have it mapped. This empty one
    # says what it was taken to hold, and so keeps it from being taken for anything else.
    mark = path.with_suffix(f".{entry.key[:16]}{cache.key.evidence.digest()[:16]}.trusted")
    marks = list(path.parent.glob(f"{name.key}.*.trusted"))
    if marks and mark not in marks:
        return None
    try:
        file = EntryFile(path, name.key, version=1)
        memory, description = file.verified(entry.threads)
        about = file.parsed(bytes(description))
    except Damaged as fault:
        entry.faulty[path] = fault.with_traceback(None)
        return None
    layout, note = about["layout"], about["note"]
    content = memory[layout[1] : layout[3]]
    if not _holds(cache, name, note, lambda at: list(samples_in(content, layout, at)), mates):
        return None
    if not os.access(entry.folder, os.W_OK):
        warn(
            f"The cache entry {path} is in an old format, and its folder is read-only, so it is "
            "converted in memory at each start. Make the folder writable for one run."
        )
        return Found(migrate(content, layout), note)
    with contextlib.ExitStack() as cleanup:
        with writing_to(entry.folder):
            descriptor = os.open(mark, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        cleanup.callback(os.close, descriptor)
        # Ranks take turns, or each would write a whole copy only to drop it.
        drafts.wait_until(lambda: drafts.try_lock(descriptor) is not False, 60 + file.size / 1e6)
        entry.faulty.clear()  # what was an empty file at the first look may have been on its way
        if found := entry.open():
            return found
        segment, draft = entry.draft(cleanup)
        return Found(entry.commit(migrate(content, layout, segment), draft, note), note)


def _holds(
    cache: RankCache, name: _Name, note: Note, stored: Callable[[Index], list[Any]], mates: Mates
) -> bool:
    """Say whether a fresh load gives the samples that are `stored`, and reads no file for them.

    The note gains the places of the file's lists, which that load has shown.
    """
    if not all(reads_alike(*pair) for pair in name.tables):
        return False
    source, recording = cache.pipeline.source, cache.recording
    if isinstance(source, Deferred):
        with generators_kept(), contextlib.suppress(Exception):
            _try_make(cache)
        is_same = VARIABLE not in cache.observed()
    else:
        is_same = len(source) == note["total"] and _is_same(cache, note, stored, mates)
    note["lists"] = cache.pipeline.list_paths()
    observed = cache.observed()
    has_files = any(file_of(*each) for each in observed.get(FILE, {}).items())
    has_folders = any(observed.get(FOLDER, {}).values())
    is_unknown = recording.reads.unnamed and cache.arguments.cache_key is None
    return is_same and not (has_files or has_folders or is_unknown)


def _try_make(cache: RankCache) -> None:
    """See what it reads. Its samples prove nothing, since it may make random data, once."""
    pipeline = cache.pipeline
    data = uneven.built(pipeline.source.data, cache.recording)
    if not uneven.is_indexed(data):
        data = list(islice(data, _COMPARED))
    source = parse_source(data, cache.recipe.fields, is_stored=False)
    probe = Probe(replace(pipeline, source=source))
    rows = list(range(min(_COMPARED, len(source))))
    probe.read(rows)
    probe.where_load_runs(partial(_fresh, cache, probe, rows))


def _is_same(
    cache: RankCache, note: Note, stored: Callable[[Index], list[Any]], mates: Mates
) -> bool:
    """A row that cannot be loaded any more, as when its file is gone, speaks for neither side."""
    arguments, probe = cache.arguments, Probe(cache.pipeline)
    given = arguments.fold_of(note["total"])
    held = _held(cache, given, note, mates)
    if arguments.flatten:  # only the first samples can be found again
        sharding = spec_of(given).sharding
        count = min(sharding.count, BATCH_ROWS if arguments.batched else _COMPARED)
        rows = sharding.row_numbers(np.arange(count)).tolist()
    else:
        positions = np.linspace(0, len(held) - 1, min(len(held), _COMPARED)).astype(np.int64)
        rows = np.unique(held[positions]).tolist()
    probe.read(rows)
    fresh = probe.where_load_runs(partial(_fresh, cache, probe, rows))
    positions = np.flatnonzero(np.isin(held, list(fresh)))[: 4 * _COMPARED]
    now = snapshot([fresh[number] for number in held[positions].tolist()])
    rounding = Repeater(arguments.load).rounding(OTHER_BATCH) if arguments.batched else SAME_CALL
    return difference(snapshot(list(stored(positions))), now, rounding, arguments.batched) is None


def _held(cache: RankCache, given: Fold, note: Note, mates: Mates) -> Index:
    """Return the number of the row, or under `flatten=True` the sample, at each stored place."""
    fold = given
    if "samples" in note:
        fold = uneven.fold_over(given, note["samples"], note["errors"], cache.arguments.flatten)
    spec = spec_of(fold)
    if not cache.arguments.shared:
        positions = sampler_positions(fold)
        return fold.indices if positions is None else fold.indices[positions]
    count, size = spec.sharding.count, cache.pipeline.ranks.size
    items = [np.arange(count)] if mates is None else [stretch(count, rank, size) for rank in mates]
    return spec.sharding.row_numbers(np.concatenate(items))


def _fresh(cache: RankCache, probe: Probe, rows: Sequence[int]) -> dict[int, Any]:
    """Return the samples by their numbers, as they would be stored."""
    arguments, source = cache.arguments, cache.pipeline.source
    fresh: dict[int, Any] = {}
    data = source.data if cache.pipeline.users_fetch else None
    for some in [rows] if arguments.batched else [[row] for row in rows]:
        call = partial(probe.samples, some)
        try:
            if arguments.freeze and Repeater(arguments.load, data).difference(call):
                return {}  # a frozen draw cannot be made again
            with generators_kept():
                by_row = call()
            blocks = encode(by_row[some[0]] if arguments.flatten else by_row.values())
            samples = [sample for block in blocks for sample in block.samples()]
        except Exception:
            if arguments.flatten:
                break
            continue
        fresh |= (
            enumerate(samples, len(fresh)) if arguments.flatten else zip(some, samples, strict=True)
        )
        if arguments.flatten and len(samples) == FIRST_SAMPLES:  # the row may have had more
            break
    return fresh
