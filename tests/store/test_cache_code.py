"""Edits to code. Each program runs in a new process, and its `@` stands for what is edited."""

import importlib
import os
import shutil
import sys
import warnings
import zipfile

import pytest

from partition import PreloadedDataset
from support.ranks import in_process

K, F = {"config.py": "K = @"}, "def f(x): return x * @"
PACKAGE = {"pk/__init__.py": "", "pk/h.py": F}
SITE = "lib/site-packages"
INSTALLED = {
    f"{SITE}/mine/__init__.py": "__version__ = '1'\nfrom .a import load",
    f"{SITE}/mine/a.py": "from mine import h\ndef load(r): return h.f(r)",
    f"{SITE}/mine/h.py": F,
}
RECORD = {f"{SITE}/my_project-1.dist-info/RECORD": "mine/__init__.py,sha256=x,1\n"}
LARGE = {f"{SITE}/mine/m{number}.py": "" for number in range(301)}
MODEL = "import pydantic\nclass A(pydantic.BaseModel):\n k: int = @\nload = lambda r: r * A().k"

# Each `load` gives `row * @`.
RELEVANT = {
    "a module passed on": (
        "import config\ng = lambda r, c: r * c.K\nload = lambda r: g(r, config)",
        K,
    ),
    "a module as a default": ("import config\ndef load(r, c=config): return r * c.K", K),
    "a module on self": (
        "import config\nclass A:\n def m(s, r): return r * s.c.K\na = A();a.c = config;load = a.m",
        K,
    ),
    "getattr with a computed name": (
        "import h\nload = lambda r: getattr(h, chr(102))(r)",
        {"h.py": F},
    ),
    "what that module imports": (
        "import h\nload = lambda r: getattr(h, chr(102))(r)",
        {"h.py": "def f(r):\n from pk.h import f\n return f(r)", **PACKAGE},
    ),
    "a submodule by getattr": (
        "import pk.h\nload = lambda r: getattr(pk, chr(104)).f(r)",
        PACKAGE,
    ),
    "a late import": ("def load(r):\n from pk import h\n return h.f(r)", PACKAGE),
    "a late import from a namespace": (
        "def load(r):\n import n.s.h\n return n.s.h.f(r)",
        {"n/s/h.py": F},
    ),
    "a late relative import": (
        "from pk.a import load",
        {"pk/a.py": "def load(r):\n from . import h\n return h.f(r)", **PACKAGE},
    ),
    "import_module of a package's member": (
        "import importlib\nload = lambda r: importlib.import_module('pk.' + chr(104)).f(r)",
        PACKAGE,
    ),
    "import_module of what is imported": (
        "import importlib, h\nload = lambda r: importlib.import_module(chr(104)).f(r)",
        {"h.py": F},
    ),
    "an import by a library": (
        "import pydoc\nload = lambda r: pydoc.locate('h.f')(r)",
        {"h.py": F},
    ),
    "globals()": ("from h import f\nload = lambda r: globals()[chr(102)](r)", {"h.py": F}),
    "a standard module's name": ("import wave\nload = lambda r: wave.f(r)", {"wave.py": F}),
    "a zip archive": ("import h\nload = lambda r: getattr(h, chr(102))(r)", {"code.zip": F}),
    "a pydantic default": (MODEL, {}),
    "a default in an annotated class": ("class A:\n k: int = @\nload = lambda r: r * A().k", {}),
    "the type of a field": (
        "import dataclasses\n@dataclasses.dataclass\nclass A:\n k: (bool, int)[GIVEN - 1]\n"
        "load = lambda r: r * dataclasses.fields(A)[0].type(2)",
        {},
    ),
    "a variable set by the script": (
        "import os\nos.environ['K'] = '@'\nload = lambda r: r * int(os.environ['K'])",
        {},
    ),
    "an argument": (
        "import argparse\nargs = argparse.Namespace(k=GIVEN)\nload = lambda r: r * args.k",
        {},
    ),
    "an argument kept in a module": (
        "import config\nconfig.K = GIVEN\ndef load(r, c=config, n='K'): return r * getattr(c, n)",
        {"config.py": "K = 0"},
    ),
    "a module's value by a computed name": (
        "import config\nconfig.K = GIVEN\nload = lambda r: r * getattr(config, chr(75))",
        {"config.py": "K = 0"},
    ),
    "a value in a module that is imported by its name": (
        "import importlib, config\nconfig.K = GIVEN\n"
        "load = lambda r: r * importlib.import_module('conf' + chr(105) + 'g').K",
        {"config.py": "K = 0"},
    ),
    "a global by a computed name": ("K = GIVEN\nload = lambda r: r * globals()[chr(75)]", {}),
    "an attribute of the script": (
        "import sys\nload = lambda r: r * getattr(sys.modules[__name__], 'GIVE' + chr(78))",
        {},
    ),
    "sys.argv": ("import sys\nsys.argv[1:] = [GIVEN]\nload = lambda r: r * sys.argv[1]", {}),
    "arguments that load parses": (
        "import argparse, sys\nsys.argv[1:] = [str(GIVEN)]\ndef load(r):\n"
        " p = argparse.ArgumentParser()\n p.add_argument('k')\n return r * int(p.parse_args().k)",
        {},
    ),
    "a library's attribute": (
        "import tempfile\ntempfile.TMP_MAX = GIVEN\nload = lambda r: r * tempfile.TMP_MAX",
        {},
    ),
    "torch's default dtype": (
        "import torch\ntorch.set_default_dtype([torch.float32, torch.float64][GIVEN - 1])\n"
        "load = lambda r: r * torch.ones(1).itemsize // 4",
        {},
    ),
    "a copy in site-packages": ("from mine import load", INSTALLED),
    "an edit to an installed package": ("from mine import load", INSTALLED | RECORD),
    "a new release of a large library": (
        "from mine import load",
        INSTALLED | LARGE | dict.fromkeys(RECORD, "mine/h.py,sha256=@,1\n"),
    ),
    "what a package installed from source imports": (
        "from mine import load",
        INSTALLED
        | RECORD
        | {f"{SITE}/my_project-1.dist-info/direct_url.json": "{}", f"{SITE}/other.py": F}
        | {f"{SITE}/mine/h.py": "import other\nf = lambda r: getattr(other, chr(102))(r)"},
    ),
}

