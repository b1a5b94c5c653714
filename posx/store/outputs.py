"""Writing reports among the user's own files.

A folder keeps a record of the name and hash of each file that posx wrote in it. Only a file that
still has that hash is ever overwritten or removed.
"""

import hashlib
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path

from posx.errors import FileError, warn
from posx.store import files

_RECORD = ".posx-outputs.json"
_PREFIX = "posx-"
# Names that a user may well have given to files of their own.
_COMMON_NAMES = "results.csv results.json summary.json report.md report.tex report.html".split()


def own_path(folder: Path, name: str) -> Path:
    """Where posx keeps this file: as `posx-NAME`, if a file of the user's has or had the name."""
    renamed = folder / f"{_PREFIX}{name}"
    return renamed if renamed.exists() else folder / name


def write(
    folder: Path,
    contents: Mapping[str, str | bytes],
    replaces: Collection[str] = (),
    has_report: bool = False,
    keep: Collection[str] = (),
) -> list[Path]:
    """Write files by their paths within the folder, and return where they went.

    `replaces` names subfolders in which posx's other files are out of date. `has_report` says
    that results.csv holds rows of posx, which matters if there is no record of it. The old
    versions of the files in `keep` are backed up, even if they are posx's.
    """
    record = _read_record(folder, has_report)
    fresh = {}
    displaced = []
    for name, content in contents.items():
        path = _destination(folder, name, record)
        fresh[path] = content.encode() if isinstance(content, str) else content
        present = _hash_of(path)
        is_posxs = name not in keep and present == record.get(path)
        if path.exists() and present != _hash(fresh[path]) and not is_posxs:
            displaced.append(path)
    _back_up(folder, displaced)
    stale = [p for p in record if p not in fresh and p.relative_to(folder).parts[0] in replaces]
    for path in stale:
        if _hash_of(path) == record.pop(path):
            with files.writing(path):
                path.unlink()
    # The record comes first, so that an interruption can't make a new file seem the user's.
    record |= {path: _hash(content) for path, content in fresh.items()}
    names = {path.relative_to(folder).as_posix(): known for path, known in record.items()}
    files.write_json(folder / _RECORD, names)
    for path, content in fresh.items():
        files.write_atomically(path, content)
    return list(fresh)


def _read_record(folder: Path, has_report: bool) -> dict[Path, str]:
    """A report that has no record keeps its paths, with hashes that match no file."""
    try:
        stored = files.read_json(folder / _RECORD)
    except FileError:
        stored = None
    record = {}
    for name, known in stored.items() if isinstance(stored, dict) else ():
        path = Path(name)
        if path.parts and not path.anchor and ".." not in path.parts:
            record[folder / path] = known
    if has_report and own_path(folder, "results.csv") not in record:
        record |= {own_path(folder, name): "unknown" for name in _COMMON_NAMES}
    return record


def _destination(folder: Path, name: str, record: Mapping[Path, str]) -> Path:
    if name not in _COMMON_NAMES:
        return folder / name
    path = own_path(folder, name)
    if path.name == name and path.exists() and path not in record:
        renamed = folder / f"{_PREFIX}{name}"
        warn(f"posx did not write {path}, so it is left as it is; see {renamed} instead")
        return renamed
    return path


def _back_up(folder: Path, paths: list[Path]) -> None:
    """They are moved, so that the paths which a paper includes stay current."""
    if not paths:
        return
    homes = (folder / "backups" / str(number) for number in count(1))
    home = next(path for path in homes if not path.exists())
    for path in paths:
        moved = home / path.relative_to(folder)
        with files.writing(moved):
            moved.parent.mkdir(parents=True, exist_ok=True)
            path.rename(moved)
    listed = ", ".join(path.relative_to(folder).as_posix() for path in paths[:3])
    if len(paths) > 3:
        listed += f" and {len(paths) - 3} more"
    warn(
        f"moved {listed} to {home}, since posx never overwrites an edit, a score, or a file "
        "that it has no record of writing"
    )


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hash_of(path: Path) -> str:
    """Empty for what is not a file."""
    return _hash(files.read_bytes(path)) if path.is_file() else ""
