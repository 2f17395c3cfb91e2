"""What decides a function's results though it neither holds nor spells it.

An entry's name may never change, so these go into its evidence.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from partition._disk.fingerprint import Walk, is_plain_setting
from partition._disk.graph import Opaque
from partition._disk.modules import SCRIPT, Module, Watch, is_installed

_ARGUMENT_READERS = {"argv", "parse_args", "parse_known_args", "parse_intermixed_args"}
_COMPUTERS = {"getattr", "attrgetter", "vars", "__dict__", "getmembers"}  # of an attribute's name
_DEVICES = ("cpu", "cuda")
_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(.*)", re.MULTILINE)


def _attribute(module: str, name: str, default: object) -> Callable[[], object]:
    """A module that has not been imported yet has its defaults."""
    return lambda: getattr(sys.modules.get(module), name, default)


# By the library whose results they change.
_SWITCHES: dict[tuple[str, str], Callable[[], object]] = {
    ("torch", "default dtype"): torch.get_default_dtype,
    ("torch", "autocast"): lambda: [
        torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in _DEVICES
    ],
    ("pillow", "LOAD_TRUNCATED_IMAGES"): _attribute(
        "PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", False
    ),
    ("torchvision", "image backend"): _attribute("torchvision", "_image_backend", "PIL"),
    ("torchvision", "video backend"): _attribute("torchvision", "_video_backend", "pyav"),
}


def switches() -> str:
    """Return how the libraries' switches stand."""
    return repr([read() for read in _SWITCHES.values()])


def settings_of(walks: Iterable[Walk], watch: Watch) -> dict[str, str]:
    """Return a digest of each, once `watch` has given its digests. It may raise Opaque."""
    found = {name: digest for walk in walks for name, digest in _values(walk).items()}
    releases = _releases(watch)
    for (library, name), read in _SWITCHES.items():
        if library in releases:
            found[f"{library}'s {name}"] = repr(read())
    return found | {f"the version of {name}": version for name, version in releases.items()}


def fingerprint(value: object, *, with_modules: bool = False) -> str:
    """Return a digest that is the same in every process, or raise Opaque.

    `with_modules`, it also changes with the files of the modules and libraries that are reached.

    >>> fingerprint(lambda x: x + 1) == fingerprint(lambda x: x + 2)
    False
    """
    watch = Watch()
    walk = Walk(watch)
    facts: list[object] = [walk.whole_digest(value), _values(walk)]
    if with_modules:
        facts += [watch.digests(), _releases(watch)]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _values(walk: Walk) -> dict[str, str]:
    values = dict(walk.spelled)
    if walk.words & _ARGUMENT_READERS:
        values["sys.argv"] = sys.argv
    if walk.may_reach_any_module:
        for loaded in list(sys.modules.values()):
            scope = getattr(loaded, "__dict__", {})
            is_own = scope.get("__file__") and not is_installed(scope)
            if is_own and (module := Module.of(scope)).name != SCRIPT:
                values |= {name: each for name, each in _globals(module) if is_plain_setting(each)}
    may_compute = walk.words & _COMPUTERS
    for module in [*walk.searched, *(walk.held.values() if may_compute else ())]:
        values.update(_globals(module, with_submodules=True))
    return {name: _digest(name, values[name]) for name in sorted(values)}


def _globals(module: Module, with_submodules: bool = False) -> Iterator[tuple[str, Any]]:
    for name, value in list(module.scope.items()):
        whole = f"{module.name}.{name}"
        if type(value) is ModuleType:
            if with_submodules and value.__name__ == whole:
                yield from _globals(Module.of(vars(value)), with_submodules)
        elif not name.startswith("__"):
            yield whole, value


def _digest(name: str, value: object) -> str:
    try:
        return Walk(Watch()).whole_digest(value)[:32]
    except Opaque as reason:
        raise Opaque(f"{reason} in {name}, which a computed name may reach") from None


def _releases(watch: Watch) -> dict[str, str]:
    """Return the versions of the libraries that are reached, and of those that they depend on."""
    waiting = sorted((each.distribution, True) for each in watch.libraries if each.distribution)
    sites = [*sorted({str(path.parent) for path, _ in waiting}), *sys.path]
    installed: dict[str, Path] = {}
    for site in reversed(sites) if waiting else ():
        if os.path.isdir(site):
            installed |= _installed(site, os.stat(site).st_mtime_ns)
    found: dict[str, str] = {}
    for path, is_reached in waiting:
        name, _, version = path.stem.partition("-")
        if is_reached or _canonical(name) not in found:
            found[_canonical(name)] = version
            # The optional ones of what is only depended on would lead to all that is installed.
            needs = [need for need, is_extra in _needs(path) if is_reached or not is_extra]
            waiting += [(installed[need], False) for need in needs if need in installed]
    found.pop("torch_partition", None)  # an entry outlives the release that wrote it
    return dict(sorted(found.items()))


@functools.lru_cache(64)
def _installed(site: str, changed: int) -> dict[str, Path]:
    """`changed` only makes the answer expire when something is installed."""
    return {
        _canonical(path.name.partition("-")[0]): path for path in Path(site).glob("*.dist-info")
    }


@functools.lru_cache(1024)
def _needs(distribution: Path) -> list[tuple[str, bool]]:
    """Return the names that it requires, each with whether that is optional."""
    try:
        text = (distribution / "METADATA").read_text("utf-8", "replace")
    except OSError:
        return []
    return [(_canonical(name), "extra" in rest) for name, rest in _REQUIREMENT.findall(text)]


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
