"""One run's config, with every default filled in, and the scores that it asks for."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from posx.config.components import Component
from posx.config.identity import (
    DATA_KEY,
    TRAINING_REVISION,
    Examples,
    ScoreRequest,
    describe_options,
    short_hash,
    training_settings,
)
from posx.config.methods import method_named
from posx.config.plugins import Plugin
from posx.config.pretrained import ModelCard
from posx.config.sections import ModelSettings, Parent, TrainSettings
from posx.config.validation import validate
from posx.encodings.base import Sizes
from posx.encodings.methods import Method, Window, applies
from posx.encodings.positions import longest_input
from posx.errors import OptionError
from posx.tasks.base import Task
from posx.tasks.metrics import METRICS
from posx.tasks.text import Text

# Ends a path in `eval.task`, and is the hash of the data there: other.txt@1a2b3c4d.
DATA_TAG = re.compile(r"@[0-9a-f]{8}$")


@dataclass(frozen=True)
class Evaluation:
    lengths: list[int]
    examples: Examples
    seed: int
    extend: list[str]
    task: list[dict[str, Any]]
    every: int | None = None
    # Users' test-time methods, by their names in `extend`: the file's stem, hash and options.
    methods: dict[str, Plugin] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Without users' methods, so that nothing runs their code again unasked."""
        kept = {key: value for key, value in vars(self).items() if key != "methods"}
        return {**kept, "extend": [name for name in self.extend if name not in self.methods]}


