"""`train.init_from`: finding the run that another starts from, and checking that it fits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from posx.config.components import Component
from posx.config.identity import across_seeds, is_named, short_hash, spell
from posx.config.run_config import Config
from posx.config.sections import Parent
from posx.config.settings import Settings
from posx.encodings.base import Encoding
from posx.errors import OptionError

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
        family=short_hash(across_seeds(parent.to_dict(), parent.code)),
        seed=parent.seed,
        length=parent.longest_trained,
        steps=parent.train.steps + (parent.parent.steps if parent.parent else 0),
        same_encoding=is_same(parent.encoding, child.encoding),
        sized_for=parent.sizes.train_length,
        label=parent.label or "",
        corpora={key: text.corpus_options for key, text in parent.texts_trained_on().items()},
    )
    # A trained model needs no easy start.
    growth = child.train.growth_share if "train.growth_share" in child.written else 0
    train = child.train.model_copy(update={"init_from": summary, "growth_share": growth})
    return replace(child, train=train, encoding=with_defaults_of(parent.encoding, child.encoding))


def is_same(one: Component, other: Component) -> bool:
    """Whether the trained parameters of one mean something to the other, options aside."""
    ours, theirs = ([part.cls for part in (c, *c.parts)] for c in (one, other))
    return [_source(cls) for cls in ours] == [_source(cls) for cls in theirs]


def _is_a_version(one: Component, other: Component) -> bool:
    """The same encoding, or an edit of its files."""
    ours, theirs = ([part.name for part in (c, *c.parts)] for c in (one, other))
    return ours == theirs or is_same(one, other)


def _source(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__name__  # a plug-in's module is named by its hash


def with_defaults_of(parent: Component, child: Component) -> Component:
    """Defaults that follow the training length keep the parent's values, so that tables fit."""
    if not _is_a_version(parent, child):
        return child
    unset = [key for key, value in child.options if value is None]
    kept = {key: getattr(parent.options, key) for key in unset if key in parent.derived}
    if child.parts:
        kept["parts"] = list(map(with_defaults_of, parent.parts, child.parts))
    return child.with_options(**kept)


def fitted(parent: Config, child: Config) -> Config:
    """The child, with a record of what it inherits. Raises OptionError if it can't start there."""

    def refuse(key: str, problem: str) -> OptionError:
        return OptionError(key, f"this can't start from {parent.name}, {problem}")

    for key, value in parent.model.model_dump(exclude={"init_std"}).items():
        if getattr(child.model, key) != value:
            raise refuse(f"model.{key}", f"which has model.{key}={spell(value)}")
    if parent.build_task().vocabulary() != child.build_task().vocabulary():
        raise refuse("task", f"whose task, {parent.task.label}, has another vocabulary")
    if _is_a_version(parent.encoding, child.encoding):
        if parent.train.extend and not child.train.extend:
            raise refuse(KEY, f"which was extended; set train.extend: {parent.train.extend}")
    elif child.train.extend:
        raise refuse("train.extend", f"whose encoding is {parent.encoding.label}")
    if not is_same(parent.encoding, child.encoding):
        return _with_matching_parameters(parent, child)
    try:
        _built(child).load_parent_state(_built(parent).state_dict())
    except RuntimeError as error:
        problem = f"whose {parent.encoding.label} has tables of other sizes"
        raise refuse("encoding", problem) from error
    return child


def _with_matching_parameters(parent: Config, child: Config) -> Config:
    """Another built-in encoding starts afresh, but a plug-in may be an edit of the parent's."""
    members = [part for c in (parent, child) for part in (c.encoding, *c.encoding.parts)]
    if not any(member.plugin for member in members):
        return child
    old = _built(parent).state_dict()
    new = _built(child)
    # Buffers and frozen parameters are constants of the code, which the edit may have changed.
    matching = [
        key
        for key, parameter in new.named_parameters()
        if parameter.requires_grad and key in old and old[key].shape == parameter.shape
    ]
    assert child.parent
    summary = child.parent.model_copy(update={"inherited": matching or None})
    return replace(child, train=child.train.model_copy(update={"init_from": summary}))


def _built(config: Config) -> Encoding:
    with torch.random.fork_rng(devices=[]):
        return config.encoding.cls(config.encoding.options, config.sizes)
