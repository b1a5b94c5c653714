"""Which settings a title or a label must name, so that unlike things never look alike."""

from collections import defaultdict

from posx.reports.series import Panel, Series
from posx.reports.settings import (
    ENCODING_KEYS,
    TASK_KEYS,
    differing_keys,
    is_under,
    recipe_defaults,
)


def label_panels(panels: list[Panel]) -> None:
    """An edited task plug-in keeps its name, so its versions get their digests."""
    by_task = defaultdict(list)
    for panel in panels:
        by_task[panel.task].append(panel)
    for alike in by_task.values():
        differing = differing_keys([panel.series[0].training for panel in alike])
        if hidden := [key for key in differing if is_under(key, TASK_KEYS)]:
            for panel in alike:
                panel.task = f"{panel.task}, {panel.series[0].spell(hidden)}"


def label_series(members: list[Series]) -> None:
    """After the encoding's name comes each setting that is not the same across the table."""
    for series, keys in zip(members, distinguishing_keys(members), strict=True):
        series.label_keys = keys
    # A user's label can hide the encoding's options, and an edited plug-in keeps its name.
    for alike in _sharing_a_label(members):
        hidden = differing_keys([series.training for series in alike])
        for series in alike:
            series.label_keys = list(dict.fromkeys([*series.label_keys, *hidden]))
    for alike in _sharing_a_label(members):
        for series in alike:
            series.label_keys = [*series.label_keys, "encoding"]


def distinguishing_keys(members: list[Series]) -> list[list[str]]:
    """For each series, the keys that tell its training from the others', the encoding aside.

    Among several recipes, that is the recipe's number and the departures from its own defaults.
    """
    precisions = {series.training["precision"] for series in members} - {None}
    keys = [
        key
        for key in differing_keys([series.training for series in members])
        if not is_under(key, ENCODING_KEYS) and (key != "precision" or len(precisions) > 1)
    ]
    defaults = {number: recipe_defaults(number) for number in {s.recipe for s in members}}
    if len(defaults) == 1 or not keys:
        return [keys for _ in members]
    return [
        ["recipe", *(key for key in keys if s.training.get(key) != defaults[s.recipe].get(key))]
        for s in members
    ]


def _sharing_a_label(members: list[Series]) -> list[list[Series]]:
    by_label = defaultdict(list)
    for series in members:
        by_label[series.label].append(series)
    return [alike for alike in by_label.values() if len(alike) > 1]