READER = {"readers.py": "def load(r): return r"}
# Each `load` gives `row`.
IRRELEVANT = {
    "the script, if load is elsewhere": ("from readers import load\nlr = @", READER),
    "a module that only the script imports": ("import model\nload = lambda r: r", {"model.py": F}),
    "the rest of a package": (
        "from pk.readers import load",
        {"pk/__init__.py": "from . import h", "pk/h.py": F, "pk/readers.py": READER["readers.py"]},
    ),
    "the command line": (
        "import sys\nsys.argv[1:] = [GIVEN]\nload = lambda r: min(r, sys.maxsize)",
        {},
    ),
    "a switch of a library that load does not use": (
        "import torch\ntorch.set_default_dtype([torch.float32, torch.float64][GIVEN - 1])\n"
        "load = lambda r: r",
        {},
    ),
    "a global beside an eval of the row": ("lr = GIVEN\nload = lambda r: eval(str(r))", {}),
    "a comment": ("import h\nload = h.load # @", {"h.py": "# @\n" + READER["readers.py"]}),
    "another argument": (
        "import argparse\nargs = argparse.Namespace(k=1, lr=GIVEN)\nload = lambda r: r * args.k",
        {},
    ),
    "another key or field": (
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n data: dict\n lr: int\n"
        "def of(c): return lambda r: r * c.data['k']\nload = of(C({'k': 1, 'n': GIVEN}, GIVEN))",
        {},
    ),
    "another value in a module": (
        "import config\nconfig.LR = GIVEN\ndef load(r, c=config): return r * c.K",
        {"config.py": "K = 1"},
    ),
    "what happens to be imported": (
        "if GIVEN == 2: import pk.h, pk.g, wave\ndef load(r):\n from pk import h\n return h.f(r)",
        {
            "pk/__init__.py": "",
            "pk/h.py": "def f(r):\n from . import g\n import wave\n return r * g.K",
            "pk/g.py": "K = 1",
        },
    ),
    "a name that only an annotation uses": (
        "class M:\n k = GIVEN\nclass A:\n k: int = 1\n m: M\nload = lambda r: r * A().k",
        {},
    ),
    "a pydantic model": (MODEL.replace("@", "1"), {}),
}


