"""Finding and reading the files of runs. Imports no torch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from posx.config.identity import (
    PLAIN,
    ScoreRequest,
    is_named,
    longest_trained,
    parent_of,
)
from posx.config.plugins import RUN_RECORD, Plugin
from posx.config.sections import ReportSettings
from posx.errors import FileError, InputError, suggest, warn
from posx.store import files, migrate
from posx.store.files import holding
from posx.store.records import CurvePoint, RunRecord, Score, ValidationPoint

Model = TypeVar("Model", bound=BaseModel)


class Status(NamedTuple):
    """How far a run has got, and why if it has failed.

    pending -> started -> unscored -> done
                  |           |
                  +-----------+-> failed (tried again)
                  +-> diverged (kept until it is deleted)

    A fine-tuned run is outdated, and is trained again, once its parent has other weights.
    """

    state: Literal[
        "pending", "started", "unscored", "done", "failed", "diverged", "outdated", "unreadable"
    ]
    reason: str = ""

    @property
    def has_failed(self) -> bool:
        return self.state in ("failed", "diverged")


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

    def status(
        self, wanted: Sequence[ScoreRequest] = (), parent: "RunFolder | None" = None
    ) -> Status:
        """It is done once it has the `wanted` scores, by default any at the training length.

        A score that is not finite is still a score, and its row says so. `parent` is where
        the run's parent lies, if not beside it.
        """
        if not self.exists():
            return Status("pending")
        try:
            record = self.read_record()
        except FileError as error:
            return Status("unreadable", str(error))
        if parent := self._changed_parent(record, parent):
            reason = f"its parent, {parent.path.name}, has other weights now"
            return Status("outdated", reason)
        if record.failure:
            return Status(record.failure.status, record.failure.reason)
        if not record.trained:
            return Status("started" if record.provenance else "pending")
        if wanted:
            is_scored = all(self.read_score(request, record) for request in wanted)
        else:
            is_scored = any(
                _is_verdict(score, record) for score in self.read_scores(record.name)[0]
            )
        return Status("done" if is_scored else "unscored")

    def parent(self) -> "RunFolder | None":
        """Where the run that this one started from would be, in the same results folder."""
        with suppress(FileError):
            if parent := parent_of(self.read_record().settings):
                return RunFolder(self.path.parent / parent["run"])
        return None

    def _changed_parent(self, record: RunRecord, parent: "RunFolder | None") -> "RunFolder | None":
        """A child's name depends on its parent's config, which can train to other weights."""
        if not record.trained or not record.trained.parent_weights:
            return None
        parent = parent or self.parent()
        with suppress(FileError):
            if parent and (theirs := parent.read_record()).trained:
                is_same = theirs.trained.weights == record.trained.parent_weights
                if not is_same or parent._changed_parent(theirs, None):
                    return parent
        return None

    def read_record(self) -> RunRecord:
        path = self.path / RUN_RECORD
        return _parse(RunRecord, migrate.record(_read_fields(path), str(path)), path)

    def read_plugins(self, trust_code: bool) -> dict[str, Plugin]:
        record = self.read_record()
        plugins = {}
        for key, path in plugin_paths(record.settings).items():
            plugin = Plugin.read(self.path / path, stored=True)
            if plugin.sha256 != record.code.get(key):
                raise files.damaged(Path(plugin.path), "the run was trained with other code")
            plugin.require_trust(trust_code)
            plugins[key] = plugin
        return plugins

    @property
    def weights_path(self) -> Path:
        return self.path / "weights.safetensors"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def curve_path(self) -> Path:
        return self.path / "curve.jsonl"

    @property
    def validation_path(self) -> Path:
        return self.path / "validation.jsonl"

    def score_path(self, request: ScoreRequest, of_search: bool = False) -> Path:
        """A score that a search tried is kept apart, where no table reads it."""
        return self.path / ("searches" if of_search else "scores") / f"{request.key}.json"

    def read_curve(self) -> list[CurvePoint]:
        return _read_lines(CurvePoint, self.curve_path)

    def read_validation(self) -> list[ValidationPoint]:
        return _read_lines(ValidationPoint, self.validation_path)

    def read_position_losses(self) -> list[tuple[float, float]]:
        """Of the longest plain test that has them."""
        scores = self.read_scores(self.read_record().name)[0]
        plain = [s for s in scores if s.loss_by_position and s.request.variant == PLAIN]
        longest = max(plain, key=lambda s: (s.request.length, s.examples), default=None)
        return (longest and longest.loss_by_position) or []

    def read_score(
        self, request: ScoreRequest, record: RunRecord, of_search: bool = False
    ) -> Score | None:
        """None if it is missing, damaged or out of date: in each case it can be scored again."""
        path = self.score_path(request, of_search)
        if not path.exists():
            return None
        try:
            score = self._read_score(path, record.name)
        except FileError as error:
            warn(str(error))
            return None
        return None if _is_outdated(score, record) else score

    def read_scores(self, name: str) -> tuple[list[Score], list[str]]:
        """The scores, and a message for each file that is none."""
        scores = []
        problems = []
        for path in sorted((self.path / "scores").glob("[!.]*")):
            try:
                scores.append(self._read_score(path, name))
            except FileError as error:
                problems.append(str(error))
        return scores, problems

    def _read_score(self, path: Path, name: str) -> Score:
        score = _parse(Score, migrate.score(_read_fields(path)), path)
        if score.run != name or path.stem != score.request.key:
            raise files.damaged(path, "it holds another run's score, or another length's")
        return score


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
        return holding(self.path / "runs" / ".locks" / f".{purpose}", wait=True)

    def check_usable(self) -> None:
        try:
            blocking = next((p for p in (self.path, *self.path.parents) if p.exists()), None)
        except OSError as error:
            raise InputError(f"--out {self.path}: {error.strerror}") from error
        if blocking and not blocking.is_dir():
            raise InputError(f"--out {self.path}: {blocking} is a file; name a folder")

    def find(self, reference: str | Path, also: Sequence[str] = ()) -> RunFolder:
        """By path, by name, or by the first parts of a name if only one run has it.

        `also` lists other words that the user might have meant.
        """
        if (Path(reference) / RUN_RECORD).exists():
            return RunFolder(Path(reference))
        names = [run.path.name for run in self.runs()]
        matches = [name for name in names if is_named(name, str(reference))]
        if len(matches) == 1 or str(reference) in matches:
            return self.run(matches[0])
        if matches:
            raise InputError(f"'{reference}' starts several runs' names: {', '.join(matches[:6])}")
        hint = suggest(str(reference), [*names, *also])
        raise InputError(f"no run '{reference}' in {self.path / 'runs'}; {hint}")

    def keep_report_settings(self, look: ReportSettings | None) -> None:
        """A config's `report:` section, for all later tables. None keeps the last one."""
        if look is not None:
            files.write_json(self._report_settings_path, look.model_dump(exclude_defaults=True))

    def read_report_settings(self) -> ReportSettings:
        path = self._report_settings_path
        try:
            return _parse(ReportSettings, files.read_json(path) if path.is_file() else {}, path)
        except FileError as error:
            warn(str(error))
            return ReportSettings()

    @property
    def _report_settings_path(self) -> Path:
        return self.path / "runs" / ".report.json"

    def mark_latest(self, name: str) -> None:
        files.write_atomically(self.path / "runs" / ".latest", name)

    def latest(self) -> RunFolder:
        """The run last asked for alone, or else the only one."""
        path = self.path / "runs" / ".latest"
        if path.exists():
            return self.find(Path(files.read_bytes(path).decode(errors="replace").strip()).name)
        runs = self.runs()
        if not runs:
            raise InputError(
                f"there are no runs in {self.path}; run `posx train --config rope.yaml`"
            )
        if len(runs) > 1:
            raise InputError(
                f"there are {len(runs)} runs in {self.path}; name a run, or pass --all"
            )
        return runs[0]


