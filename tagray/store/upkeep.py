"""What the cache holds, what is in use, and pruning the rest.

Work holds a lease, and marks each entry that it needs as used. So whatever was used since the
oldest live lease began may be in use. This needs no file locks, which shared disks may lack.
"""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tagray.files import DAY_S, discard, discard_abandoned

TITLE = "title.txt"
_KEY = "[0-9a-f]" * 16
"""Nothing else is touched, since the cache may be a folder that holds other things too."""
_RENEW_EVERY_S, _LEASE_LASTS_S, _CLOCK_SLACK_S = 30, 600, 60
_PRUNED = {"stages": "stage", "shards": "model results", "checkpoints": "checkpoint"}
# These may have been paid for, or put there by hand.
_KEPT = {"answers": "endpoint answers", "datasets": "dataset"}


class Entry(NamedTuple):
    path: Path
    kind: str
    title: str
    size_bytes: int
    used_at: float
    in_use: bool


def mark_used(path: Path) -> None:
    with suppress(OSError):  # A cache may be another user's, and read-only.
        os.utime(path)


@contextmanager
def lease(root: Path) -> Iterator[None]:
    folder, stop = root / "leases" / uuid.uuid4().hex, threading.Event()
    began = time.time() - _CLOCK_SLACK_S

    def renew() -> None:
        with suppress(OSError):  # A full disk may have room the next time.
            if not (folder / "began").exists():
                folder.mkdir(parents=True, exist_ok=True)
                (folder / "began").touch()
                os.utime(folder / "began", (began, began))
        mark_used(folder)

    def keep() -> None:
        while not stop.wait(_RENEW_EVERY_S):
            renew()

    renew()
    threading.Thread(target=keep, daemon=True).start()
    try:
        yield
    finally:
        stop.set()
        discard(folder)


def entries(root: Path) -> Iterator[Entry]:
    since = _busy_since(root)
    for folder, kind in (_PRUNED | _KEPT).items():
        for path in (root / folder).glob("[!.]*" if folder in _KEPT else _KEY + "*"):
            with suppress(FileNotFoundError):
                used_at, title = path.stat().st_mtime, path / TITLE
                size = sum(f.stat().st_size for f in (path, *path.rglob("*")) if f.is_file())
                name = title.read_text() if title.is_file() else path.name * (folder == "datasets")
                yield Entry(path, kind, name, size, used_at, used_at >= since)


def prune(root: Path, days: float) -> list[Entry]:
    """Delete and return the entries that are not in use, and have not been for this long."""
    removed, before = [], time.time() - days * DAY_S
    for entry in list(entries(root)):
        # Looked at again, since a sweep may have started meanwhile.
        with suppress(FileNotFoundError):
            is_idle = entry.path.stat().st_mtime < min(before, _busy_since(root))
            if is_idle and entry.kind in _PRUNED.values():
                discard(entry.path)
                removed.append(entry)
    for pattern in ("*/.partial-*", "shards/*/.partial-*"):
        discard_abandoned(root, pattern, min(time.time() - DAY_S, _busy_since(root)))
    return removed


def _busy_since(root: Path) -> float:
    """When the oldest live lease began."""
    began = [float("inf")]
    for folder in (root / "leases").glob("[!.]*"):
        with suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime < _LEASE_LASTS_S:
                began.append((folder / "began").stat().st_mtime)
    return min(began)
