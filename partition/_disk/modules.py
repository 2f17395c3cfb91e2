"""The modules that a cache entry depends on: the user's by code, and libraries as installed."""

from __future__ import annotations

import functools
import glob
import hashlib
import importlib.util
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder, SourceFileLoader
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from partition._disk.bytecode import code_digest, codes_in, imports_in

_SITES = ("site-packages", "dist-packages")
_STANDARD = tuple(os.path.join(sysconfig.get_path(key), "") for key in ("stdlib", "platstdlib"))
_FEW = 300  # source files, which can be read at every start


class Library(NamedTuple):
    name: str
    digest: str
    distribution: Path | None = None  # its .dist-info folder


PYTHON = Library("", "")


def is_installed(scope: Mapping[str, object]) -> bool:
    """Say quickly whether the module of these globals is a library's or ours, by its place."""
    name, place = str(scope.get("__name__")), str(scope.get("__file__"))
    is_standard = name in sys.builtin_module_names or place.startswith(_STANDARD)
    return is_standard or name.partition(".")[0] == "partition" or "-packages" in place


def library_of(module: str, path: str) -> Library | None:
    """Return the library that a module's file belongs to, or None if it is the user's own."""
    parts = Path(os.path.abspath(path)).parts
    depth = max((at + 1 for at, part in enumerate(parts) if part in _SITES), default=0)
    is_in_site = bool(depth)
    if not is_in_site:
        if path.startswith(_STANDARD):
            return PYTHON
        # `pip install --target` fills a folder of any name.
        depth = max(1, len(parts) - 1 - module.count(".") - parts[-1].startswith("__init__."))
    site, end = Path(*parts[:depth]), depth + 1
    while end < len(parts) and not os.path.exists(Path(*parts[:end], "__init__.py")):
        end += 1  # a namespace, which several distributions share
    if not os.path.isdir(site):
        return None
    return _library(site, "/".join(parts[depth:end]), is_in_site, site.stat().st_mtime_ns)


@functools.lru_cache(1024)
def _library(site: Path, name: str, is_in_site: bool, installed_at: int) -> Library | None:
    """`installed_at` only makes the answer expire when something is installed."""
    distribution, lines = _record(site, name)
    if distribution is None and not is_in_site:
        return None
    sources = list(islice(_files(site / name, (".py",)), _FEW + 1))
    is_small = len(sources) <= _FEW
    if is_small and (distribution is None or _is_from_source(distribution)):
        return None
    digest = hashlib.sha256(b"\n".join(sorted(lines)))
    if is_small or distribution is None:
        for path in sorted(sources if lines else _files(site / name, (".py", ".so"))):
            below = path.removeprefix(os.path.join(site, ""))
            digest.update(os.fsencode(below) + file_digest(path).encode())
    return Library(name, digest.hexdigest(), distribution)


def _record(site: Path, name: str) -> tuple[Path | None, list[bytes]]:
    """Return the distribution that installed a package, and its lines of file names and hashes."""
    starts = (os.fsencode(f"{name}/"), os.fsencode(f"{name},"))
    likely = f"{name.lower()}-"
    found = sorted(glob.glob("*.dist-info", root_dir=site))
    for distribution in sorted(found, key=lambda each: not each.lower().startswith(likely)):
        record = _bytes(os.path.join(site, distribution, "RECORD"))
        if any(start in record for start in starts):
            lines = [each for each in record.splitlines() if each.startswith(starts)]
            if lines := [each for each in lines if b".pyc," not in each]:
                return site / distribution, lines
    return None, []


def _is_from_source(distribution: Path) -> bool:
    # conda's packages remember the folder that they were built in.
    is_conda = _bytes(distribution / "INSTALLER").strip() == b"conda"
    return (distribution / "direct_url.json").exists() and not is_conda


def _files(package: Path, suffixes: tuple[str, ...]) -> Iterator[str]:
    if package.is_file():
        yield str(package)
    for folder, inner, names in os.walk(package):
        inner[:] = [each for each in inner if each != "__pycache__"]
        yield from (os.path.join(folder, each) for each in names if each.endswith(suffixes))


def _bytes(path: str | Path) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def file_digest(path: str) -> str:
    """Return a digest of a file, or of the zip archive that it is imported from."""
    if not os.path.exists(path):
        path = str(next(filter(os.path.exists, Path(path).parents)))
    return hashlib.sha256(_bytes(path)).hexdigest()


SCRIPT = "__main__"


