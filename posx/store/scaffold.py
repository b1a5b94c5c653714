"""The files that `posx init` writes for a new study."""

from pathlib import Path

from posx.config.presets import preset_files
from posx.store import files
from posx.store.folders import Results

_MAKEFILE = """\
# `make sweep` uses the GPUs if there are any. CONFIG names another sweep, and ARGS adds flags.
CONFIG ?= sweep.yaml
POSX ?= posx

.PHONY: sweep demo report
sweep:
\t$(POSX) sweep --config "$(CONFIG)" $(ARGS)

demo:
\t$(POSX) sweep --config demo.yaml --out results/demo $(ARGS)

report:
\t$(POSX) report $(ARGS)
"""


def create_study(folder: Path) -> dict[str, list[str]]:
    """The files that were written, and those that were there already."""
    Results(folder / "configs").check_usable()
    contents = {folder / "configs" / path.name: path.read_text("utf-8") for path in preset_files()}
    contents |= {folder / "Makefile": _MAKEFILE, folder / ".gitignore": "/results/\n"}
    kept = [path for path in contents if path.exists()]
    written = [path for path in contents if path not in kept]
    for path in written:
        files.write_atomically(path, contents[path])
    return {"written": list(map(str, written)), "kept": list(map(str, kept))}
