"""Loader states in a checkpoint's folder: rank 0's, and that of any rank which has its own."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def _path(folder: Path, name: str, rank: int) -> Path:
    return folder / (f"{name}.rank{rank}.json" if rank else f"{name}.json")


def write_state(folder: Path, name: str, rank: int, state: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _path(folder, name, rank).write_text(json.dumps(state))


def read_state(folder: Path, name: str, rank: int) -> dict[str, Any] | None:
    paths = (path for path in (_path(folder, name, rank), _path(folder, name, 0)) if path.exists())
    return next((json.loads(path.read_text()) for path in paths), None)
