import functools
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from partition._disk.graph import Opaque
from partition._disk.settings import fingerprint
from partition._legacy.key1 import released_fingerprint
from support.programs import run

MODULE = """
import functools, pathlib, re
import numpy as np
SIZE = 32
NAMES = {"a", "b", "c", "d"}
def helper(x, low=0, high=1):
    return x * 2
class Resize:
    mode = "fast"
    def __init__(self, size):
        self.size, self.root = size, pathlib.Path("data")
    def __call__(self, x):
        return self.mode, x + 1
@functools.lru_cache
def cached(x):
    return x - 5
resize = Resize(64)
def load(row, scale=1.0):
    return [np.sqrt(resize(helper(v)) + SIZE) for v in row if v in NAMES], re.compile("x"), cached
"""


def module_of(source, monkeypatch):
    module = types.ModuleType("users_code")
    monkeypatch.setitem(sys.modules, "users_code", module)
    exec(source, vars(module))
    return module


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SIZE = 32", "SIZE = 33"),
        ("x * 2", "x * 3"),
        ("x + 1", "x + 2"),
        ("x - 5", "x - 6"),
        ('"fast"', '"slow"'),
        ("Resize(64)", "Resize(65)"),
        ("scale=1.0", "scale=2.0"),
        ("np.sqrt", "np.exp"),
        ('"data"', '"other"'),
        ('"d"', '"e"'),
        ("low=0, high=1", "high=0, low=1"),
        ("low=0, high=1", "*, low=0, high=1"),
    ],
)
def test_any_change_that_load_can_see_changes_it(monkeypatch, old, new):
    before = fingerprint(module_of(MODULE, monkeypatch).load)
    assert fingerprint(module_of("# moved down\n\n" + MODULE, monkeypatch).load) == before
    assert fingerprint(module_of(MODULE.replace(old, new), monkeypatch).load) != before


def test_a_helper_in_another_of_the_users_modules_counts(monkeypatch):
    def load(row):
        import users_code

        return users_code.helper(row)

    found = set()
    for source in (MODULE, MODULE.replace("x * 2", "x * 3")):
        module_of(source, monkeypatch)
        found.add(fingerprint(load))
    assert len(found) == 2


def test_namesakes_are_told_apart(monkeypatch):
    one, other = (module_of(f"def f(): return {n}", monkeypatch) for n in (1, 2))
    assert fingerprint([one.f, other.f, one.f]) != fingerprint([one.f, other.f, other.f])
    assert fingerprint([one, other, one]) != fingerprint([one, other, other])


def test_closures_partials_and_weights_count():
    def closing_over(value):
        return lambda row: row + value

    torch.manual_seed(0)
    values = [
        1,
        1.0,
        "1",
        np.ones(3),
        np.ones(3, int),
        torch.nn.Linear(2, 2),
        torch.nn.Linear(2, 2),
    ]
    loads = [*map(closing_over, values), *(functools.partial(max, value) for value in values)]
    assert len(set(map(fingerprint, loads))) == len(loads)
    assert fingerprint(closing_over(values[-1])) == fingerprint(loads[len(values) - 1])


def test_what_cannot_be_looked_into_is_not_guessed():
    lock = threading.Lock()
    with pytest.raises(Opaque, match="lock"):
        fingerprint(lambda row: lock)


class Unit(np.ndarray):
    pass


def in_unit(name):
    array = np.ones(2).view(Unit)
    array.unit = name
    return array


def confusable():
    """Return values that all differ, in ways that a conversion or a hash easily blurs."""
    noon = pd.to_datetime(["2020-01-01 12:00"], utc=True)
    big = [[2**60 + n, None] for n in (1, 2)]
    columns = [
        *(pd.array(cells, kind) for cells in big for kind in ("Int64", "UInt64", "int64[pyarrow]")),
        *(pd.Categorical(cells) for cells in ([2**60 + 1], [2**60 + 2], ["a"])),
        *(pd.Categorical(["a"], list(names), ordered) for names, ordered in ORDERS),
        *(
            pd.arrays.FloatingArray(np.array([np.nan]), np.array([is_na]))
            for is_na in (True, False)
        ),
        *(pd.array(cells, "Int64") for cells in ([0], [None])),
        *(pd.array(cells, "string") for cells in ([None], ["None"], [""])),
        *(noon.tz_convert(zone).array for zone in ("UTC", "Asia/Tokyo", "Asia/Seoul")),
        *(pd.PeriodIndex([pd.Period(ordinal=5, freq=freq)]).array for freq in "DM"),
        *(pd.arrays.SparseArray([2**60 + n, 0]) for n in (1, 2)),
        *(pd.arrays.IntervalArray.from_breaks([0, 1], closed) for closed in ("left", "right")),
    ]
    return [
        *(pd.DataFrame({"a": column}) for column in columns),
        *(pd.DataFrame({label: [1]}) for label in (0, "0")),
        *(pd.Series([1], [label]) for label in (0, 1)),
        *(np.ma.array([0, 0], mask=mask) for mask in ([0, 1], [1, 0])),
        *(
            np.zeros(shape, kind)
            for shape in (2, (1, 2), (0, 2))
            for kind in ("<i8", ">i8", "M8[s]")
        ),
        *(in_unit(name) for name in ("m", "km")),
        *(torch.eye(2) * n for n in (1, 2)),
        *((torch.eye(2) * n).to_sparse() for n in (1, 2)),
        *(torch.empty(n, device="meta") for n in (1, 2)),
        *(np.frompyfunc(function, 1, 1) for function in (lambda x: x + 1, lambda x: x + 2)),
        *(0, 0.0, -0.0, False, "0", b"0", [0], (0,), {0}, {0: 0}, [[0]], [[], 0], range(1)),
        *([0] * 2000 + [last] for last in (1, True)),
        *("x" * 20_000 + last for last in "ab"),
    ]


