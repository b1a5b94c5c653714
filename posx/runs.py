"""The only code that knows the files of a run. docs/runs.md describes them. Imports no torch."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import yaml
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from posx import files
from posx.errors import FileError, InputError, PosxError, suggest, warn
from posx.plugins import Plugin
from posx.records import FORMAT_VERSION, CurvePoint, RunRecord, Score, ScoreRequest

if TYPE_CHECKING:
    from torch import Tensor

    from posx.config.resolved import Config

Model = TypeVar("Model", bound=BaseModel)
_RECORD = "run.json"


class NewerFormat(FileError):
    exit_code = 2


class Busy(PosxError):
    """Another process holds the run."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def results(self) -> "Results | None":
        """The results folder that it lies in, unless it was moved out of one."""
        parent = self.path.parent if self.path.parent.name == "runs" else self.path.resolve().parent
        return Results(parent.parent) if parent.name == "runs" else None

    def exists(self) -> bool:
        return self.path.exists()

    def locked(self) -> AbstractContextManager[None]:
        """Raises Busy at once if another process holds the run."""
        # Beside the folder, so that it can be held before the run exists and while it is replaced.
        return _holding(self.path.parent / ".locks" / self.path.name, wait=False)

    # The methods that write need the lock.

    def create(self, config: "Config") -> None:
        """The folder appears whole, or not at all."""
        draft = RunFolder(files.temporary_beside(self.path))
        try:
            for kind, plugin in config.plugins.items():
                files.write_atomically(draft.path / config.to_dict()[kind]["name"], plugin.source)
            draft._write_record(
                RunRecord(
                    format_version=FORMAT_VERSION,
                    name=config.name,
                    settings=config.to_dict(),
                    code=config.code,
                    encoding_label=config.encoding.label,
                    task_label=config.task.label,
                    note=config.encoding.cls.note,
                )
            )
            with files.writing(self.path):
                draft.path.rename(self.path)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def remove(self) -> None:
        doomed = files.temporary_beside(self.path)
        with files.writing(self.path):
            self.path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)

    def remove_leftovers(self) -> None:
        """Delete what a killed writer left."""
        pattern = f".*{files.TEMPORARY_SUFFIX}"
        for path in self.path.glob(pattern):
            path.unlink(missing_ok=True)
        for path in self.path.parent.glob(f".{self.path.name}{pattern}"):
            shutil.rmtree(path, ignore_errors=True)

    def read_record(self) -> RunRecord:
        path = self.path / _RECORD
        data = files.read_json(path)
        version = data.get("format_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormat(
                f"{path}: run {self.path.name} has format {version}, and this posx reads up to "
                f"format {FORMAT_VERSION}; upgrade posx"
            )
        return _parse(RunRecord, data, path)

    def update(self, **changes: Any) -> RunRecord:
        old = self.read_record()
        new = old.model_copy(update=changes)
        if new != old:
            self._write_record(new)
        return new

    def _write_record(self, record: RunRecord) -> None:
        # config.yaml is for people. posx reads the copy in run.json, so one rename commits both.
        text = yaml.safe_dump(record.settings, sort_keys=False, default_flow_style=None)
        files.write_atomically(self.path / "config.yaml", text)
        files.write_json(self.path / _RECORD, record.model_dump(mode="json"))

    def read_plugins(self, trust_code: bool) -> dict[str, Plugin]:
        record, plugins = self.read_record(), {}
        for kind in ("encoding", "task"):
            name = Path(record.settings[kind]["name"]).name
            if name.endswith(".py"):
                plugin = plugins[kind] = Plugin.read(self.path / kind / name)
                if plugin.sha256 != record.code.get(kind):
                    raise files.damaged(Path(plugin.path), "the run was trained with other code")
                plugin.require_trust(trust_code)
        return plugins

    @property
    def weights_path(self) -> Path:
        return self.path / "weights.safetensors"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.safetensors"

    def write_tensors(self, path: Path, tensors: "dict[str, Tensor]", **notes: Any) -> None:
        from safetensors.torch import save

        # Copies, since safetensors refuses tensors that share memory.
        apart = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
        notes["run"] = self.read_record().name
        files.write_atomically(path, save(apart, {"posx": json.dumps(notes)}))

    def read_tensors(self, path: Path) -> "tuple[dict[str, Tensor], dict[str, Any]]":
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, framework="pt") as file:
                notes = json.loads((file.metadata() or {}).get("posx", "{}"))
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except OSError as error:
            raise FileError(f"can't read {path}: {error.strerror or 'no such file'}") from error
        except (SafetensorError, ValueError) as error:
            raise files.damaged(path, "it is not a whole safetensors file") from error
        if notes.get("run") != self.read_record().name:
            raise files.damaged(path, "it was not written by this run")
        return tensors, notes

    def write_curve(self, curve: list[CurvePoint]) -> None:
        lines = "".join(f"{point.model_dump_json()}\n" for point in curve)
        files.write_atomically(self.path / "curve.jsonl", lines)

    def read_curve(self) -> list[CurvePoint]:
        path = self.path / "curve.jsonl"
        if not path.exists():
            return []
        try:
            return [CurvePoint.model_validate_json(x) for x in files.read_bytes(path).splitlines()]
        except ValidationError as error:
            raise files.damaged(path, "a line is not a point of a training curve") from error

    def write_score(self, score: Score) -> None:
        files.write_json(self._score_path(score.request), score.model_dump(mode="json"))

    def read_score(self, request: ScoreRequest, name: str) -> Score | None:
        """None if it is missing or damaged: either way it can be scored again."""
        path = self._score_path(request)
        try:
            return self._read_score(path, name) if path.exists() else None
        except FileError as error:
            warn(str(error))
            return None

    def read_scores(self, name: str) -> tuple[list[Score], list[str]]:
        """The scores, and a message for each file that is none."""
        scores, problems = [], []
        for path in sorted((self.path / "scores").glob("[!.]*")):
            try:
                scores.append(self._read_score(path, name))
            except FileError as error:
                problems.append(str(error))
        return scores, problems

    def _read_score(self, path: Path, name: str) -> Score:
        score = _parse(Score, files.read_json(path), path)
        if score.run != name or path.stem != score.request.key:
            raise files.damaged(path, "it holds another run's score, or another length's")
        return score

    def _score_path(self, request: ScoreRequest) -> Path:
        return self.path / "scores" / f"{request.key}.json"


