"""Whatever a user's sampler's order may follow from, as JSON values.

That is its state_dict, its counters and generators, the indices that it shuffles in place, and the
global generators.
"""

from __future__ import annotations

import base64
import contextlib
import io
import math
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from partition._order.checks import integers
from partition._order.state import Json

_GLOBAL = {"torch": torch.default_generator, "numpy": np.random, "random": random}
_KNOWN = ("torch", "numpy")
_DATA = ("data_source", "dataset")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def parts_of(sampler: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a sampler and those that it wraps."""
    yield path, sampler
    if path.count(".") >= 4:
        return
    for name, held in list(getattr(sampler, "__dict__", {}).items()):
        is_named = "sampler" in name and isinstance(held, Iterable)
        if is_named or "sampler" in type(held).__name__.lower() or isinstance(held, Sampler):
            yield from parts_of(held, f"{path}.{name}")


def with_epochs(sampler: object) -> list[Any]:
    parts = sampler, getattr(sampler, "sampler", None)
    return [part for part in parts if callable(getattr(part, "set_epoch", None))]


def epoch_keeper(sampler: object) -> Any:
    """Return the part of a sampler that keeps its epoch, or None."""
    parts = with_epochs(sampler)
    return next((part for part in parts if type(getattr(part, "epoch", None)) is int), None)


def is_opaque(sampler: object) -> bool:
    """Whether its order may follow from something that `own_state` does not see."""
    parts = [part for _, part in parts_of(sampler)]
    return not any(map(_has_state_dict, parts)) and not all(
        type(part) in (list, tuple, range) or type(part).__module__.split(".")[0] in _KNOWN
        for part in parts
    )


def _has_state_dict(part: object) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def attributes(sampler: object) -> Iterator[tuple[str, object]]:
    """Yield the attributes of a sampler and of those that it wraps, by their paths."""
    for path, part in parts_of(sampler):
        for name, held in getattr(part, "__dict__", {}).items():
            if name not in _DATA:
                yield f"{path}.{name}", held


def own_generators(sampler: object) -> dict[str, object]:
    found = ((key, held) for key, held in attributes(sampler) if isinstance(held, _GENERATORS))
    return {key: held for key, held in found if held is not torch.default_generator}


def generator_states(sampler: object) -> Json:
    return {key: _as_json(state_of(held)) for key, held in own_generators(sampler).items()}


def seeds(sampler: object, first: Json) -> dict[str, int]:
    """Return each generator's seed. For those that do not tell, its first state stands in."""
    generators = {"torch": torch.default_generator} | own_generators(sampler)
    return {
        key: held.initial_seed()
        if isinstance(held, torch.Generator)
        else zlib.crc32(repr(first.get(key)).encode())
        for key, held in generators.items()
    }


def for_any_rank(own: Json) -> Json:
    """Leave out generators and indices, which may have been one rank's own."""
    return {key: held for key, held in own.items() if _is_number(held) or key.endswith("()")}


def _text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _data(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def state_of(generator: Any) -> object:
    """Return the state of any kind of generator, as bytes or JSON values."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    is_pythons = hasattr(generator, "getstate")
    return _plain(generator.getstate() if is_pythons else generator.get_state(legacy=False))


def _as_json(state: object) -> object:
    return _text(state) if isinstance(state, bytes) else state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        data = _data(state) if isinstance(state, str) else state
        generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(state)


def _plain(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _plain(held) for key, held in value.items()}
    if isinstance(value, tuple):
        return [list(member) if isinstance(member, tuple) else member for member in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def global_states() -> Json:
    return {name: state_of(each) for name, each in _GLOBAL.items()}


def drawn_from(before: Json) -> Json:
    """Return, as JSON values, those of the global states that have moved on."""
    now = global_states()
    return {name: _as_json(state) for name, state in before.items() if state != now[name]}


def set_globals(states: Mapping[str, object]) -> None:
    for name, state in states.items():
        set_state(_GLOBAL[name], state)


def as_indices(held: Any) -> bytes | None:
    """Return the bytes of a flat list or array of integers."""
    if type(held) is list and held and isinstance(held[0], int | np.integer):
        with contextlib.suppress(TypeError, OverflowError):
            held = integers(held)
    is_flat = type(held) is np.ndarray and held.ndim == 1 and held.dtype.kind in "iu"
    return held.astype(np.int64).tobytes() if is_flat and held.max(initial=0) < 2**63 else None


def _are_same_indices(one: object, other: object) -> bool:
    if not isinstance(one, bytes) or not isinstance(other, bytes):
        return False
    ours, theirs = (np.sort(np.frombuffer(each, np.int64)) for each in (one, other))
    return np.array_equal(ours, theirs)


def what_moves(first: Json, then: Json, now: Json, has_epochs: bool) -> Json:
    """Return what changes of the state `then`. The rest, such as a rank, is each process's own."""
    found: Json = {}
    for key, held in then.items():
        if first.get(key) == held == now.get(key) or (has_epochs and key.endswith(".epoch")):
            continue
        if not isinstance(held, bytes):
            found[key] = held
        elif _are_same_indices(held, first.get(key)):
            found[key] = {"indices": _text(held)}
    return found


def _reorder(held: Any, text: str) -> None:
    saved = _data(text)
    if not _are_same_indices(saved, as_indices(held)):
        raise ValueError(
            "The state was saved by a sampler that holds other indices than this one. Save a "
            "state on each rank, and build the sampler as before."
        )
    held[:] = np.frombuffer(saved, np.int64).tolist()


def own_state(sampler: object) -> Json:
    """Return JSON values, and bytes for the indices that it holds."""
    found: Json = {}
    for path, part in parts_of(sampler):
        if _has_state_dict(part):
            torch.save(part.state_dict(), stream := io.BytesIO())
            found[f"{path}()"] = base64.b64encode(stream.getvalue()).decode()
    for key, held in attributes(sampler):
        if _is_number(held):
            found[key] = held
        elif (indices := as_indices(held)) is not None:
            found[key] = indices
    return found | generator_states(sampler)


def _is_number(value: object) -> bool:
    return type(value) in (int, bool) or (type(value) is float and math.isfinite(value))


def numbers_changed(sampler: object, before: Json) -> Json:
    """Return its numbers that are no longer as in an earlier `own_state`."""
    numbers = ((key, held) for key, held in attributes(sampler) if _is_number(held))
    return {key: held for key, held in numbers if held != before.get(key)}


def restore(sampler: object, saved: Mapping[str, Any]) -> None:
    for path, part in parts_of(sampler):
        if f"{path}()" in saved:
            stream = io.BytesIO(base64.b64decode(saved[f"{path}()"]))
            part.load_state_dict(torch.load(stream, weights_only=True))
        for key, state in saved.items():
            owner, _, name = key.rpartition(".")
            if owner != path or key.endswith("()"):
                continue
            if _is_number(state):
                setattr(part, name, state)
            elif isinstance(state, dict) and "indices" in state:
                _reorder(getattr(part, name, None), state["indices"])
            else:
                if not isinstance(getattr(part, name, None), _GENERATORS):  # made on first use
                    setattr(part, name, _generator_for(state))
                set_state(getattr(part, name), state)


def _generator_for(state: object) -> object:
    if not isinstance(state, dict):
        return torch.Generator() if isinstance(state, str) else random.Random()
    if "gauss" in state:
        return np.random.RandomState()
    return np.random.Generator(getattr(np.random, state["bit_generator"])())
