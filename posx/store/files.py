"""Whole files and locks, so that no reader ever sees half of another process's work."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from posx.errors import FileError, PosxError, warn

TEMPORARY_SUFFIX = ".tmp"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in any failure to write it."""
    try:
        yield
    except OSError as error:
        raise FileError(f"can't write {path}: {error.strerror or error}") from error


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Afterwards the file is the old one or the new one, whole. It gets the user's umask."""
    temporary = temporary_beside(path)
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            with suppress(OSError):
                temporary.unlink()


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"can't read {path}: {error.strerror or error}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, "it is not complete JSON") from error


def damaged(path: Path, why: str) -> FileError:
    return FileError(f"{path} is damaged or foreign: {why}")


class Busy(PosxError):
    """Another process holds the run."""


@contextmanager
def holding(path: Path, wait: bool) -> Iterator[None]:
    """The system frees the lock when its holder dies, wherever the file system has `flock`."""
    lock = FileLock(path)
    with writing(path):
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
