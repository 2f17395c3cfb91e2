"""Make the next random numbers extreme, so that a call takes the branch that it rarely takes.

That covers the global generators, those that a function holds, and those that it makes unseeded.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
import random
import struct
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
Randomness = Generator | np.random.SeedSequence

_WORDS = 32  # of a Mersenne Twister, which are rigged
_TORCH_PLACE = struct.Struct("<iiQ")  # after the seed: words left, whether seeded, the next word
_SEARCHED = 1 << 18  # draws of another kind of generator, among which an extreme one is found


class Extreme(NamedTuple):
    """What gives floats within 1e-5 of 0, or of 1.

    >>> draws = [np.random.default_rng(each.seed).random(4)[each.turn] for each in EXTREMES]
    >>> np.round(draws, 4).tolist()
    [0.0, 1.0, 0.0, 1.0, 0.0, 1.0, 0.0, 1.0]
    """

    is_high: bool
    turn: int  # the draw that is extreme, where only one can be
    seed: int  # for which `default_rng` gives that

    def words(self, by_low_bits: bool = False) -> list[int]:
        """Python and NumPy make a float of a word's high bits, and torch of its low ones."""
        pair = (0x52D51AA3, 0x02BFD77A) if self.is_high else (0x40088110, 0x10624CC9)
        return [pair[by_low_bits]] * _WORDS + list(random.Random(0).getstate()[1][_WORDS:-1])


_SEEDS = [[11026, 64649, 76130, 59750], [47408, 184667, 121740, 247972]]
EXTREMES = [Extreme(high, turn, _SEEDS[high][turn]) for turn in range(4) for high in (False, True)]
_wanted: ContextVar[Extreme | None] = ContextVar("partition.extreme", default=None)
_unseeded = 0


@contextlib.contextmanager
def rigged(extreme: Extreme, used: Sequence[Randomness]) -> Iterator[None]:
    """The `used` generators are put back afterwards. The global ones are left to the caller."""
    held = [
        each for each in used if not isinstance(each, random.SystemRandom | np.random.SeedSequence)
    ]
    python, numpy = vars(random)["_inst"], np.random.mtrand._rand
    with contextlib.ExitStack() as stack:
        for generator in held:
            get, put = _accessors(generator)
            stack.callback(put, get())
        for generator in (python, numpy, torch.default_generator, *held):
            _rig(generator, extreme)
        stack.callback(_wanted.reset, _wanted.set(extreme))
        yield


def _accessors(generator: Any) -> tuple[Any, Any]:
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    return generator.get_state, generator.set_state


def _rig(generator: Generator, extreme: Extreme) -> None:
    if isinstance(generator, random.Random):
        # A generator that is made now may be kept, and then goes on with words of its own.
        rest = generator.getstate()[1][_WORDS:-1]
        generator.setstate((3, (*extreme.words()[:_WORDS], *rest, 0), None))
    elif isinstance(generator, torch.Generator):
        if generator.device.type == "cpu":
            state, words = bytearray(generator.get_state().numpy().tobytes()), extreme.words(True)
            _TORCH_PLACE.pack_into(state, 8, len(words), 1, 0)
            struct.pack_into(f"<{len(words)}Q", state, 8 + _TORCH_PLACE.size, *words)
            generator.set_state(torch.frombuffer(state, dtype=torch.uint8))
    elif isinstance(generator, np.random.RandomState) and "MT19937" in str(generator):
        generator.set_state(("MT19937", np.array(extreme.words(), np.uint32), 0, 0, 0.0))
    else:
        draws = copy.deepcopy(generator).random(_SEARCHED)[extreme.turn :]
        generator.random(int(draws.argmax() if extreme.is_high else draws.argmin()))


def state_of(generator: Randomness) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return (
        generator.randbytes(8)
        if isinstance(generator, random.SystemRandom)
        else pickle.dumps(generator)
    )


def count_unseeded() -> int:
    """Return how many generators have been made without a seed since this was first called."""
    _watch_seeding()
    return _unseeded


def _note_unseeded() -> Extreme | None:
    global _unseeded
    _unseeded += 1
    return _wanted.get()


@functools.cache
def _watch_seeding() -> None:
    numpy = vars(np.random.bit_generator)
    entropy, seed = numpy["randbits"], random.Random.seed

    def randbits(count: int) -> int:
        extreme = _note_unseeded()
        return int(entropy(count)) if extreme is None else extreme.seed

    @functools.wraps(seed)
    def seed_noted(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, a, version)
        if a is None and (extreme := _note_unseeded()):
            _rig(self, extreme)

    numpy["randbits"] = randbits
    random.Random.seed = seed_noted  # type: ignore[method-assign]