@dataclass(frozen=True)
class Config:
    encoding: Component
    task: Component
    label: str | None
    seed: int
    model: ModelSettings
    train: TrainSettings
    eval: Evaluation
    sizes: Sizes
    recipe: int  # where the defaults came from; the values are in the name, and this is not
    data: str | None = None  # the fingerprint of any data that the task reads
    parent_folder: str | None = None  # unless the parent is a run of the same grid
    training_revision: int = TRAINING_REVISION  # a stored run keeps its own

    def to_dict(self) -> dict[str, Any]:
        """Plain values, which are valid as a config."""
        own = {"pretrained", "length", "precision"} if self.pretrained else None
        return {
            "recipe": self.recipe,
            "encoding": {"name": "pretrained"} if own else self.encoding.to_dict("encoding"),
            "task": self.task.to_dict("task"),
            "label": self.label,
            "seed": self.seed,
            "model": self.model.model_dump(include=own),
            "train": self.train.model_dump(include=own),
            "eval": self.eval.to_dict(),
        }

    @property
    def components(self) -> dict[str, Component]:
        return {**self.encoding.members("encoding"), "task": self.task}

    @property
    def plugins(self) -> dict[str, Plugin]:
        return {key: part.plugin for key, part in self.components.items() if part.plugin}

    @property
    def code(self) -> dict[str, int | str]:
        """What trains the run: revision numbers, and hashes of plug-ins and of data."""
        return {
            "training": self.training_revision,
            **{key: part.cls.revision for key, part in self.components.items()},
            **{key: plugin.sha256 for key, plugin in self.plugins.items()},
            **({DATA_KEY: self.data} if self.data else {}),
        }

    @cached_property
    def name(self) -> str:
        readable = f"{self.encoding.name[:32]}-{self.task.name[:32]}-s{self.seed}"
        safe = re.sub(r"[^A-Za-z0-9_-]", "_", readable).lstrip("-")
        return f"{safe}-{short_hash(training_settings(self.to_dict(), self.code))}"

    @property
    def parent(self) -> Parent | None:
        return self.train.init_from if isinstance(self.train.init_from, Parent) else None

    @property
    def pretrained(self) -> ModelCard | None:
        return self.model.pretrained if isinstance(self.model.pretrained, ModelCard) else None

    @property
    def encoding_label(self) -> str:
        return (self.pretrained or self.encoding).label

    @property
    def longest_input(self) -> int:
        if self.pretrained and self.pretrained.has_position_table:
            return self.pretrained.length or 0
        return longest_input(self.encoding.options)

    @property
    def longest_trained(self) -> int:
        """Over this run and all that it starts from. Only a longer test is extrapolation."""
        return max(self.train.length, self.parent.length if self.parent else 0)

    @property
    def parameter_count(self) -> int:
        if self.pretrained:
            return self.pretrained.parameters
        own = self.encoding.parameter_count(self.sizes)
        return backbone_parameters(self.model, self.build_task()) + own

    def build_task(self, overrides: dict[str, Any] | None = None) -> Task:
        """`overrides` are those of an entry in `eval.task`, or of a score request."""
        overrides = overrides or {}
        if self.task.reads_data and isinstance(given := overrides.get("path"), str):
            paths = [options["path"] for options in self.eval.task if options.get("path")]
            path = {Path(path).name: path for path in paths}.get(given, given)
            overrides = {**overrides, "path": DATA_TAG.sub("", path)}
        task = build_task(self.task, overrides)
        if isinstance(task, Text):
            task.trained_on = list(self.texts_trained_on().values())
        return task

    def texts_trained_on(self) -> dict[str, Text]:
        """The run's own and its ancestors', by the fingerprints that their corpora had."""
        own = build_task(self.task, {})
        if self.pretrained or not isinstance(own, Text):
            return {}
        earlier = self.parent.corpora if self.parent else {}
        texts = {
            key: Text(Text.Options.model_validate(options)) for key, options in earlier.items()
        }
        return {**texts, str(self.data): own}

    def method(self, name: str) -> Method:
        """One of `eval.extend`."""
        return method_named(name, self.eval.methods.get(name))

    def plain_request(self, length: int) -> ScoreRequest:
        return ScoreRequest(length, self.eval.examples, self.eval.seed)

    def score_requests(self) -> list[ScoreRequest]:
        """Every score that `eval` asks of this run, the training length first."""
        lengths = dict.fromkeys([self.longest_trained, *self.eval.lengths])
        plain = [self.plain_request(length) for length in lengths]
        methods = filter(self._can_extend, self.eval.extend)
        requests = [
            *plain,
            *(replace(request, extend=method) for method in methods for request in plain),
            *(
                replace(request, task=changes)
                for changes in filter(None, map(self._task_changes, self.eval.task))
                for request in plain
                if self.build_task(changes).min_length <= request.length
            ),
        ]
        return list(dict.fromkeys(requests))

    def left_out(self) -> list[str]:
        """Says which of the variants that `eval` asks for don't apply to this run."""
        notes = []
        task = self.task.name
        if methods := [name for name in self.eval.extend if not self._can_extend(name)]:
            tuned = f" as trained under {self.train.extend}" if self.train.extend else ""
            notes.append(
                f"extend {', '.join(methods)} does not apply to {self.encoding_label}{tuned}"
            )
        for options in self.eval.task:
            spelled = f"eval.task {describe_options(options)}"
            if not self.task.takes(options):
                notes.append(f"{spelled} does not apply to {task}")
            elif (least := self.build_task(options).min_length) > min(self.eval.lengths):
                notes.append(f"{spelled} does not apply to {task} below length {least}")
        return notes

    def _task_changes(self, options: dict[str, Any]) -> dict[str, Any]:
        """What an entry of `eval.task` changes. Data is known by its name and hash alone."""
        if not self.task.takes(options):
            return {}
        trained = self.task.options.model_dump(mode="json")
        changes = {key: value for key, value in options.items() if value != trained[key]}
        if self.task.reads_data and changes.get("path"):
            changes["path"] = Path(changes["path"]).name
        return changes

    def _can_extend(self, name: str) -> bool:
        if self.pretrained and not self.pretrained.rope:
            return False
        method = self.method(name).cls
        if self.train.extend and method is not Window:  # it is stretched already
            return False
        return applies(method, self.encoding.cls, self.encoding.options, self.model.layers)


def build_task(task: Component, overrides: dict[str, Any]) -> Task:
    options = task.options
    if overrides:
        options = validate(task.cls.Options, "", {**options.model_dump(), **overrides})
    built: Task = task.cls(options)
    for attribute in ("vocab_size", "min_length"):
        if not isinstance(getattr(built, attribute, None), int):
            raise OptionError("", f"{task.name} must set {attribute} to a whole number")
    if not built.report_metrics or not set(built.report_metrics) <= METRICS.keys():
        raise OptionError(
            "", f"{task.name}'s report_metrics must list some of {', '.join(METRICS)}"
        )
    return built


def backbone_parameters(model: ModelSettings, task: Task) -> int:
    """Without the encoding's."""
    width = model.width
    layer = (4 + 2 * model.ff_ratio + model.gate) * width**2 + 2 * width
    if model.canon:
        layer += 4 * (5 + model.ff_ratio) * width
    if model.sink:
        layer += model.heads
    return model.layers * layer + (2 * task.vocab_size + 1) * width
