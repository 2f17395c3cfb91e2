"""A checksum that is as fast as reading. It guards against accidents, not against forgery."""

from __future__ import annotations

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_ROW, _ROWS = 1021, 64  # words; a tile stays in the processor's cache for its second sum
_TILE = 8 * _ROW * _ROWS
RUN = 32 * _TILE  # the bytes that one thread takes at a time


def checksum(memory: memoryview, threads: int = 1) -> bytes:
    """Hash the row and column sums of tiles of words, and the bytes after the last tile."""
    count = len(memory) // _TILE
    tiles = np.frombuffer(memory, "<u8", count * _ROW * _ROWS).reshape(count, _ROWS, _ROW)

    def of_run(first: int) -> bytes:
        digest = hashlib.sha256()
        for tile in tiles[first : first + 32]:
            digest.update(tile.sum(axis=0).data)
            digest.update(tile.sum(axis=1).data)
        return digest.digest()

    pool, firsts = ThreadPoolExecutor(threads), range(0, count, 32)
    try:
        runs = list(pool.map(of_run, firsts) if len(firsts) > 1 else map(of_run, firsts))
    finally:
        pool.shutdown(cancel_futures=True)
    return hashlib.sha256(b"".join([*runs, memory[count * _TILE :]])).digest()