@dataclass(frozen=True)
class Module:
    """A module that need not have been imported."""

    name: str
    path: str | None = None
    folders: tuple[str, ...] = ()  # of its submodules
    scope: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, scope: Mapping[str, Any]) -> Module:
        """Return the module that has these globals."""
        name, path = str(scope.get("__name__")), scope.get("__file__")
        name = SCRIPT if name == "__mp_main__" else name  # as a spawned process calls it
        try:
            folders = tuple(scope.get("__path__") or ())
        except KeyError:  # a namespace whose parent is no longer imported
            folders = ()
        return cls(name, path if isinstance(path, str) else None, folders, scope)

    @classmethod
    def named(cls, name: str) -> Module | None:
        """Find a module as `import` would, without running anything."""
        if hasattr(loaded := sys.modules.get(name), "__dict__"):
            return cls.of(vars(loaded))
        package, _, last = name.rpartition(".")
        if package:
            parent = cls.named(package)
            spec = PathFinder.find_spec(last, parent.folders) if parent and parent.folders else None
        else:
            spec = importlib.util.find_spec(name) if name else None
        if spec is None:
            return None
        folders = tuple(spec.submodule_search_locations or ())
        return cls(name, spec.origin if spec.has_location else None, folders)

    def code(self) -> CodeType | None:
        """Return what Python would run for it now, if it has a source that compiles."""
        if self.path is None or not self.path.endswith(".py"):
            return None
        try:
            if self.name == SCRIPT:
                return compile(Path(self.path).read_bytes(), self.path, "exec", dont_inherit=True)
            return SourceFileLoader(self.name, self.path).get_code(self.name)
        except (OSError, SyntaxError, ValueError):
            return None

    def digest(self, code: CodeType | None) -> str:
        if code is None:
            return "" if self.path is None else file_digest(self.path)
        # A file that was edited after its import does not describe the functions that run.
        running = {each for each in _functions(self.scope) if each.co_filename == self.path}
        if running := running.difference(codes_in(code)):
            older = set(map(code_digest, running)).difference(map(code_digest, codes_in(code)))
        else:
            older = set()
        return hashlib.sha256("".join([code_digest(code), *sorted(older)]).encode()).hexdigest()


def _functions(scope: Mapping[str, object]) -> Iterator[CodeType]:
    for value in list(scope.values()):
        for member in vars(value).values() if issubclass(type(value), type) else [value]:
            if type(member) is FunctionType:
                yield member.__code__


class Watch:
    """Collects modules. Their files are read only when `digests` is called."""

    def __init__(self) -> None:
        self.libraries: set[Library] = set()  # that `digests` has come upon
        self._libraries: dict[Module, Library | None] = {}
        self._added: dict[Module, bool] = {}  # and whether what it imports counts too

    def library(self, module: Module) -> Library | None:
        """Return None for a module of the user's own."""
        if module not in self._libraries:
            self._libraries[module] = self._classify(module)
        return self._libraries[module]

    def _classify(self, module: Module) -> Library | None:
        top = module.name.partition(".")[0]
        if module.name == SCRIPT:
            return None
        if top == "partition":  # an entry outlives the release that wrote it
            return PYTHON
        if module.path is not None:
            return library_of(module.name, module.path)
        if top in sys.stdlib_module_names and not module.folders:
            return PYTHON
        package = Module.named(top) if top != module.name and top in sys.modules else None
        return self.library(package) if package and package.name == top else None

    def add(self, module: Module, *, with_imports: bool = True) -> None:
        self._added[module] = with_imports or self._added.get(module, False)

    def add_with_submodules(self, module: Module) -> None:
        self.add(module)
        if self.library(module) is None:
            for found in pkgutil.iter_modules(module.folders, f"{module.name}."):
                if submodule := Module.named(found.name):
                    self.add(submodule)

    def digests(self) -> dict[str, str]:
        """Return a digest for each library and for each of the user's modules."""
        found: set[tuple[str, str]] = set()
        waiting, seen = list(self._added.items()), set[tuple[Module, bool]]()
        while waiting:
            module, with_imports = item = waiting.pop()
            if item in seen or (library := self.library(module)) is PYTHON:
                continue
            seen.add(item)
            if library is not None:
                self.libraries.add(library)
                found.add((f"installed {library.name}", library.digest))
                if module.path and module.path.endswith(".py"):
                    found.add((module.name, file_digest(module.path)))
                continue
            code = module.code()
            if module.path is not None:
                found.add((module.name, module.digest(code)))
            if parent := Module.named(module.name.rpartition(".")[0]):
                waiting.append((parent, False))
            if code is not None and with_imports:
                waiting += _imported(module, code)
        digests: dict[str, str] = {}
        for name, digest in sorted(found):  # files that were run by path can share a name
            digests[name] = digests.get(name, "") + digest[:32]
        return digests

    def own_among(self, names: set[str]) -> dict[str, list[str]]:
        """Return the path and the digest of those imported modules that are the user's."""
        modules = filter(None, map(Module.named, sorted(names)))
        return {
            module.name: [os.path.abspath(module.path), module.digest(module.code())]
            for module in modules
            if module.path and module.name != SCRIPT and self.library(module) is None
        }


def _imported(module: Module, code: CodeType) -> Iterator[tuple[Module, bool]]:
    package = module.name if module.folders else module.name.rpartition(".")[0]
    for name, taken in imports_in(code, module.scope.get("__package__") or package):
        if (target := Module.named(name)) is None:
            continue
        submodules = [Module.named(f"{name}.{each}") for each in taken if target.folders]
        yield from ((each, True) for each in submodules if each)
        # `from package import module` uses nothing else that the package imports.
        yield target, not (submodules and all(submodules))


def digest_now(name: str, path: str) -> str:
    """Return the digest of a module that lay at `path`. `load` may be what puts it on the path."""
    module = Module.named(name) or Module(name, path)
    return module.digest(module.code())