ORDERS = [("ab", False), ("ba", False), ("ab", True)]


def test_values_that_differ_have_different_digests():
    first, again = ([*map(fingerprint, confusable())] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(first)


def test_what_lies_under_a_missing_cell_or_between_strides_does_not_count():
    mask = np.array([False, True])
    assert len({fingerprint(pd.arrays.IntegerArray(np.array([1, n]), mask)) for n in (0, 9)}) == 1
    grid = np.arange(12).reshape(3, 4)
    assert fingerprint(grid.T) == fingerprint(grid.T.copy())
    row = (1, [2])
    assert fingerprint([row, row]) == fingerprint([(1, [2]), (1, [2])])


def linked(edges, kind=types.SimpleNamespace):
    nodes = [kind(name=number) for number in range(len(edges))]
    for node, targets in zip(nodes, edges, strict=True):
        node.peers = [nodes[target] for target in targets]
    return nodes


def complete(count):
    return [[other for other in range(count) if other != one] for one in range(count)]


EDGES = st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=4, max_size=4)


@given(EDGES, st.integers(0, 3), st.lists(st.integers(0, 3), max_size=3))
def test_graphs_have_one_digest_exactly_if_they_are_equal(edges, node, targets):
    other = [*edges[:node], targets, *edges[node + 1 :]]
    assert (fingerprint(linked(edges)) == fingerprint(linked(other))) == (edges == other)


class Counted:
    def __init__(self, name):
        self.name = name

    def __reduce_ex__(self, protocol):
        VISITS.append(self.name)
        return types.SimpleNamespace, (), vars(self)


VISITS = []


@pytest.mark.parametrize(
    "edges",
    [
        complete(60),
        [[n + 1] * 2 for n in range(200)] + [[]],
        [[n + 1] for n in range(3000)] + [[0]],
    ],
    ids=["all to all", "diamonds", "a ring"],
)
def test_each_object_is_visited_once(edges):
    VISITS.clear()
    fingerprint(linked(edges, Counted))
    assert sorted(VISITS) == list(range(len(edges)))


def test_the_released_digest_is_kept_and_gives_up_on_what_would_never_end(monkeypatch):
    # As release 9c5761a computed it.
    assert released_fingerprint(linked(complete(6))).startswith("6a85563a0c8347be")
    monkeypatch.setattr("partition._legacy.key1._STEPS", 1000)
    with pytest.raises(Opaque, match="refer to each other"):
        released_fingerprint(linked(complete(12), Counted))
    shared = (1, 2, [3])
    assert released_fingerprint([{"n": n, "shared": shared} for n in range(5000)])


EVERY_PROCESS = """
import dataclasses, datetime, enum, sys, uuid
import pandas as pd, torch
from partition import PackedList, PreloadedDataset, Table, partition
from partition._disk.settings import fingerprint

class Colour(enum.Enum):
    RED, GREEN, BLUE = range(3)
@dataclasses.dataclass(frozen=True, slots=True)
class Tag:
    name: str
class Node:
    pass
nodes = [Node() for _ in range(12)]
for number, node in enumerate(nodes):
    node.number, node.peers = number, set(nodes) - {node}
torch.manual_seed(0)
frame = pd.DataFrame({"a": list("xyz"), "t": pd.date_range("2020", periods=3, tz="Asia/Tokyo")})
frame = frame.assign(c=frame["a"].astype("category"), n=pd.array([1, None, 3], "Int64"))
table, rows = Table("meta.csv"), PreloadedDataset("meta.csv")
packed = PackedList([{"a": 1.5, "b": "text"}, None]), PackedList([set("abcdef")])
sets = [set(Colour), set(map(Tag, "abcdef")), {uuid.UUID(int=n) for n in range(9)}, set(nodes)]
if sys.argv[1] == "used":
    table.take([0]), rows[0], rows.column("a"), list(packed[0]), repr(frame), rows.fold.is_padding
for value in (load, torch.nn.Linear(2, 2), frame, table, rows, *packed, *sets):
    print(fingerprint(lambda row: value))
"""


def test_it_is_the_same_in_every_process_also_after_use(write, tmp_path):
    write("a,b\n1,x\n2,y\n")
    path = write(MODULE + EVERY_PROCESS, "a.py")
    one = run(path, "fresh", cwd=tmp_path, PYTHONHASHSEED="1").split()
    assert len(set(one)) == 11
    assert one == run(path, "used", cwd=tmp_path, PYTHONHASHSEED="2").split()


def test_a_dispatching_function_counts_by_its_cases_and_not_by_its_calls(monkeypatch):
    source = """
import functools
@functools.singledispatch
def size(value):
    return 1
size.register(str, lambda value: len(value))
def load(row):
    return size(row)
"""
    load = module_of(source, monkeypatch).load
    before = fingerprint(load)
    assert load("abc") == 3
    assert fingerprint(load) == before
    for old, new in (("return 1", "return 2"), ("len(value)", "-len(value)"), ("str", "bytes")):
        assert fingerprint(module_of(source.replace(old, new), monkeypatch).load) != before
