"""Find out that a rank waits in a collective call of ours for one that will never make it.

The other rank cannot say so itself, since it waits too, in a call of torch's. So a thread posts
how many calls its groups have made whenever it stands still. A rank that has made one more call
than this one is past the place at which they were to meet.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Sequence

import torch.distributed as dist

from partition._order.held import are_on
from partition._order.world import calls_made
from partition._peers import bulletin
from partition._peers.bulletin import Bulletin

TICK = 1.5  # seconds
_TOPIC = "standstill"
_WAITING = ("torch.distributed.distributed_c10d", "torch.nn.parallel", "torch.autograd")


class _Watcher(threading.Thread):
    def __init__(self, notes: Bulletin) -> None:
        super().__init__(name="partition-standstill", daemon=True)
        self.notes = notes
        self._watched = threading.get_ident()
        self._has_left = threading.Event()
        notes.at_exit(self._exit)

    def run(self) -> None:
        calls: dict[str, int] = {}
        posted: dict[str, int] = {}
        while not self._has_left.wait(TICK) and self.notes.is_up:
            with contextlib.suppress(RuntimeError, ValueError):  # the group is just ending
                before, calls = calls, _calls()
                stuck = calls if calls == before and self._may_wait() else {}
                if stuck != posted:
                    self.notes.swap(_TOPIC, [self.notes.rank, stuck], [self.notes.rank])
                    posted = stuck

    def _may_wait(self) -> bool:
        """Under gloo a rank waits inside the call, and a message to one other rank counts too."""
        if dist.get_backend() != "gloo":
            return True
        frame = sys._current_frames().get(self._watched)
        return frame is not None and str(frame.f_globals.get("__name__")).startswith(_WAITING)

    def _exit(self) -> None:
        self._has_left.set()
        self.join(TICK)
        self.notes.swap_last(_TOPIC, [self.notes.rank, None], range(self.notes.size))


_watcher: _Watcher | None = None


def watch() -> None:
    """Call on every rank, where a collective call may come that the user has not written."""
    global _watcher
    notes = bulletin.current() if are_on() else None
    if notes is not None and notes.is_up and (_watcher is None or _watcher.notes is not notes):
        _watcher = _Watcher(notes)
        _watcher.start()


def absence(members: Sequence[int]) -> str | None:
    """Return why one of these ranks of the job will not come, if that is known.

    A note may be a tick old, so only an answer that comes twice counts.
    """
    if _watcher is None or not _watcher.notes.is_up:
        return None
    own = _calls()
    for rank, theirs in _watcher.notes.swap(_TOPIC, None, members):
        if theirs is None:
            return f"rank {rank} has exited"
        if any(count > own.get(group, count) for group, count in theirs.items()):
            return f"rank {rank} has gone on, and waits for this one in torch.distributed"
    return None


def _calls() -> dict[str, int]:
    groups = dict(dist.distributed_c10d._world.pg_group_ranks)
    return {
        f"{group.group_name} {min(ranks)}": calls_made(group) for group, ranks in groups.items()
    }
