"""Which files of a results folder are posx's, and writing those among the user's own."""

import re
from collections.abc import Mapping
from pathlib import Path

from posx.errors import warn
from posx.store import files

# How each file that posx writes begins, in every release. A spreadsheet may have saved the CSV.
_OPENINGS = {
    "results.csv": r"([^\n]*\n)*?(?=[^\n]*\btask_label\b)(?=[^\n]*\bsettings\b)[^\n]*\brun\b",
    "results.json": r'\[\s*(\]\s*\Z|\{"run":.*"task_label":)',
    "summary.json": r'\{"cells": \[.*"choices": \[',
    "report.md": r"# posx results\r?\n",
    "report.tex": r"% Compiles alone, or through \\input",
    "report.html": r"\s*<!doctype html>.{0,300}<title>posx results</title>",
    "index.txt": r"(([\w.-]*-\d+-\w+|(posx-)*overview|[\w.-]{80})(-\d+)?\r?\n)*\Z",
}
_TABLE_OPENING = b"% Written by posx, for \\input."
_FIGURE_SUFFIXES = (".png", ".pdf")
_PREFIX = "posx-"


def own_path(folder: Path, name: str) -> Path:
    """Where posx keeps this file: as `posx-NAME`, if a file of the user's has or had the name."""
    path = folder / name
    if _renamed(path).exists() and _may_replace(_renamed(path), name):
        return _renamed(path)
    while not _may_replace(path, name):
        path = _renamed(path)
    return path


def write(folder: Path, name: str, text: str) -> Path:
    path = own_path(folder, name)
    if path.name != name and not path.exists():
        _warn_of_kept(folder / name, path)
    files.write_atomically(path, text)
    return path


def write_set(folder: Path, contents: Mapping[str, str | bytes], temporary: bool = False) -> Path:
    """Replace posx's files in tables/ or figures/, which a paper may include.

    A `temporary` view of the results deletes none of them, and names those that it changes.
    """
    own, written, changed = _own_files(folder), [], []
    for stem in dict.fromkeys(Path(name).stem for name in contents):
        parts = {folder / name: data for name, data in contents.items() if Path(name).stem == stem}
        wanted = next(iter(parts))
        own |= {path for path in parts if path.exists() and _is_undated_plot(path)}
        while any(path in written or (path.exists() and path not in own) for path in parts):
            parts = {_renamed(path): data for path, data in parts.items()}
        if (first := next(iter(parts))) != wanted and first not in own:
            _warn_of_kept(wanted, first)
        for path, data in parts.items():
            content = data.encode() if isinstance(data, str) else data
            changed += [path] if path in own and files.read_bytes(path) != content else []
            files.write_atomically(path, content)
            written.append(path)
    left = sorted(own - set(written))
    if temporary and changed:
        warn(
            f"this view changed {_listed(changed)}; a plain `posx report` restores the usual "
            f"files, and `posx report {folder.parent} --out OTHER` leaves them alone"
        )
    if left and not temporary:
        with files.writing(folder):
            for path in left:
                path.unlink()
        warn(
            f"deleted {_listed(left)}, which this report doesn't have; to keep an option such as "
            "--metric, put it in the config's `report:` section"
        )
    kept = [*written, *(left if temporary else [])]
    if figures := [path for path in [*kept, *left] if path.suffix in _FIGURE_SUFFIXES]:
        stems = dict.fromkeys(path.stem for path in figures if path in kept)
        write(folder, "index.txt", "".join(f"{stem}\n" for stem in stems))
    return folder


def _own_files(folder: Path) -> set[Path]:
    """A table says that it is posx's, and index.txt lists the figures."""
    present = {path for path in folder.glob("*") if path.is_file()}
    index = own_path(folder, "index.txt")
    stems = set(files.read_bytes(index).decode().split()) if index.exists() else set()
    return {
        path
        for path in present
        if (path.suffix == ".tex" and files.read_bytes(path).startswith(_TABLE_OPENING))
        or (path.suffix in _FIGURE_SUFFIXES and path.stem in stems)
    }


def _is_undated_plot(path: Path) -> bool:
    """A published folder has no index. Unlike most, posx's PDFs carry no date."""
    pdf = path.with_suffix(".pdf")
    content = files.read_bytes(pdf) if path.suffix in _FIGURE_SUFFIXES and pdf.is_file() else b""
    return b"(Matplotlib" in content and b"/CreationDate" not in content


def _may_replace(path: Path, name: str) -> bool:
    if not path.is_file():
        return not path.exists()
    # Without the null bytes, UTF-16 reads as ASCII does.
    text = files.read_bytes(path).replace(b"\0", b"").decode("ascii", errors="replace")
    return not text or re.match(_OPENINGS[name], text, re.DOTALL) is not None


def _renamed(path: Path) -> Path:
    return path.with_name(f"{_PREFIX}{path.name}")


def _listed(paths: list[Path]) -> str:
    return f"{', '.join(path.name for path in paths)} in {paths[0].parent}"


def _warn_of_kept(theirs: Path, ours: Path) -> None:
    warn(f"posx did not write {theirs}, so it is left as it is; see {ours} instead")