def lay_out(folder, script, files, value):
    for name, text in {"train.py": script, **files}.items():
        path = folder / name
        text = text.replace("@data", "\0").replace("@", str(value)).replace("\0", "@data")
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".zip"):
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr(zipfile.ZipInfo("h.py"), text)
        else:
            path.write_text(text)


def enter(folder):
    sys.dont_write_bytecode = True  # Python itself misses an edit within the same second
    sys.path[:0] = map(str, (folder, folder / SITE, folder / "code.zip"))
    sys.modules.pop("wave", None)


def train(rank, folder, given=1, options=None):
    """Return the samples, the number of entries, and the warnings."""
    enter(folder)
    script = type(sys)("__main__")
    vars(script).update(__file__=str(folder / "train.py"), GIVEN=given)
    sys.modules["__main__"] = script
    exec(compile((folder / "train.py").read_text(), script.__file__, "exec"), vars(script))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for _ in range(2):
            data = PreloadedDataset(range(3), script.load, cache=folder / "c", **(options or {}))
    said = [str(each.message) for each in caught if each.category is UserWarning]
    return sorted(data), len(os.listdir(folder / "c")), said


def runs(folder, script, files, values, **options):
    if "pydantic" in script:
        pytest.importorskip("pydantic")
    for value in values:
        lay_out(folder, script, files, value)
        yield in_process(train, folder, value, options)


@pytest.mark.parametrize("case", RELEVANT)
def test_an_edit_that_changes_the_samples_rebuilds_them_and_undoing_it_does_not(tmp_path, case):
    found = [run[:2] for run in runs(tmp_path, *RELEVANT[case], (1, 2, 1))]
    assert found == [([0, 1, 2], 1), ([0, 2, 4], 2), ([0, 1, 2], 2)]


@pytest.mark.parametrize("case", IRRELEVANT)
def test_a_change_that_load_cannot_see_keeps_the_entry(tmp_path, case):
    assert list(runs(tmp_path, *IRRELEVANT[case], (1, 2))) == [([0, 1, 2], 1, [])] * 2


def test_an_edit_to_the_script_that_defines_load_says_how_to_avoid_the_rebuild(tmp_path):
    _, (samples, entries, (said,)) = runs(tmp_path, "lr = @\nload = lambda r: r", {}, (1, 2))
    assert (samples, entries) == ([0, 1, 2], 2)
    assert "module of its own, or pass cache_key=" in said


def test_a_new_release_of_what_a_library_depends_on_rebuilds_the_entry(tmp_path):
    library = {
        f"{SITE}/mine/__init__.py": "def load(r):\n import other\n return r * other.K",
        f"{SITE}/my_project-1.dist-info/METADATA": "Requires-Dist: Other.Project (>=1)\n",
        f"{SITE}/other.py": "K = @",
    }
    for version in (1, 2):
        release = f"{SITE}/other_project-{version}.dist-info"
        files = library | RECORD | {f"{release}/RECORD": "other.py,sha256=@,1\n"}
        lay_out(tmp_path, "from mine import load", files, version)
        assert in_process(train, tmp_path) == ([0, version, 2 * version], version, [])
        shutil.rmtree(tmp_path / release)


def test_a_cache_key_stands_for_all_code(tmp_path):
    program = "import h\nlr = @\nload = lambda r: h.f(r)", {"h.py": F}
    assert list(runs(tmp_path, *program, (1, 2), cache_key="v1")) == [([0, 1, 2], 1, [])] * 2


def edited_after_import(rank, folder):
    enter(folder)
    load = importlib.import_module("train").load
    lay_out(folder, *LATE, 2)
    return sorted(PreloadedDataset(range(3), load, cache=folder / "c"))


LATE = "import h\nload = lambda r: getattr(h, chr(102))(r)", {"h.py": F}


def test_samples_of_code_that_was_edited_after_its_import_do_not_pass_for_the_new_code(tmp_path):
    lay_out(tmp_path, *LATE, 1)
    assert [in_process(edited_after_import, tmp_path) for _ in range(2)] == [[0, 1, 2], [0, 2, 4]]
