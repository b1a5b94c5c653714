"""Applying a config's `report:` names, order and highlights to the tables."""

from posx.config.presentation import Presentation
from posx.errors import suggest
from posx.reports.labels import label_series
from posx.reports.series import Panel, Series
from posx.reports.text import plain


def arrange(panels: list[Panel], look: Presentation) -> list[Panel]:
    names = {key.lower(): plain(name) for key, name in look.names.items()}
    for panel in panels:
        panel.asked_metrics = look.metrics
        panel.task = names.get(panel.task.lower(), panel.task)
        for series in panel.series:
            series.new_name = names.get(series.name.lower())
        if names:  # two rows may now share a name
            label_series(panel.series)
        panel.series.sort(key=lambda series: _place(series, look.order))
        for series in panel.series:
            named = _place(series, look.highlight) < len(look.highlight)
            series.stands_out = named if look.highlight else series.rows[0].is_users_own
    return panels


def unmatched(panels: list[Panel], look: Presentation) -> list[str]:
    """A line for each name that no row has."""
    members = [series for panel in panels for series in panel.series]
    known = {word for series in members for word in _words(series)}
    renamable = {s.name.lower() for s in members} | {s.rows[0].task_label.lower() for s in members}
    lists = {"order": look.order, "highlight": look.highlight, "names": look.names}
    return [
        f"report.{key}: no row is called '{plain(word)}'; {suggest(word, sorted(among))}"
        for key, words in lists.items()
        for among in [renamable if key == "names" else known]
        for word in words
        if word.lower() not in among
    ]


def _words(series: Series) -> list[str]:
    """What a user may call it, from the most exact."""
    return [w.lower() for w in (series.label, series.shown_name, series.name, series.encoding)]


def _place(series: Series, listed: list[str]) -> int:
    lowered = [word.lower() for word in listed]
    return next((lowered.index(word) for word in _words(series) if word in lowered), len(listed))
