"""The limits, faults and probes that tests need and that no public name reaches.

`patch` is a `pytest.MonkeyPatch`. A rank's process ends with its test, so it passes `FOR_GOOD`.
A name that the package no longer has is an error here, never a patch that does nothing.
"""

import gc
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

FOR_GOOD = pytest.MonkeyPatch()

_TABLES = "_sources.tables"
_LIMITS = {
    "batch_bytes": [f"{_TABLES}.limits.BATCH_BYTES"],
    "block_bytes": [f"{_TABLES}.limits.BLOCK_BYTES"],
    "bucket_bytes": ["_store.writer._BUCKET_BYTES"],
    "cheap_file_bytes": ["_disk.key._CHEAP_BYTES"],
    "columns": [f"{_TABLES}.limits.MAX_COLUMNS"],
    "direct_peers": ["_comm.channel.MOST_DIRECT"],
    "encoded_bytes": ["_store.encoding.BLOCK_BYTES"],
    "head_bytes": [f"{_TABLES}.limits.HEAD_BYTES"],
    "json_parts": [f"{_TABLES}.limits.MAX_JSON_PARTS"],
    "member_bytes": ["_io.archives.MAX_MEMBER_BYTES"],
    "order_chunk": [f"_order.{module}.CHUNK" for module in ("shuffles", "strata", "sharding")],
    "peer_bytes": ["_comm.moving._PEER_BYTES"],
    "retry_wait": ["_io.failures.FIRST_WAIT"],
    "round_bytes": ["_comm.moving._ROUND_BYTES"],
    "row_bytes": [f"{_TABLES}.limits.MAX_ROW_BYTES"],
    "spool_bytes": ["_io.spool._LEAST_BYTES"],
    "telling_bytes": ["_store.writer._TELLING_BYTES"],
}
_STEPS = {
    "guessing the layout": [f"{_TABLES}.infer.dialect.{f}" for f in ("best_reading", "_titles")],
    "indexing text": [f"{_TABLES}.text.chunk_reader.build_index"],
    "making arrays of samples": ["_store.block.Dense.sample", "_store.block.Dense.samples"],
    "making a list of samples": ["_store.block.Struct.samples"],
    "making one sample": ["_store.block.Struct.sample"],
    "scanning for types": [
        f"{_TABLES}.text.delimited.{f}" for f in ("count_numerals", "TypeScan.add")
    ],
}
_CALLS = {
    "channel send": "_comm.channel.Channel.all_to_all",
    "connect": "_comm.rendezvous.Rendezvous._gloo",
    "count numerals": f"{_TABLES}.text.delimited.count_numerals",
    "exchange round": "_comm.moving.Collective.all_to_all",
    "inflate": "_io.tars._Forward.take",
    "migrate": "_legacy.entries.migrate",
    "read text": f"{_TABLES}.text.stream.ForwardReader.read",
    "write segment": "_system.segment.Segment.write",
}


def _get(name):
    return resolve_name(f"partition.{name}")


def _set(patch, name, value):
    holder, _, attribute = name.rpartition(".")
    patch.setattr(_get(holder), attribute, value)


def shrink(patch, **limits):
    """Lower limits, so that small inputs take the paths of large ones."""
    for limit, value in limits.items():
        for name in _LIMITS[limit]:
            _set(patch, name, value)


def forbid(patch, *steps):
    """Make these steps fail, to show that they are not needed."""
    for step in steps:
        for name in _STEPS[step]:
            _set(patch, name, None)


def intercept(patch, call, around):
    """Run `around(original, *args)` in place of a call."""
    original = _get(_CALLS[call])
    _set(patch, _CALLS[call], lambda *args: around(original, *args))


def exchange_in_rounds_of(patch, size):
    _set(patch, "_comm.moving.round_bytes", lambda ranks: size)


def pretend_memory(patch, available):
    """Make a limit named "a test" the only one."""
    limit = _get("_system.limits.MemoryLimit")(available, "a test")
    _set(patch, "_system.limits.rooms", lambda: [limit])


def pretend_free_ram(patch, available):
    """Make the machine's RAM the only limit, with its real count of memory files."""
    rooms = _get("_system.limits.rooms")
    _set(patch, "_system.limits.rooms", lambda: [rooms()[0]._replace(available=available)])


def pretend_proc(patch, folder):
    _set(patch, "_system.limits.PROC", folder)


def pretend_windows(patch):
    for module in ("_comm.sharing", "_load.caching"):
        _set(patch, f"{module}.sys", SimpleNamespace(platform="win32"))


def pretend_other_machine(patch):
    """Name drafts as a machine does whose locks this one cannot see."""
    _set(patch, "_disk.drafts._lock_domain", lambda folder: "0" * 8)


def without_locks(patch):
    _set(patch, "_disk.drafts.try_lock", lambda descriptor: None)


def without_memory_files(patch):
    _set(patch, "_system.pages.memory_file", lambda name: None)


def without_unnamed_files(patch):
    _set(patch, "_io.scratch.NEEDS_NAME", True)


def fill_scratch_disk(patch):
    append = _get("_io.scratch.Scratch.append")

    def full(scratch, data):
        if not scratch.in_memory:
            raise OSError(28, "No space left on device")
        return append(scratch, data)

    _set(patch, "_io.scratch.Scratch.append", full)


def live_scratches():
    """Return how many downloads and inflated copies this process keeps."""
    gc.collect()
    kind = _get("_io.scratch.Scratch")
    return sum(type(each) is kind for each in gc.get_objects())


def left_in_cgroups():
    return [room.available for room in _get("_system.limits.rooms")()[1:]]


def share_of_cores(ranks):
    return _get("_system.limits.share_of_cores")(ranks)


def place_on_machine():
    """Return this rank's number on its machine, and how many ranks run there."""
    return _get("_order.world.local_rank")(), _get("_order.world.local_size")()


def _channel(purpose, group=None):
    return _get("_comm.channel.channel_for")(_get("_order.world.find_world")(group=group), purpose)


def abandon_channel(purpose):
    """Make the next collective call connect anew."""
    _channel(purpose).abandon()


def channel_timeout(group=None):
    """Return how many seconds a collective call waits for the other ranks."""
    return _channel("a test", group).timeout().total_seconds()


def memory_file_of(dataset):
    """Return the segment that holds a `PreloadedDataset`'s samples."""
    return dataset._placement.store.segment


def create_draft(cache, key, stack):
    """Return the segment and the path of a cache entry that is yet to be written."""
    return _get("_disk.drafts.create")(str(cache), key, stack)


def entry_checksum(data):
    return _get("_system.checksum.checksum")(data)


def released_fingerprint(value):
    """Return the digest that the first release put into its cache keys."""
    return _get("_legacy.key1.released_fingerprint")(value)


def released_identity(table):
    """Return the digest of a `Table` that the first release put into its cache keys."""
    return next(_get("_legacy.tables.released_readers")(table._reader)).identity()
