"""Moved."""

from partition._order.held import are_on, check_source, mark_taken  # noqa: F401


def check_split(world):
    pass


def unwatched(state):
    return {name: held for name, held in state.items() if name != "_watch"}


class LoaderWatch:
    def __init__(self, length):
        pass

    def fetching(self):
        pass
