"""A file or a folder as one long run of bytes, which is never held in memory."""

import hashlib
import os
import platform
import re
import sysconfig
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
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
_SPLIT_WORD = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?)(?![a-z])")
_OUTPUTS = re.compile(
    r"(posx-)*(runs|slurm|show|tables|figures|tensorboard|(results|report|summary)\..+)"
)
_SAMPLES, _SAMPLE_BYTES = 64, 2**14
_PASSAGE = 64  # bytes, which two texts hardly share by chance
_WORTH_SAYING = 0.1  # as a share of the text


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
    """Files stand in the order of their digests, so names play no part, and copies count once."""

    def __init__(
        self,
        name: str,
        files: tuple[_File, ...],
        validation: tuple[_File, ...],
        test: tuple[_File, ...],
    ) -> None:
        """`files` are split, and give the last 5% of their bytes to each part that has no files."""
        groups = [
            dict(sorted({_digest(file): file for file in group}.items()))
            for group in (files, validation, test)
        ]
        self.name, self.files = name, [file for group in groups for file in group.values()]
        digests = " ".join(map("".join, groups)).rstrip()
        self.fingerprint = hashlib.sha256(digests.encode()).hexdigest()
        *self.starts, self.size = accumulate((file.size for file in self.files), initial=0)
        shared, middle, _ = accumulate(sum(f.size for f in group.values()) for group in groups)
        self._spans = {"validation": range(shared, middle), "test": range(middle, self.size)}
        percent = 100
        for split in ("test", "validation"):
            if not self._spans[split]:
                stop, percent = shared * percent // 100, percent - _HELD_OUT
                self._spans[split] = range(shared * percent // 100, stop)
        self._spans["train"] = range(shared * percent // 100)
        self._split_files = [] if validation or test else _named_like_splits(files)

    def span(self, split: str) -> range:
        return self._spans[split]

    def window(self, split: str, end: int, count: int) -> bytes:
        """The bytes before this offset of the split, whose own end comes before its start."""
        span, end = self.span(split), end % len(self.span(split))
        wrapped = max(0, count - end)
        before = self._read(span.stop - wrapped, span.stop)
        return before + self._read(span.start + end - (count - wrapped), span.start + end)

    @cached_property
    def bigram_losses(self) -> NDArray[np.float64]:
        """[256, 256] in nats, by a byte and the next one, from up to 16 MB of the training text."""
        counts, span = np.full(256 * 256, _SMOOTHING), self.span("train")
        for start in span[:: max(_BLOCK, len(span) // _BIGRAM_BLOCKS)]:
            block = self._read(start, min(span.stop, start + _BLOCK + 1))
            values = np.frombuffer(block, np.uint8).astype(np.int64)
            counts += np.bincount(256 * values[:-1] + values[1:], minlength=len(counts))
        table = counts.reshape(256, 256)
        return -np.log(table / table.sum(1, keepdims=True))

    @cached_property
    def doubts(self) -> list[str]:
        """Reasons why a score on it may not mean what it seems to."""
        kinds = Counter(_if_not_text(self._sample(n)) for n in range(_SAMPLES))
        found = [
            f"about {count / _SAMPLES:.0%} of it looks like {kind}"
            for kind, count in kinds.items()
            if kind and count / _SAMPLES >= _WORTH_SAYING
        ]
        if (seen := self._share_seen_in_training()) >= _WORTH_SAYING:
            found.append(f"about {seen:.0%} of its test text also occurs in its training text")
        if self._split_files:
            found.append(
                f"{', '.join(self._split_files)} are joined and split anew, so training reads "
                "held-out files (name those as task.validation and task.test)"
            )
        return found

    def _sample(self, number: int) -> bytes:
        """One of the evenly spread samples, each from within one file."""
        place = self.size * number // _SAMPLES
        index = bisect_right(self.starts, place) - 1
        first, stop = self.starts[index], self.starts[index] + self.files[index].size
        start = max(first, min(place, stop - _SAMPLE_BYTES))
        return self._read(start, min(stop, start + _SAMPLE_BYTES))

    def _share_seen_in_training(self) -> float:
        """Of 256 places in the test text, those where a passage of the training text begins.

        Only every 64th passage of training is looked up, so each place is tried at 64 offsets.
        """
        train, test = self.span("train"), self.span("test")
        if len(test) < 2 * _PASSAGE:
            return 0.0
        starts = np.linspace(test.start, test.stop - 2 * _PASSAGE, 256, dtype=np.int64).tolist()
        texts = [self._read(start, start + 2 * _PASSAGE) for start in starts]
        places = [{text[at : at + _PASSAGE] for at in range(_PASSAGE)} for text in texts]
        wanted, seen = set().union(*places), set()
        for start in train[:: 16 * _BLOCK]:
            block = self._read(start, min(train.stop, start + 16 * _BLOCK))
            seen |= wanted.intersection(_passages(block))
        return sum(bool(place & seen) for place in places) / len(places)

    def _read(self, start: int, stop: int) -> bytes:
        pieces = []
        while start < stop:
            index = bisect_right(self.starts, start) - 1
            file, offset = self.files[index], start - self.starts[index]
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

    found, seen = [], set()
    for folder, inner, names in os.walk(root, onerror=fail, followlinks=not library):
        if (real := Path(folder).resolve()) in seen:  # a link may lead back up
            inner.clear()
            continue
        seen.add(real)
        if "runs" in inner and _holds_results(real):
            if folder != str(root):
                inner.clear()
                continue
            inner[:], names = (
                [n for n in ns if not _OUTPUTS.fullmatch(n)] for ns in (inner, names)
            )
        left_out = {"__pycache__", *(_NOT_THE_LIBRARY if library else ())}
        inner[:] = [name for name in inner if name not in left_out and not name.startswith(".")]
        if library:  # without the files that describe this machine's build
            inner[:] = [name for name in inner if not name.startswith("config-")]
            names = [n for n in names if n.endswith(".py") and not n.startswith("_sysconfig")]
        found += [f"{folder}{os.sep}{name}" for name in names if not name.startswith(".")]
    return sorted(found)


def _holds_results(folder: Path) -> bool:
    return (folder / "runs" / ".locks").is_dir() or any(folder.glob("runs/*/run.json"))


def _named_like_splits(files: tuple[_File, ...]) -> list[str]:
    """Files or folders side by side, whose names differ only in a word such as train or test."""
    alike: dict[str, dict[str, None]] = defaultdict(dict)
    for file in files:
        parts = Path(file.path).parts
        for depth, part in enumerate(parts):
            if _SPLIT_WORD.search(part.lower()):
                alike[f"{parts[:depth]}{_SPLIT_WORD.sub('*', part.lower())}"][part] = None
    for names in alike.values():
        if len(names) > 1 and any("train" in name.lower() for name in names):
            return list(names)
    return []


def _if_not_text(sample: bytes) -> str | None:
    decoded = sample.decode(errors="replace")
    if decoded.count("\0") + decoded.count("\ufffd") < 0.01 * len(sample) or len(sample) < 256:
        return None
    # In text of any 8-bit encoding, bytes at even and odd offsets have the same distribution.
    pairs = np.frombuffer(sample, np.uint8, len(sample) // 2 * 2).reshape(-1, 2)
    even, odd = (np.bincount(column, minlength=256) / len(pairs) for column in pairs.T)
    noise = (np.count_nonzero(even + odd) / len(pairs)) ** 0.5
    if np.abs(even - odd).sum() / 2 > 0.05 + noise:
        return "UTF-16 or 16-bit token ids, whose bits per byte are not those of UTF-8 text"
    if len(zlib.compress(sample)) > 0.98 * len(sample):
        return "random or compressed bytes, which no model can predict"
    return None


def _passages(text: bytes) -> list[bytes]:
    return np.frombuffer(text, f"V{_PASSAGE}", len(text) // _PASSAGE).tolist()


def _digest(file: _File) -> str:
    digest = hashlib.sha256()
    with Path(file.path).open("rb") as source:
        while block := source.read(16 * _BLOCK):
            digest.update(block)
    return digest.hexdigest()
