"""What to call each run, so that no two ways of training read alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from posx.config.identity import PLAIN, Variant, card_of, parent_of
from posx.reports.runs import Run, seeds_together
from posx.reports.settings import (
    ENCODING_KEYS,
    FINE_TUNING_KEYS,
    TASK_KEYS,
    Settings,
    differing_keys,
    fingerprint,
    grouped,
    is_under,
    named,
    recipe_defaults,
    spell_setting,
)
from posx.reports.text import paper_spelling, plain


@dataclass(frozen=True)
class Label:
    """That of runs which differ only in their seed."""

    run: Run  # the first of them
    task: str
    name: str  # the user's label, or else the encoding with its options
    parent: "Label | None"  # that of the run it was fine-tuned from, if the report has it
    keys: tuple[str, ...] = ()  # the settings that set it apart in its table

    def text(self, variant: Variant = PLAIN, for_paper: bool = False) -> str:
        """A paper has the field's spellings, such as RoPE. A user's own words stay as they are."""
        respell = paper_spelling if for_paper else str
        is_plugin = self.run.training["encoding.name"] == "plug-in"
        is_renamed = self.name not in (self.run.first.label, self.run.encoding)
        is_users = is_plugin or is_renamed or self.run.stored.get("label")
        text = self.name if is_users else respell(self.name)
        if variant != PLAIN:
            text += f" + {respell(str(variant))}"
        if self.run.parent:
            text += f", fine-tuned from {self.parent_text(for_paper)}"
            if method := self.run.training.get("train.extend"):
                text += f" under {respell(method)}"
        if self.keys:
            text += f", {self.run.spell(self.keys)}"
        return plain(text)

    def parent_text(self, for_paper: bool = False) -> str:
        stored = self.run.parent
        if not stored:
            return ""
        if self.parent:
            text = self.parent.text(for_paper=for_paper)
        else:
            text = stored.get("label") or stored["encoding"]
        if stored["seed"] != self.run.seed:
            text += f", seed {stored['seed']}"
        return f"({text})" if ", " in text else text


def label_runs(runs: Sequence[Run], names: Mapping[str, str]) -> dict[Run, Label]:
    """`names` gives other names for labels and tasks."""
    names = {key.lower(): plain(name) for key, name in names.items()}
    tasks = _task_titles(runs, names)
    by_name = {run.name: run for run in reversed(runs)}

    def place(seeds: list[Run]) -> tuple[int, str, int]:
        return _generation(seeds[0], by_name), tasks[seeds[0].task_version], seeds[0].train_length

    labels: dict[Run, Label] = {}
    # A table's fine-tuned rows are told from each other, once their parents have labels.
    for rivals in grouped(sorted(seeds_together(runs), key=place), place):
        bare = []
        for first, *_ in rivals:
            name = first.first.label
            parent = by_name.get(first.parent["run"]) if first.parent else None
            above = labels.get(parent) if parent else None
            bare.append(
                Label(first, tasks[first.task_version], names.get(name.lower(), name), above)
            )
        for seeds, label in zip(rivals, _told_apart(bare), strict=True):
            labels |= dict.fromkeys(seeds, label)
    return labels


def _generation(run: Run, by_name: Mapping[str, Run]) -> int:
    """How many times it has been fine-tuned, as far as these runs show."""
    ancestors = set()
    child: Run | None = run
    while child and child.parent and child.parent["run"] not in ancestors:
        ancestors.add(child.parent["run"])
        child = by_name.get(child.parent["run"])
    return len(ancestors)


def _task_titles(runs: Sequence[Run], names: Mapping[str, str]) -> dict[tuple[str, str], str]:
    """A task plug-in that was edited keeps its name, so its versions get their hashes."""

    def name_of(run: Run) -> str:
        return names.get(run.first.task_label.lower(), run.first.task_label)

    versions = {run.task_version: run for run in runs}.values()
    titles = {}
    for alike in grouped(versions, lambda run: name_of(run).replace(" ", "")):
        differing = differing_keys([run.training for run in alike])
        hidden = [key for key in differing if is_under(key, TASK_KEYS)]
        if len(alike) > 1 and not hidden:
            hidden = ["task"]
        for run in alike:
            titles[run.task_version] = ", ".join(filter(None, [name_of(run), run.spell(hidden)]))
    return titles


def _told_apart(labels: list[Label]) -> list[Label]:
    """After each name come the settings in which it differs from the others.

    A name that is the user's, or a pretrained model's, needs none while it is the only one.
    """
    rivals = []
    for alike in grouped(labels, lambda label: label.run.first.label):
        has_own_name = alike[0].run.stored.get("label") or alike[0].run.card
        if len(alike) > 1 or not has_own_name:
            rivals += [label.run for label in alike]
    found = distinguishing_keys([run.settings for run in rivals], ENCODING_KEYS + FINE_TUNING_KEYS)
    keys = dict(zip(rivals, found, strict=True))
    labels = [replace(label, keys=tuple(keys.get(label.run, ()))) for label in labels]
    # A user's label can hide the encoding's options, and an edited plug-in keeps its name.
    completed = {}
    for alike in grouped(labels, _as_read):
        hidden = differing_keys([label.run.training for label in alike])
        if len(alike) > 1 and not hidden:
            hidden = ["encoding"]
        for label in alike:
            completed[label.run] = replace(label, keys=tuple(dict.fromkeys([*label.keys, *hidden])))
    return [completed[label.run] for label in labels]


def _as_read(label: Label) -> tuple[str | None, ...]:
    """Equal for labels that read alike in any format."""
    parts = [label.name, label.parent_text(), label.run.spell(label.keys)]
    spelled = [paper_spelling(part).replace(" ", "") for part in parts]
    return *spelled, label.run.training.get("train.extend")


def distinguishing_keys(
    several: Sequence[Settings], without: Sequence[str] = ()
) -> list[list[str]]:
    """For each of these `named` settings, the keys that tell it from the others.

    What is off by default goes without saying, and among several recipes so do their defaults.
    """
    found: dict[int, list[str]] = {id(settings): [] for settings in several}
    for scope, comparable in _SCOPES.items():
        for alike in grouped(several, comparable):
            keys = [key for key in differing_keys(alike) if _scope(key) == scope]
            keys = [key for key in keys if not is_under(key, [*without, "recipe"])]
            for settings in alike:
                found[id(settings)] += keys
    defaults = {number: recipe_defaults(number) for number in {s["recipe"] for s in several}}
    mixed = len(defaults) > 1 and any(found.values())
    chosen = []
    for settings in several:
        default = defaults[settings["recipe"]]
        own = ["recipe"] if mixed else []
        for key in dict.fromkeys(found[id(settings)]):
            if settings.get(key) != default.get(key) or (key in default and not mixed):
                own.append(key)
        chosen.append(own)
    return chosen


def _task_and_recipe(settings: Settings) -> str:
    return fingerprint({k: v for k, v in settings.items() if is_under(k, ["task", "recipe"])})


# Among which runs a setting is compared. Options mean something only to their own encoding or
# task, and the default of the least length follows the task and the recipe.
_SCOPES = {
    "encoding": lambda settings: settings["encoding"],
    "task": lambda settings: settings["task"],
    "train.min_length": _task_and_recipe,
    "": lambda _: "",
}


def _scope(key: str) -> str:
    return next((scope for scope in _SCOPES if is_under(key, [scope, f"code.{scope}"])), "")


def what_differs(runs: Sequence[tuple[dict[str, Any], dict[str, Any]]]) -> list[str]:
    """For each run's stored settings and code: what its name leaves unsaid among these runs."""
    texts = {}
    # A pretrained model has hardly a setting in common with a tiny one.
    for kind in grouped(range(len(runs)), lambda index: bool(card_of(runs[index][0]))):
        several = [named(*runs[index]) for index in kind]
        found = distinguishing_keys(several, ["encoding.weights"])
        for index, settings, keys in zip(kind, several, found, strict=True):
            stored = runs[index][0]
            if parent := parent_of(stored):
                settings["train.init_from"] = parent["run"]
            label = stored.get("label") or Path(card_of(stored).get("name", "")).name
            changes = [spell_setting(settings, key) for key in keys]
            texts[index] = ", ".join(filter(None, [plain(label), *changes]))
    return [texts[index] for index in range(len(runs))]
