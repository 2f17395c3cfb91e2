"""Whatever a user's sampler's order may follow from, as JSON values.

That is its state_dict, its counters and generators, the indices that it shuffles in place, and the
global generators.
"""

from __future__ import annotations

import base64
import contextlib
import io
import random
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

_GLOBAL = {"torch": torch.default_generator, "numpy": np.random, "random": random}
_DATA = ("data_source", "dataset")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Variable(NamedTuple):
    """Something in a sampler that a pass may change."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], None]


def parts_of(sampler: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a sampler and those that it wraps."""
    yield path, sampler
    for name, held in list(getattr(sampler, "__dict__", {}).items()) if path.count(".") < 4 else ():
        if "sampler" in type(held).__name__.lower() or isinstance(held, torch.utils.data.Sampler):
            yield from parts_of(held, f"{path}.{name}")


def _attributes(sampler: Any) -> Iterator[tuple[Any, str, Any]]:
    for _, part in parts_of(sampler):
        for name, held in getattr(part, "__dict__", {}).items():
            yield part, name, held


def _is_own_generator(held: Any) -> bool:
    return isinstance(held, _GENERATORS) and held is not torch.default_generator


def variables(sampler: Any) -> list[Variable]:
    """Return its numbers and generators, each once."""
    found: dict[Any, Variable] = {}
    for part, name, held in _attributes(sampler):
        label = f"{type(part).__name__}.{name}"
        if type(held) in (int, float, bool) and held == held:
            ways = partial(vars(part).get, name), partial(vars(part).__setitem__, name)
            found[id(part), name] = Variable(label, *ways)
        elif isinstance(held, torch.Generator) and _is_own_generator(held):
            found[id(held)] = Variable(label, partial(_bytes_of, held), partial(_set_bytes, held))
        elif _is_own_generator(held):
            found[id(held)] = Variable(label, partial(_get, held), partial(_set, held))
    return list(found.values())


def orderings(sampler: Any) -> list[Variable]:
    """Return the indices that it may shuffle in place."""
    return [
        Variable(name, partial(_as_indices, held), partial(_set_indices, held))
        for _, name, held in _attributes(sampler)
        if name not in _DATA and _as_indices(held) is not None
    ]


def iterators(sampler: Any) -> list[Iterator[Any]]:
    """Return the iterators in it that cannot start again."""
    return [
        held
        for held in (sampler, *(held for _, _, held in _attributes(sampler)))
        if isinstance(held, Iterator) and type(held).__module__ in ("builtins", "itertools")
    ]


def seeds(sampler: Any) -> dict[str, int]:
    found = {"torch": torch.initial_seed()}
    for path, part in parts_of(sampler):
        for name, held in getattr(part, "__dict__", {}).items():
            if isinstance(held, torch.Generator):
                found[f"{path}.{name}"] = held.initial_seed()
    return found


def _bytes_of(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def _set_bytes(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _set_indices(held: Any, indices: bytes | None) -> None:
    held[:] = np.frombuffer(indices or b"", np.int64).tolist()


def _text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _data(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def _get(holder: Any) -> Any:
    if isinstance(holder, torch.Generator):
        return _text(_bytes_of(holder))
    if isinstance(holder, np.random.Generator):
        return _plain(holder.bit_generator.state)
    return _plain(
        holder.getstate() if hasattr(holder, "getstate") else holder.get_state(legacy=False)
    )


def _set(holder: Any, state: Any) -> None:
    if isinstance(holder, torch.Generator):
        _set_bytes(holder, _data(state))
    elif isinstance(holder, np.random.Generator):
        holder.bit_generator.state = state
    elif hasattr(holder, "setstate"):
        holder.setstate((state[0], tuple(state[1]), state[2]))
    else:
        holder.set_state(state)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(held) for key, held in value.items()}
    if isinstance(value, tuple):
        return [list(member) if isinstance(member, tuple) else member for member in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def global_states() -> dict[str, Any]:
    return {name: _get(holder) for name, holder in _GLOBAL.items()}


def set_globals(states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        _set(_GLOBAL[name], state)


def _as_indices(held: Any) -> bytes | None:
    """Return the bytes of a flat list or array of integers."""
    if type(held) is list and held and isinstance(held[0], int | np.integer):
        with contextlib.suppress(TypeError, OverflowError):
            return array("q", held).tobytes()
    is_flat = type(held) is np.ndarray and held.ndim == 1 and held.dtype.kind in "iu"
    return held.astype(np.int64).tobytes() if is_flat else None


def _are_same_indices(one: Any, other: Any) -> bool:
    if not isinstance(one, bytes) or not isinstance(other, bytes):
        return False
    ours, theirs = (np.sort(np.frombuffer(each, np.int64)) for each in (one, other))
    return np.array_equal(ours, theirs)


def what_moves(
    first: Mapping[str, Any], then: Mapping[str, Any], now: Mapping[str, Any], has_epochs: bool
) -> dict[str, Any]:
    """Return what changes of the state `then`. The rest, such as a rank, is each process's own."""
    found = {}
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
    if not _are_same_indices(saved, _as_indices(held)):
        raise ValueError(
            "The state was saved by a sampler that holds other indices than this one. Save a "
            "state on each rank, and build the sampler as before."
        )
    _set_indices(held, saved)


def own_state(sampler: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, part in parts_of(sampler):
        if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            torch.save(part.state_dict(), stream := io.BytesIO())
            found[f"{path}()"] = base64.b64encode(stream.getvalue()).decode()
        for name, held in getattr(part, "__dict__", {}).items():
            if _is_own_generator(held):
                found[f"{path}.{name}"] = _get(held)
            elif type(held) is int:
                found[f"{path}.{name}"] = held
            elif name not in _DATA and (indices := _as_indices(held)) is not None:
                found[f"{path}.{name}"] = indices
    return found


def restore(sampler: Any, saved: Mapping[str, Any]) -> None:
    for path, part in parts_of(sampler):
        if f"{path}()" in saved:
            part.load_state_dict(
                torch.load(io.BytesIO(base64.b64decode(saved[f"{path}()"])), weights_only=True)
            )
        for owner, _, name in (key.rpartition(".") for key in saved if not key.endswith("()")):
            state = saved[f"{owner}.{name}"]
            if owner == path and type(state) is int:
                setattr(part, name, state)
            elif owner == path and isinstance(state, dict) and "indices" in state:
                _reorder(getattr(part, name, None), state["indices"])
            elif owner == path:
                if not isinstance(getattr(part, name, None), _GENERATORS):  # made on first use
                    setattr(part, name, _generator_for(state))
                _set(getattr(part, name), state)


def _generator_for(state: Any) -> Any:
    if not isinstance(state, dict):
        return torch.Generator() if isinstance(state, str) else random.Random()
    if "gauss" in state:
        return np.random.RandomState()
    return np.random.Generator(getattr(np.random, state["bit_generator"])())
