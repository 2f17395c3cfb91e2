"""Whether a call gives the same again, and by how much its numbers may be rounded otherwise."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

import torch

from partition._disk.bytecode import codes_in
from partition._disk.modules import is_installed
from partition._memo.rigging import EXTREMES, Extreme, Randomness, count_unseeded, rigged, state_of
from partition._memo.sameness import OF_HALVES, PLAIN, SAME_CALL, Snapshot, difference, snapshot
from partition._system.generators import GeneratorStates, generators_kept

_GLOBALS = len(GeneratorStates._fields)
_SEED = 0x5D1C_93A7  # of the repeats, which must not be the user's
_MOST_OBJECTS = 20_000
_SECONDS_OF_REPEATS, _MOST_REPEATS = 1.0, 64
_UNSEEN_DRAWS = [{"torch", "Generator", "seed"}, {"cv2", "randu"}, {"cv2", "randShuffle"}]
_NARROW_NAMES = frozenset({"half", "float16", "bfloat16", "autocast"})
_ENGINES = ("onnxruntime", "jax", "tensorflow", "keras", "openvino", "tensorrt", "ctranslate2")


class Repeater:
    """Repeats calls of some functions, under other seeds, and puts the global generators back.

    >>> Repeater().difference(lambda: {"x": 1, "flipped": random.random() < 0.0001})
    "sample['flipped']"
    """

    def __init__(self, *functions: object) -> None:
        self.reached = list(reachable(functions))
        self.moved: dict[int, object] = {}  # where the last call left the generators that it used
        self._functions = functions
        self._own = [each for each in self.reached if isinstance(each, Randomness)]
        if any(map(_may_draw_unseen, self.reached)):
            self._own.append(random.SystemRandom())  # whose state never repeats
        self._runs = 0
        self.first_drawn: set[int] = set()  # the global generators that only the first call used

    def states(self) -> list[object]:
        """Return the states of the global generators, of new ones, and of those that are held."""
        return [*GeneratorStates.now(), count_unseeded(), *map(state_of, self._own)]

    def run(self, call: Callable[[], object], extreme: Extreme | None = None) -> Snapshot:
        used = [each for number, each in enumerate(self._own, _GLOBALS + 1) if number in self.moved]
        rigging = contextlib.nullcontext() if extreme is None else rigged(extreme, used)
        # The first call may set something up for good, and so draws what it would have drawn.
        with generators_kept(_SEED + self._runs if self._runs else None), rigging:
            before = self.states()
            result = snapshot(call())
            pairs = enumerate(zip(before, self.states(), strict=True))
            self.moved = {number: end for number, (start, end) in pairs if start != end}
        if not self._runs:
            self.first_drawn = self.moved.keys() & range(_GLOBALS)
            made = (each for each in reachable(self._functions) if isinstance(each, Randomness))
            self._own += [each for each in made if id(each) not in map(id, self._own)]
        elif self._runs == 1:
            self.first_drawn -= self.moved.keys()
        self._runs += 1
        return result

    def difference(self, call: Callable[[], object], first: Snapshot | None = None) -> str | None:
        """Return the field in which a further call differs from the first, or None.

        One further call is made, and more if it draws from a generator that it has not seeded:
        an augmentation may strike only now and then.
        """
        first = self.run(call) if first is None else first
        deadline = time.monotonic() + _SECONDS_OF_REPEATS
        for extreme in [None, *EXTREMES, *[None] * _MOST_REPEATS]:
            earlier = self.moved
            again = self.run(call, extreme)
            draws = bool(self.moved) and (self.moved != earlier or extreme is not None)
            if path := difference(first, again, 0.0 if draws else SAME_CALL):
                return path
            if not draws or time.monotonic() > deadline:
                break
        return None

    def rounding(self, usual: float) -> float:
        """Return `usual`, unless the functions may work in fewer bits than their results have."""
        reached = reachable(self._functions)  # anew, since they may have loaded a model
        return OF_HALVES if _is_torch_narrow() or any(map(_may_be_narrow, reached)) else usual


def _may_draw_unseen(function: object) -> bool:
    """Whether it names a generator in compiled code, whose state cannot be looked at."""
    if not is_users(function):
        return False
    names = {name for code in codes_in(function.__code__) for name in code.co_names}
    return any(each <= names for each in _UNSEEN_DRAWS)


def _is_torch_narrow() -> bool:
    try:
        return torch.is_autocast_enabled("cpu") or torch.get_float32_matmul_precision() == "medium"
    except RuntimeError:  # a precision has been set for some backend
        return True


def _may_be_narrow(value: Any) -> bool:
    """Say whether it points to 16 bits or fewer, as a GPU's convolutions and other engines use."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        is_quantized = "quantized" in kind.__module__
        return is_quantized or any(map(_may_be_narrow, value.parameters()))
    if issubclass(kind, torch.Tensor):
        return not value.is_cpu or _may_be_narrow(value.dtype)
    if kind is torch.dtype:
        return bool(value.is_floating_point and value.itemsize < 4)
    if kind is FunctionType:
        names = (name for code in codes_in(value.__code__) for name in code.co_names)
        return is_users(value) and not _NARROW_NAMES.isdisjoint(names)
    return str(value.__name__ if kind is ModuleType else kind.__module__).startswith(_ENGINES)


def reachable(roots: Iterable[object]) -> Iterator[object]:
    """Yield the objects nearest to some functions: what they hold, and the globals they name."""
    waiting = deque(roots)
    seen: dict[int, object] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.popleft()
        if type(value) not in PLAIN and id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting.extend(_held_by(value))


def is_users(function: object) -> TypeGuard[FunctionType]:
    return type(function) is FunctionType and not is_installed(function.__globals__)


def users_memos(roots: Iterable[object]) -> list[Any]:
    """Return the user's functions under `functools.cache`, whose reads may be long past."""
    memos: list[Any] = [each for each in reachable(roots) if hasattr(type(each), "cache_info")]
    return [memo for memo in memos if is_users(getattr(memo, "__wrapped__", None))]


def _held_by(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind is FunctionType:
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if not is_users(value):
            return held
        names = [name for code in codes_in(value.__code__) for name in code.co_names]
        named = [value.__globals__.get(name) for name in names]
        modules = [vars(each) for each in named if type(each) is ModuleType]
        return [*held, *named, *(scope.get(name) for scope in modules for name in names)]
    if issubclass(kind, type):
        scope = getattr(sys.modules.get(value.__module__), "__dict__", {})
        return [] if is_installed(scope) else [*vars(value).values(), *value.__bases__]
    is_data = issubclass(kind, list | tuple | dict | set | deque) and len(value) > 256
    return [] if is_data or issubclass(kind, ModuleType) else gc.get_referents(value)