def plugin_paths(settings: dict[str, Any]) -> dict[str, Path]:
    """Where in its folder a run keeps each plug-in, by the key that names it."""
    named = {kind: settings[kind]["name"] for kind in ("encoding", "task")}
    if named["encoding"] == "mix":
        parts = settings["encoding"]["parts"]
        named |= {f"encoding.parts.{index}": part["name"] for index, part in enumerate(parts)}
    return {key: Path(key, Path(name).name) for key, name in named.items() if name.endswith(".py")}


def _is_verdict(score: Score, record: RunRecord) -> bool:
    request = score.request
    is_as_trained = not request.extend and not request.task
    at_training_length = request.length == longest_trained(record.settings)
    return is_as_trained and at_training_length and not _is_outdated(score, record)


def _is_outdated(score: Score, record: RunRecord) -> bool:
    stored = migrate.StoredScore(
        score.revision,
        record.settings,
        score.request.variant,
        score.request.length,
        score.examples,
        score.token_accuracy,
        score.exact_match,
        score.chance,
        record.data,
    )
    return bool(score.outdated or migrate.missed_corrections(stored))


def _read_fields(path: Path) -> dict[str, Any]:
    fields = files.read_json(path)
    if not isinstance(fields, dict):
        raise files.damaged(path, "it holds no keys and values")
    return fields


def _read_lines(kind: type[Model], path: Path) -> list[Model]:
    if not path.exists():
        return []
    try:
        return [kind.model_validate_json(line) for line in files.read_bytes(path).splitlines()]
    except ValidationError as error:
        raise files.damaged(path, "a line is not a point of a training curve") from error


def _parse(kind: type[Model], data: Any, path: Path) -> Model:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the file"
        raise files.damaged(path, f"{key}: {first['msg']}") from error
