import functools
import sys
import threading
import types

import numpy as np
import pytest
import torch

from partition._cache.fingerprint import Opaque, fingerprint
from support.programs import run

MODULE = """
import functools, pathlib, re
import numpy as np
SIZE = 32
NAMES = {"a", "b", "c", "d"}
def helper(x):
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


def test_it_is_the_same_in_every_process(write):
    code = (
        "import torch\nfrom partition._cache.fingerprint import fingerprint\ntorch.manual_seed(0)\n"
    )
    path = write(MODULE + code + "print(fingerprint([load, torch.nn.Linear(2, 2)]))", "a.py")
    assert run(path, PYTHONHASHSEED="1") == run(path, PYTHONHASHSEED="2")
