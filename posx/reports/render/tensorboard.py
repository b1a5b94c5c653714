"""The curves of each run as TensorBoard logs."""

from pathlib import Path

from posx.errors import InputError
from posx.reports.data.rows import Row
from posx.reports.data.settings import what_differs
from posx.reports.data.sources import Sources
from posx.reports.text import file_stem
from posx.store import files

_FILES = "events.out.tfevents.*"


def write(sources: Sources, rows: list[Row], folder: Path) -> Path:
    try:
        from tensorboard.summary import Writer
    except ImportError:
        raise InputError("--tensorboard needs TensorBoard; run `pip install tensorboard`") from None
    shown = {row.run_key for row in rows}
    runs = [(run, row) for run, row in sources.folders if row.run_key in shown]
    differences = what_differs([(row.settings, row.code) for _, row in runs])
    for (run, row), different in zip(runs, differences, strict=True):
        stem = file_stem(row.run)
        with files.writing(folder):
            for old in [*folder.glob(f"{stem}/{_FILES}"), *folder.glob(f"{stem}/*/{_FILES}")]:
                old.unlink()
            writer = Writer(str(folder / stem / (different and file_stem(different))))
        for point in run.read_curve():
            writer.add_scalar("train/loss", point.loss, point.step)
            writer.add_scalar("train/lr", point.lr, point.step)
        for found in run.read_validation():
            for key in dict.fromkeys([*row.metrics.split(), "loss"]):
                writer.add_scalar(f"{key}/length_{found.length}", getattr(found, key), found.step)
        writer.close()
    return folder
