"""The digests of a table. Cache keys hold `identity`, so the text that it hashes is a format."""

import hashlib
import os
from collections.abc import Sequence

from partition._io import File, verify_all
from partition._order.content import MOST_READ
from partition._sources.tables.keywords import AskedType, TableOptions
from partition._system.checksum import RUN, checksum

_KEYWORD_ORDER = (
    *("format", "sep", "header", "names", "skiprows", "skipfooter", "skip_blank_lines"),
    *("skipinitialspace", "quoting", "quotechar", "escapechar", "decimal", "thousands"),
    *("na_values", "encoding", "orient", "record_path", "raw", "keep_last"),
)


def identity(files: Sequence[File], request: TableOptions) -> str:
    """Return a digest of where the files are, their times, and all that the user asked."""
    for file in files:
        file.stamp.for_cache(file.label)
    verify_all(files)
    places = [(_place(file), file.size, file.own_marks(), file.hive) for file in files]
    named = sorted(f"({name!r}, {_spelled(dtype)})" for name, dtype in request.named_dtypes.items())
    keywords = request.keywords.given()
    given = {key: keywords[key] for key in sorted(keywords, key=_KEYWORD_ORDER.index)}
    text = f"({places}, {request.columns}, {named}, {_spelled(request.dtypes.get(None))}, {given})"
    return hashlib.sha256(text.encode()).hexdigest()


def _place(file: File) -> str:
    """Return a path, or a URL without its first password. It only ever enters a hash."""
    if file.is_local:
        return os.path.abspath(file.path)
    scheme, _, rest = file.path.partition("://")
    is_web = scheme.rpartition("::")[2].startswith("http")
    rest, mark, query = rest.partition("?") if is_web else (rest, "", "")
    host, slash, path = rest.partition("/")
    if ":" in host.rpartition("@")[0]:
        host = host.rpartition("@")[2]
    return f"{scheme}://{host}{slash}{path}{mark}{query}"


def _spelled(dtype: AskedType | None) -> str:
    return "None" if dtype is None else f"Wanted(arrow={dtype.arrow!r}, pandas={dtype.pandas!r})"


def signature(files: Sequence[File]) -> str:
    """Return a short digest of sizes and sampled bytes."""
    digest = hashlib.sha256(repr([(file.size, file.hive) for file in files]).encode())
    for number in sorted({0, len(files) // 2, len(files) - 1}):
        file = files[number]
        last, steps = max(file.size - 4096, 0), 15 if file.is_local else 3
        with file.unchanged(), file.open() as stream:
            for offset in sorted({last * step // steps for step in range(steps + 1)}):
                stream.seek(offset)
                digest.update(stream.read(4096))
    return digest.hexdigest()[:16]


def content_digest(files: Sequence[File]) -> str:
    """Return the signature, and a checksum too if the files are local and soon read."""
    digest = hashlib.sha256(signature(files).encode())
    is_small = sum(file.size for file in files) <= MOST_READ
    for file in files if is_small and all(file.is_local for file in files) else ():
        with file.unchanged(), file.open() as stream:
            while part := stream.read(RUN // 32):
                digest.update(checksum(memoryview(part)))
    return digest.hexdigest()[:16]
