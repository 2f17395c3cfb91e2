"""The global random generators of Python, NumPy and torch, saved and restored as one."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch


class GeneratorStates(NamedTuple):
    """The states of the three generators. Equal states compare equal, and they can be pickled."""

    of_python: tuple[Any, ...]
    of_numpy: tuple[Any, ...]
    of_torch: bytes

    @classmethod
    def now(cls) -> GeneratorStates:
        name, keys, *rest = np.random.get_state()
        of_numpy = (name, np.asarray(keys).tobytes(), *rest)
        return cls(random.getstate(), of_numpy, torch.get_rng_state().numpy().tobytes())

    def restore(self) -> None:
        name, keys, position, has_gauss, gauss = self.of_numpy
        random.setstate(self.of_python)
        np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
        torch.set_rng_state(torch.frombuffer(bytearray(self.of_torch), dtype=torch.uint8))


def seed_all(seed: int) -> None:
    """Seed the three generators, and none on a GPU."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def generators_kept(seed: int | None = None) -> Iterator[None]:
    """Leave the generators as they were found, whatever is drawn inside.

    >>> with generators_kept():
    ...     inside = random.random()
    >>> inside == random.random()
    True
    """
    states = GeneratorStates.now()
    if seed is not None:
        seed_all(seed)
    try:
        yield
    finally:
        states.restore()
