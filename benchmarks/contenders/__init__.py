"""The ways to feed DDP that are compared."""

from benchmarks.contenders import by_hand, libraries, ours
from benchmarks.contenders.common import Contender
from benchmarks.launch import is_installed

EVERY = [*ours.CONTENDERS, *by_hand.CONTENDERS, *libraries.CONTENDERS]


def installed() -> list[Contender]:
    return [contender for contender in EVERY if is_installed(contender.needs)]


def named(name: str) -> Contender:
    return next(contender for contender in EVERY if contender.name == name)
