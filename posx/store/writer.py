"""Writing a run's files, which only the holder of its lock can do."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from posx.config.plugins import RUN_RECORD
from posx.config.resolve import Config
from posx.store import files, tensors
from posx.store.files import holding
from posx.store.folders import RunFolder, plugin_paths
from posx.store.records import FORMAT_VERSION, RunRecord, Score
from posx.tasks.metrics import EXACT_MATCH


@contextmanager
def locked(folder: RunFolder) -> Iterator["RunWriter"]:
    """Raises Busy at once if another process holds the run."""
    # Beside the folder, so that it can be held before the run exists and while it is replaced.
    with holding(folder.path.parent / ".locks" / folder.path.name, wait=False):
        yield RunWriter(folder)


class RunWriter:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path = folder, folder.path

    def create(self, config: Config) -> None:
        """The folder appears whole, or not at all."""
        draft = files.temporary_beside(self.path)
        encoding, task = config.encoding, config.build_task()
        metrics = list(task.report_metrics)
        if config.pretrained:  # which has to guess the task's format, so few answers are whole
            metrics.sort(key=lambda key: key == EXACT_MATCH.key)
        record = RunRecord(
            format_version=FORMAT_VERSION,
            name=config.name,
            settings=config.to_dict(),
            code=config.code,
            encoding_label=config.encoding_label,
            task_label=config.task.label,
            note="; ".join(filter(None, (m.cls.note for m in (encoding, *encoding.parts)))),
            metrics=metrics,
            data=task.describe_data() if config.data else None,
        )
        try:
            for key, path in plugin_paths(record.settings).items():
                files.write_atomically(draft / path, config.plugins[key].source)
            _write_record(draft, record)
            with files.writing(self.path):
                draft.rename(self.path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def remove(self) -> None:
        doomed = files.temporary_beside(self.path)
        with files.writing(self.path):
            if self.path.is_symlink():
                self.path.unlink()
            else:
                self.path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)

    def remove_leftovers(self) -> None:
        """Delete what a killed writer left."""
        pattern = f".*{files.TEMPORARY_SUFFIX}"
        for path in self.path.glob(pattern):
            path.unlink(missing_ok=True)
        for path in self.path.parent.glob(f".{self.path.name}{pattern}"):
            shutil.rmtree(path, ignore_errors=True)

    def update(self, **changes: Any) -> None:
        old = self.folder.read_record()
        if (new := old.model_copy(update=changes)) != old:
            _write_record(self.path, new.model_copy(update={"format_version": FORMAT_VERSION}))

    def write_tensors(self, path: Path, values: tensors.Tensors, notes: dict[str, Any]) -> str:
        """Returns their checksum."""
        return tensors.write(path, self.folder.read_record().name, values, notes)

    def write_lines(self, path: Path, points: Sequence[BaseModel]) -> None:
        files.write_atomically(path, "".join(f"{point.model_dump_json()}\n" for point in points))

    def write_method(self, name: str, source: str) -> None:
        """Kept beside its scores for the record. posx never runs this copy."""
        files.write_atomically(self.path / "extend" / f"{name}.py", source)

    def write_score(self, score: Score, aside: bool) -> None:
        files.write_json(
            self.folder.score_path(score.request, aside), score.model_dump(mode="json")
        )


def _write_record(folder: Path, record: RunRecord) -> None:
    # config.yaml is for people. posx reads the copy in run.json, so one rename commits both.
    text = yaml.safe_dump(record.settings, sort_keys=False, default_flow_style=None)
    files.write_atomically(folder / "config.yaml", text)
    files.write_json(folder / RUN_RECORD, record.model_dump(mode="json"))
