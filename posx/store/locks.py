"""Locks between the processes that share a results folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from posx.errors import PosxError
from posx.store import files


class Busy(PosxError):
    """Another process holds the run."""


@contextmanager
def holding(path: Path, wait: bool) -> Iterator[None]:
    """The system frees the lock when its holder dies, so it is never stale."""
    lock = FileLock(path, timeout=-1 if wait else 0)
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise Busy(f"another posx is working on {path.name}") from None
    try:
        yield
    finally:
        lock.release()
