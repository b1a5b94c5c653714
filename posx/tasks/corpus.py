"""The text of a file or a folder as one long run of bytes, which is never held in memory."""

import hashlib
import os
import platform
import re
import sysconfig
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from posx.errors import FileError, InputError, OptionError
from posx.tasks.formats import BLOCK, holds_records, read_text
from posx.tasks.streams import SPLITS

_HELD_OUT = 5  # percent, for each of validation and test, as for enwik8
# The Hugging Face hub's words for the splits, and the files that only describe a data set there.
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_DESCRIPTIONS = {"README.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_OUTPUTS = re.compile(
    r"(posx-)*(runs|slurm|show|tables|figures|views|backups|tensorboard|(results|report|summary)\..+)"
)
_BIGRAM_BLOCK = 2**16  # bytes
_BIGRAM_BLOCKS = 256
_SMOOTHING = 0.1

PASSAGE = 64  # bytes, which two texts hardly share by chance
PASSAGE_STEP = 16  # between the starts of the passages of training text that are looked up


@dataclass(frozen=True)
class _File:
    path: str
    size: int
    modified: int

    @classmethod
    def at(cls, path: str) -> "_File":
        status = os.stat(path)  # noqa: PTH116 (it runs for every example, and Path is slow)
        return cls(path, status.st_size, status.st_mtime_ns)


_Files = tuple[_File, ...]


@dataclass(frozen=True)
class _Text:
    """The text of one file, which is read in place if the file holds just those bytes."""

    hash: str
    size: int
    place: _File | int  # that file, or an offset in the corpus's temporary file


