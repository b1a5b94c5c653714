"""The text of one file: plain, JSON Lines or parquet, and perhaps compressed."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from posx.errors import InputError, suggest

BLOCK = 2**18  # bytes or characters that are held at a time
_HEAD = 4096  # bytes


def _open_zstd(path: str) -> Any:
    import pyarrow  # which takes a while, and most corpora don't need

    return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))


_OPENERS: dict[str, Callable[[str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_ARCHIVES = (".7z", ".tar", ".tgz", ".zip")
_OTHER_TABLES = (".arrow", ".csv", ".tsv")
_LFS_POINTER = b"version https://git-lfs."
# Files that are valid UTF-8 and still no plain text, by their start.
_NOT_TEXT = {
    r"[^\0]*\0": "holds zero bytes, as token ids do, and UTF-16 with no byte-order mark; "
    "give the text itself, as UTF-8",
    r"(?:[\s,\[\]]*\d+\b){64}[\d\s,\[\]]*\Z": "holds only numbers, such as token ids; "
    "give the text itself",
    r'\{"[^"\n]+": ?': "holds JSON; if it is JSON Lines, end its name in .jsonl",
}


def holds_records(path: str) -> bool:
    return _format(path) in (*_JSON_LINES, ".parquet")


def read_text(path: str, field: str) -> Iterator[bytes]:
    """In pieces of UTF-8, with \\n between lines. `field` is the one to take from each record."""
    try:
        for piece in _pieces(path, field):
            yield piece.encode(errors="replace")  # JSON can spell half of a character
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not text in UTF-8, or in UTF-16 with a byte-order mark: it holds "
            f"{error.object[max(0, error.start - 12) : error.end]!r}. If it is text in another "
            "encoding, save it as UTF-8"
        ) from error
    except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"can't read {path}: {error}") from error


def _format(path: str) -> str:
    """The suffix before that of any compression."""
    name = Path(path.lower())
    if name.suffix in _OPENERS:
        return Path(name.stem).suffix
    return name.suffix


def _pieces(path: str, field: str) -> Iterator[str]:
    kind = _format(path)
    with Path(path).open("rb") as stored:
        if stored.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer; fetch its data with `git lfs pull`")
    if kind in _ARCHIVES:
        raise InputError(f"{path} is an archive; unpack it, or move it elsewhere")
    if kind in _OTHER_TABLES:
        raise InputError(f"{path} is a table; save it as JSON Lines or parquet, or move it")
    if kind == ".parquet":
        yield from _documents(_parquet_records(path, field), path, field)
    elif kind in _JSON_LINES:
        yield from _documents(_json_records(path), path, field)
    else:
        yield from _plain_text(path)


def _open_text(path: str) -> io.TextIOWrapper:
    opener = _OPENERS.get(Path(path).suffix.lower())
    source = opener(path) if opener else Path(path).open("rb")  # noqa: SIM115
    is_wide = source.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(source, "utf-16" if is_wide else "utf-8-sig")


def _plain_text(path: str) -> Iterator[str]:
    with _open_text(path) as source:
        piece = source.read(_HEAD)
        for start, problem in _NOT_TEXT.items():
            if re.match(start, piece):
                raise InputError(f"{path} {problem}")
        while piece:
            yield piece
            piece = source.read(BLOCK)


def _json_records(path: str) -> Iterator[dict[str, Any]]:
    with _open_text(path) as source:
        for number, line in enumerate(source, 1):
            if line.isspace():
                continue
            try:
                record = json.loads(line)
            except json.JSONDecodeError:
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{path}:{number} is not a whole JSON object, as each line of JSON Lines must "
                    "be; mend the file, or move it elsewhere"
                )
            yield record


def _parquet_records(path: str, field: str) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=BLOCK, pre_buffer=False) as table:
        columns = [field] if field in table.schema_arrow.names else None  # all, for the message
        for batch in table.iter_batches(64, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def _documents(records: Iterator[dict[str, Any]], path: str, field: str) -> Iterator[str]:
    """Each ends with a line break."""
    for number, record in enumerate(records, 1):
        if field not in record:
            raise InputError(
                f"record {number} of {path} has no field '{field}'; name the one with the text "
                f"as task.field, and {suggest('', record)}"
            )
        text = record[field]
        if text is None:
            continue
        if not isinstance(text, str):
            raise InputError(
                f"'{field}' in record {number} of {path} is {type(text).__name__}, not text; "
                "name a field of text as task.field"
            )
        yield text.replace("\r\n", "\n").removesuffix("\n") + "\n"
