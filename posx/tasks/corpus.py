"""A file or a folder as one long run of bytes, which is never held in memory."""

import hashlib
import os
import platform
import re
import sysconfig
from bisect import bisect_right
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from posx.errors import FileError, InputError, OptionError

_HELD_OUT = 5  # percent, for each of validation and test, as for enwik8
_PACKED = {".7z", ".arrow", ".bz2", ".gz", ".parquet", ".tgz", ".xz", ".zip", ".zst"}
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_BLOCK = 2**16
_BIGRAM_BLOCKS = 256
_SMOOTHING = 0.1
_OUTPUTS = re.compile(
    r"(posx-)*(runs|slurm|show|tables|figures|tensorboard|(results|report|summary)\..+)"
)


@dataclass(frozen=True)
class _File:
    path: str
    size: int
    modified: int

    @classmethod
    def at(cls, path: str) -> "_File":
        status = os.stat(path)  # noqa: PTH116 (it runs for every example, and Path is slow)
        return cls(path, status.st_size, status.st_mtime_ns)


class Corpus:
    """Files stand in the order of their hashes, so names play no part, and copies count once."""

    def __init__(
        self,
        name: str,
        files: tuple[_File, ...],
        validation: tuple[_File, ...],
        test: tuple[_File, ...],
    ) -> None:
        """`files` are split, and give the last 5% of their bytes to each part that has no files."""
        groups = [
            dict(sorted({_hash(file): file for file in group}.items()))
            for group in (files, validation, test)
        ]
        self.name = name
        self.files = [file for group in groups for file in group.values()]
        hashes = " ".join(map("".join, groups)).rstrip()
        self.fingerprint = hashlib.sha256(hashes.encode()).hexdigest()
        *self.starts, self.size = accumulate((file.size for file in self.files), initial=0)
        shared, middle, _ = accumulate(sum(f.size for f in group.values()) for group in groups)
        self._spans = {"validation": range(shared, middle), "test": range(middle, self.size)}
        percent = 100
        for split in ("test", "validation"):
            if not self._spans[split]:
                stop = shared * percent // 100
                percent -= _HELD_OUT
                self._spans[split] = range(shared * percent // 100, stop)
        self._spans["train"] = range(shared * percent // 100)

    def span(self, split: str) -> range:
        return self._spans[split]

    def window(self, split: str, end: int, count: int) -> bytes:
        """The bytes before this offset of the split, whose own end comes before its start."""
        span = self.span(split)
        end %= len(span)
        wrapped = max(0, count - end)
        before = self._read(span.stop - wrapped, span.stop)
        return before + self._read(span.start + end - (count - wrapped), span.start + end)

    @cached_property
    def bigram_losses(self) -> NDArray[np.float64]:
        """[256, 256] in nats, by a byte and the next one, from up to 16 MB of the training text."""
        counts = np.full(256 * 256, _SMOOTHING)
        span = self.span("train")
        for start in span[:: max(_BLOCK, len(span) // _BIGRAM_BLOCKS)]:
            block = self._read(start, min(span.stop, start + _BLOCK + 1))
            values = np.frombuffer(block, np.uint8).astype(np.int64)
            counts += np.bincount(256 * values[:-1] + values[1:], minlength=len(counts))
        table = counts.reshape(256, 256)
        return -np.log(table / table.sum(1, keepdims=True))

    def _read(self, start: int, stop: int) -> bytes:
        pieces = []
        while start < stop:
            index = bisect_right(self.starts, start) - 1
            file = self.files[index]
            offset = start - self.starts[index]
            try:
                if _File.at(file.path) != file:
                    raise FileError(f"{file.path} changed while posx was using it")
                with open(file.path, "rb", buffering=0) as source:  # noqa: PTH123
                    source.seek(offset)
                    pieces.append(source.read(min(stop - start, file.size - offset)))
            except OSError as error:
                raise FileError(f"can't read {file.path}: {error.strerror}") from error
            start += len(pieces[-1])
        return b"".join(pieces)


def open_corpus(path: str | None, validation: str | None = None, test: str | None = None) -> Corpus:
    """With no path, Python's own standard library. It is read again only if a file has changed.

    `validation` and `test` each name a file or a folder inside `path`.
    """
    root = Path(path or sysconfig.get_path("stdlib"))
    try:
        names = _listed(root, library=not path) if root.is_dir() else [str(root)]
        files = tuple(file for file in map(_File.at, names) if file.size)
        if packed := [name for name in names if Path(name).suffix.lower() in _PACKED]:
            raise InputError(f"{packed[0]} is not plain text; unpack it, or move it elsewhere")
        if not files:
            raise InputError(f"{root} holds no text")
        held_out = _part(files, root, "validation", validation), _part(files, root, "test", test)
        rest = set(files).difference(*held_out)
        if not rest or set(held_out[0]) & set(held_out[1]):
            raise InputError("training, validation and test each need files of their own")
        name = root.name if path else f"Python {platform.python_version()}'s library"
        return _corpus(name, tuple(file for file in files if file in rest), *held_out)
    except OSError as error:
        raise InputError(f"can't read {error.filename}: {error.strerror}") from error


_corpus = cache(Corpus)


def _part(files: tuple[_File, ...], root: Path, key: str, name: str | None) -> tuple[_File, ...]:
    if not name:
        return ()
    if found := tuple(file for file in files if Path(file.path).is_relative_to(root / name)):
        return found
    raise OptionError(key, f"{root / name} holds no text; name a file inside the folder task.path")


def _listed(root: Path, library: bool) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    found = []
    seen = set()
    for folder, inner, names in os.walk(root, onerror=fail, followlinks=not library):
        if (real := Path(folder).resolve()) in seen:  # a link may lead back up
            inner.clear()
            continue
        seen.add(real)
        if "runs" in inner and _holds_results(real):
            if folder != str(root):
                inner.clear()
                continue
            inner[:] = [name for name in inner if not _OUTPUTS.fullmatch(name)]
            names = [name for name in names if not _OUTPUTS.fullmatch(name)]
        left_out = {"__pycache__", *(_NOT_THE_LIBRARY if library else ())}
        inner[:] = [name for name in inner if name not in left_out and not name.startswith(".")]
        if library:  # without the files that describe this machine's build
            inner[:] = [name for name in inner if not name.startswith("config-")]
            names = [n for n in names if n.endswith(".py") and not n.startswith("_sysconfig")]
        found += [f"{folder}{os.sep}{name}" for name in names if not name.startswith(".")]
    return sorted(found)


def _holds_results(folder: Path) -> bool:
    return (folder / "runs" / ".locks").is_dir() or any(folder.glob("runs/*/run.json"))


def _hash(file: _File) -> str:
    hashed = hashlib.sha256()
    with Path(file.path).open("rb") as source:
        while block := source.read(16 * _BLOCK):
            hashed.update(block)
    return hashed.hexdigest()
