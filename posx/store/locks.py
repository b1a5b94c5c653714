"""Locks between the processes that share a results folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from posx.errors import PosxError, warn
from posx.store import files


class Busy(PosxError):
    """Another process holds the run."""


@contextmanager
def holding(path: Path, wait: bool) -> Iterator[None]:
    """The system frees the lock when its holder dies, wherever the file system has `flock`."""
    lock = FileLock(path)
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            _warn_if_it_may_be_stale(path)
            if not wait:
                raise Busy(f"another posx is working on {path.name}") from None
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _warn_if_it_may_be_stale(path: Path) -> None:
    """Without `flock`, the lock is a file that names its holder, and outlives a dead node."""
    with suppress(OSError):
        if path.stat().st_size:
            warn(f"if no posx is working on this folder any more, remove the lock file {path}")