class Corpus:
    """Files stand in the order of their hashes, so names play no part, and copies count once."""

    def __init__(self, name: str, splits: tuple[_Files, ...], field: str | None) -> None:
        """The training files give the last 5% of their bytes to each split that has none.

        With no `field`, the files are taken as they are.
        """
        self.name = name
        self._texts: list[_Text] = []
        hashes = []
        sizes = []
        for files in splits:
            texts = [self._load(file, field) for file in files]
            by_hash = {text.hash: text for text in texts if text.size}
            if files and not by_hash:
                raise InputError(f"{files[0].path} holds no text")
            self._texts += [by_hash[key] for key in sorted(by_hash)]
            hashes.append("".join(sorted(by_hash)))
            sizes.append(sum(text.size for text in by_hash.values()))
        self.fingerprint = _hash([" ".join(hashes).rstrip().encode()])
        self.size = sum(sizes)
        self._starts = list(accumulate((text.size for text in self._texts), initial=0))
        self._spans = _spans(*sizes)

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
        for start in span[:: max(_BIGRAM_BLOCK, len(span) // _BIGRAM_BLOCKS)]:
            block = self._read(start, min(span.stop, start + _BIGRAM_BLOCK + 1))
            values = np.frombuffer(block, np.uint8).astype(np.int64)
            counts += np.bincount(256 * values[:-1] + values[1:], minlength=len(counts))
        table = counts.reshape(256, 256)
        return -np.log(table / table.sum(1, keepdims=True))

    def in_training(self, wanted: set[bytes]) -> set[bytes]:
        """Those of these passages that the training text holds, from one pass over it."""
        span = self.span("train")
        found: set[bytes] = set()
        for start in span[::BLOCK]:
            block = self._read(start, min(span.stop, start + BLOCK + PASSAGE - 1))
            found |= wanted.intersection(passages(block, PASSAGE_STEP))
        return found

    @cached_property
    def _converted(self) -> IO[bytes]:
        """It has no name, so it goes with the process, however that ends."""
        return tempfile.TemporaryFile()

    def _load(self, file: _File, field: str | None) -> _Text:
        as_stored = _Text(_hash(_blocks(file.path)), file.size, file)
        if field is None:
            return as_stored
        if not holds_records(file.path) and _hash(read_text(file.path, field)) == as_stored.hash:
            return as_stored
        start = self._converted.tell()
        hashed = hashlib.sha256()
        for piece in read_text(file.path, field):
            hashed.update(piece)
            self._converted.write(piece)
        self._converted.flush()
        return _Text(hashed.hexdigest(), self._converted.tell() - start, start)

    def _read(self, start: int, stop: int) -> bytes:
        pieces = []
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            text = self._texts[index]
            offset = start - self._starts[index]
            count = min(stop - start, text.size - offset)
            if isinstance(text.place, _File):
                pieces.append(_read_in_place(text.place, offset, count))
            else:
                self._converted.seek(text.place + offset)
                pieces.append(self._converted.read(count))
            start += len(pieces[-1])
        return b"".join(pieces)


def passages(text: bytes, step: int = 1) -> list[bytes]:
    count = max(0, (len(text) - PASSAGE) // step + 1)
    return np.ndarray(count, f"V{PASSAGE}", text, strides=step).tolist()


def open_corpus(
    path: str | None = None,
    validation: str | None = None,
    test: str | None = None,
    field: str | None = None,
) -> Corpus:
    """With no path, Python's own standard library. It is read again only if a file has changed.

    `validation` and `test` each name a file or a folder inside `path`.
    """
    root = Path(path or sysconfig.get_path("stdlib"))
    try:
        names = _listed(root, library=not path) if root.is_dir() else [str(root)]
        files = [file for file in map(_File.at, names) if file.size]
        if not files:
            raise InputError(f"{root} holds no text")
        named = {"validation": validation, "test": test}
        splits = _split(files, root, named, by_names=bool(path))
        if not path:
            return _corpus(f"Python {platform.python_version()}'s library", splits, None)
        return _corpus(root.name, splits, field or "text")
    except OSError as error:
        place = error.filename or f"{root} into a temporary file"
        raise InputError(f"can't read {place}: {error.strerror}") from error


_corpus = cache(Corpus)


def _split(
    files: list[_File], root: Path, named: dict[str, str | None], by_names: bool
) -> tuple[_Files, ...]:
    """The files of each split. A file whose name says nothing is for training."""
    found: dict[str, list[_File]] = {split: [] for split in SPLITS}
    for file in files:
        path = Path(file.path)
        chosen = [key for key, name in named.items() if name and path.is_relative_to(root / name)]
        if len(chosen) > 1:
            raise InputError("validation and test each need files of their own")
        if chosen:
            found[chosen[0]].append(file)
            continue
        split = _split_in_name(path, root) if by_names else "train"
        if not named.get(split):  # else another file took its place, and it is left out
            found[split].append(file)
    for key, name in named.items():
        if name and not found[key]:
            raise OptionError(
                key, f"{root / name} holds no text; name a file inside the folder task.path"
            )
    split_by_names = any(found[key] and not name for key, name in named.items())
    if split_by_names or any(holds_records(file.path) for file in files):
        found["train"] = [f for f in found["train"] if Path(f.path).name not in _DESCRIPTIONS]
    if not found["train"]:
        raise InputError(
            f"all of {root} is for validation or testing, and training needs files of its own; "
            "to split one file three ways, give that file as task.path"
        )
    return tuple(tuple(found[split]) for split in SPLITS)


def _split_in_name(path: Path, root: Path) -> str:
    """As on the hub, a folder's name counts before a file's, and a word must stand apart."""
    for part in path.relative_to(root).parts:
        words = re.split(r"[-._ 0-9]", part.lower())
        splits = [split for split in SPLITS if _SPLIT_WORDS[split].intersection(words)]
        if len(splits) > 1:
            raise InputError(f"{path} is named for both {splits[0]} and {splits[1]}; rename it")
        if splits:
            return splits[0]
    return "train"


def _spans(shared: int, validation: int, test: int) -> dict[str, range]:
    """From the bytes in each split's own files."""
    middle = shared + validation
    spans = {"validation": range(shared, middle), "test": range(middle, middle + test)}
    percent = 100
    for split in ("test", "validation"):
        if not spans[split]:
            stop = shared * percent // 100
            percent -= _HELD_OUT
            spans[split] = range(shared * percent // 100, stop)
    return {**spans, "train": range(shared * percent // 100)}


def _listed(root: Path, library: bool) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    found = []
    seen = set()
    for folder, inner, names in os.walk(root, onerror=fail, followlinks=not library):
        real = Path(folder).resolve()
        if real in seen:  # a link may lead back up
            inner.clear()
            continue
        seen.add(real)
        if ".posx-outputs.json" in names or ("runs" in inner and _holds_runs(real)):
            if folder != str(root):
                inner.clear()
                continue
            inner[:] = [name for name in inner if not _OUTPUTS.fullmatch(name)]
            names = [name for name in names if not _OUTPUTS.fullmatch(name)]
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        if library:  # without the files that describe this machine's build
            inner[:] = [n for n in inner if not (n in _NOT_THE_LIBRARY or n.startswith("config-"))]
            names = [n for n in names if n.endswith(".py") and not n.startswith("_sysconfig")]
        found += [f"{folder}{os.sep}{name}" for name in names if not name.startswith(".")]
    return sorted(found)


def _holds_runs(folder: Path) -> bool:
    return (folder / "runs" / ".locks").is_dir() or any(folder.glob("runs/*/run.json"))


def _read_in_place(file: _File, offset: int, count: int) -> bytes:
    try:
        if _File.at(file.path) != file:
            raise FileError(f"{file.path} changed while posx was using it")
        with open(file.path, "rb", buffering=0) as source:  # noqa: PTH123
            source.seek(offset)
            return source.read(count)
    except OSError as error:
        raise FileError(f"can't read {file.path}: {error.strerror}") from error


def _blocks(path: str) -> Iterator[bytes]:
    with Path(path).open("rb") as source:
        while block := source.read(BLOCK):
            yield block


def _hash(pieces: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for piece in pieces:
        hashed.update(piece)
    return hashed.hexdigest()