@dataclass(frozen=True)
class Results:
    """A results folder."""

    path: Path

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / "runs" / name)

    def runs(self) -> list[RunFolder]:
        paths = sorted((self.path / "runs").glob("[!.]*"))
        return [RunFolder(path) for path in paths if path.is_dir()]

    def locked(self, purpose: str) -> AbstractContextManager[None]:
        """Waits for any other process that is doing the same thing to this folder."""
        return _holding(self.path / "runs" / ".locks" / f".{purpose}", wait=True)

    def check_usable(self) -> None:
        blocking = next((p for p in (self.path, *self.path.parents) if p.exists()), None)
        if blocking and not blocking.is_dir():
            raise InputError(f"--out {self.path}: {blocking} is a file; name a folder")

    def find(self, reference: str | Path, also: Sequence[str] = ()) -> RunFolder:
        """By path, by name, or by the start of a name if only one run has it.

        `also` lists other words that the user might have meant.
        """
        if (Path(reference) / _RECORD).exists():
            return RunFolder(Path(reference))
        names = [run.path.name for run in self.runs()]
        matches = [name for name in names if name.startswith(str(reference))]
        if len(matches) == 1 or str(reference) in matches:
            return self.run(matches[0])
        if matches:
            raise InputError(f"'{reference}' starts several runs' names: {', '.join(matches[:6])}")
        hint = suggest(str(reference), [*names, *also])
        raise InputError(f"no run '{reference}' in {self.path / 'runs'}; {hint}")

    def mark_latest(self, name: str) -> None:
        files.write_atomically(self.path / "runs" / ".latest", name)

    def latest(self) -> RunFolder:
        """The run last asked of `posx train`."""
        path = self.path / "runs" / ".latest"
        if path.exists():
            return self.find(Path(files.read_bytes(path).decode(errors="replace").strip()).name)
        fix = "name a run, or pass --all" if self.runs() else "run `posx train --config rope.yaml`"
        raise InputError(f"`posx train` has not been run with --out {self.path}; {fix}")


@contextmanager
def _holding(path: Path, wait: bool) -> Iterator[None]:
    """The system frees the lock when its holder dies, so it is never stale."""
    lock = FileLock(path, timeout=-1 if wait else 0)
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise Busy(f"another posx is working on {path.name}") from None
    try:
        yield
    finally:
        lock.release()


def lies_in_a_run(path: Path) -> bool:
    return any((folder / _RECORD).exists() for folder in path.resolve().parents[:2])


def _parse(kind: type[Model], data: Any, path: Path) -> Model:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the file"
        raise files.damaged(path, f"{key}: {first['msg']}") from error
