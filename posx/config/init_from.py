"""`train.init_from`: finding the run that another starts from, and checking that it fits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import torch

from posx.config.components import Component
from posx.config.identity import across_seeds, digest, is_named, spell
from posx.config.run_config import Config
from posx.config.sections import Parent
from posx.config.settings import Settings
from posx.errors import OptionError, warn

KEY = "train.init_from"
_NAMES_A_HASH = re.compile(r"-s\d+-[0-9a-f]+$")
_NAMES_A_SEED = re.compile(r"-s\d+(-[0-9a-f]*)?$")


def choose(child: Settings, runs: Sequence[Config]) -> Config | None:
    """The one of these runs that the child's `train.init_from` means."""
    reference = str(child.train.init_from)
    found = [run for run in runs if reference == run.label or is_named(run.name, reference)]
    if not _NAMES_A_SEED.search(reference):
        found = [config for config in found if config.seed == child.seed]
    if not _NAMES_A_HASH.search(reference):
        # Or the same config, run again, could take its own earlier run for the parent.
        found = [config for config in found if config.label == reference or not config.parent]
    preferences: list[Callable[[Config], bool]] = [
        lambda config: config.label == reference,
        lambda config: config.parent is None,
        lambda config: config.task.label == child.task.label,
        lambda config: is_same(config.encoding, child.encoding),
        lambda config: config.encoding.label == child.encoding.label,
    ]
    for is_preferred in preferences:
        found = [config for config in found if is_preferred(config)] or found
    if len(names := list(dict.fromkeys(config.name for config in found))) > 1:
        raise OptionError(KEY, f"'{reference}' could be {' or '.join(names[:4])}; name one in full")
    return found[0] if found else None


def with_parent(child: Settings, parent: Config) -> Settings:
    """With what a run keeps of its parent in place of the reference to it."""
    if parent.pretrained:
        problem = (
            f"{parent.encoding_label} is a pretrained model, which posx scores but can't train"
        )
        raise OptionError(KEY, f"{problem}; start from a run that posx trained")
    summary = Parent(
        run=parent.name,
        encoding=parent.encoding.label,
        family=digest(across_seeds(parent.to_dict(), parent.code)),
        seed=parent.seed,
        length=parent.longest_trained,
        steps=parent.train.steps + (parent.parent.steps if parent.parent else 0),
        same_encoding=is_same(parent.encoding, child.encoding),
        sized_for=parent.sizes.train_length,
        label=parent.label or "",
    )
    # A trained model needs no easy start.
    growth = child.train.growth_share if "train.growth_share" in child.written else 0
    train = child.train.model_copy(update={"init_from": summary, "growth_share": growth})
    return replace(child, train=train, encoding=with_defaults_of(parent.encoding, child.encoding))


def is_same(one: Component, other: Component) -> bool:
    """Whether the trained parameters of one mean something to the other, options aside."""
    ours, theirs = ([part.cls for part in (c, *c.parts)] for c in (one, other))
    return [_source(cls) for cls in ours] == [_source(cls) for cls in theirs]


def _source(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__name__  # a plug-in's module is named by its hash


def with_defaults_of(parent: Component, child: Component) -> Component:
    """Defaults that follow the training length keep the parent's values, so that tables fit."""
    if not is_same(parent, child):
        return child
    kept = {
        k: getattr(parent.options, k) for k in parent.derived if getattr(child.options, k) is None
    }
    if child.parts:
        kept["parts"] = list(map(with_defaults_of, parent.parts, child.parts))
    return child.with_options(**kept)


def check_fit(parent: Config, child: Config) -> None:
    def refuse(key: str, problem: str) -> OptionError:
        return OptionError(key, f"this can't start from {parent.name}, {problem}")

    for key, value in parent.model.model_dump(exclude={"init_std"}).items():
        if getattr(child.model, key) != value:
            raise refuse(f"model.{key}", f"which has model.{key}={spell(value)}")
    if parent.build_task().vocabulary() != child.build_task().vocabulary():
        raise refuse("task", f"whose task, {parent.task.label}, has another vocabulary")
    if not is_same(parent.encoding, child.encoding):
        if child.train.extend:
            raise refuse("train.extend", f"whose encoding is {parent.encoding.label}")
        _warn_if_edited(parent, child)
        return
    if parent.train.extend and not child.train.extend:
        raise refuse(KEY, f"which was extended; set train.extend: {parent.train.extend}")
    with torch.random.fork_rng(devices=[]):
        old, new = (c.encoding.cls(c.encoding.options, c.sizes) for c in (parent, child))
    try:
        new.load_parent_state(old.state_dict())
    except RuntimeError as error:
        raise refuse(
            "encoding", f"whose {parent.encoding.label} has tables of other sizes"
        ) from error


def _warn_if_edited(parent: Config, child: Config) -> None:
    """Another encoding is meant to start afresh, but an edited file looks like the same one."""
    for old, new in product(*((c.encoding, *c.encoding.parts) for c in (parent, child))):
        alike = old.name == new.name or old.cls.__name__ == new.cls.__name__
        if alike and old.plugin and new.plugin and old.plugin.sha256 != new.plugin.sha256:
            warn(
                f"{new.plugin.path} is not the code that {parent.name} was trained with, so the "
                f"encoding's trained parameters are dropped; to keep them, use {old.plugin.path}"
            )
