"""A table's whole content as plain values."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pandas as pd

from partition import Table


def plain(value):
    if isinstance(value, np.ndarray):
        return [plain(element) for element in value]
    if isinstance(value, dict):
        return {key: plain(held) for key, held in value.items()}
    return None if pd.isna(value) else value.item() if isinstance(value, np.generic) else value


def content(source, **options):
    table = source if isinstance(source, Table) else Table(source, **options)
    taken = table.take(range(len(table)))
    assert list(taken) == table.columns
    return {name: [plain(value) for value in taken[name].array] for name in taken}


def read_in_parts(path, parts, **options):
    """Return one part's table, after threads have shared the whole-file passes as ranks would."""
    tables, barrier, posted = [Table(path, **options) for _ in range(parts)], Barrier(parts), {}

    def work(part):
        def pool(value):
            posted[part] = value
            barrier.wait(30)
            pooled = [posted[other] for other in range(parts)]
            barrier.wait(30)
            return pooled

        tables[part]._reader.cooperate(part, parts, pool, None)

    with ThreadPoolExecutor(parts) as threads:
        list(threads.map(work, range(parts)))
    return tables[-1]
