"""The set-up of a report. With the labels, it gives every setting of every row."""

from collections import defaultdict

from posx.config.identity import spell
from posx.reports.series import Panel, Series
from posx.reports.settings import Settings, differing_keys, is_under, recipe_defaults, spell_setting
from posx.reports.text import plain

_PARTS = ("encoding", "task", "code")  # these have lines of their own, or are in the labels


def set_up(panels: list[Panel]) -> dict[str, str]:
    members = [series for panel in panels for series in panel.series]
    rows = [row for panel in panels for row in panel.rows]
    if not members:
        return {}
    varying = [key for key in _varying(members) if not is_under(key, _PARTS[:2])]
    lines: dict[str, list[str]] = defaultdict(list)
    lines["recipe"] = [str(number) for number in sorted({series.recipe for series in members})]
    for key, value in _known(members).items():
        if key not in varying and not is_under(key, _PARTS):
            section, _, name = key.partition(".")
            lines[section].append(f"{name}={spell(value)}" if name else spell(value))
    for panel in panels:
        lines |= _departures(panel, varying, len(lines["recipe"]) > 1)
    lines |= _options(panels)
    lines["seeds"] = [str(seed) for seed in sorted({row.seed for row in rows})]
    lines["trained with"] = ["; ".join(sorted({row.provenance for row in rows if row.provenance}))]
    return {plain(name): plain(", ".join(parts)) for name, parts in lines.items() if any(parts)}


def _varying(members: list[Series]) -> list[str]:
    """A run that never started has no precision, which is not another precision."""
    precisions = {series.training["precision"] for series in members} - {None}
    keys = differing_keys([series.training for series in members])
    return [key for key in keys if key != "precision" or len(precisions) > 1]


def _known(members: list[Series]) -> Settings:
    return {k: v for series in members for k, v in series.training.items() if v is not None}


def _departures(panel: Panel, varying: list[str], several_recipes: bool) -> dict[str, list[str]]:
    """What the labels of this table leave unsaid, of the settings that not all tables share."""
    in_labels, known = _varying(panel.series), _known(panel.series)
    keys = [key for key in varying if key not in in_labels and key != "train.length"]
    lines = {panel.title: [spell_setting(known, key) for key in keys]}
    recipes = sorted({series.recipe for series in panel.series})
    if len(recipes) > 1:
        for number in recipes:
            defaults = recipe_defaults(number)
            given = [spell_setting(defaults, key) for key in varying if key in defaults]
            lines[f"defaults of recipe {number}"] = given
    elif several_recipes:
        lines[panel.title].insert(0, f"recipe={recipes[0]}")
    return lines


def _options(panels: list[Panel]) -> dict[str, list[str]]:
    """Each task's and encoding's. One name can stand for several, as derived defaults vary."""
    found: dict[str, dict[tuple[str, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
    for panel in panels:
        for series in panel.series:
            for kind, name in (("task", panel.task), ("encoding", series.name)):
                options = tuple(
                    f"{key.removeprefix(f'{kind}.')}={spell(value)}"
                    for key, value in series.training.items()
                    if key.startswith(f"{kind}.") and key != f"{kind}.name"
                )
                place = ", ".join(filter(None, [series.name, series.spell(series.label_keys)]))
                found[f"{kind} {name}"][options].append(f"{kind} {place} on {panel.title}")
    return {
        place: list(options)
        for name, versions in found.items()
        for options, places in versions.items()
        for place in (places if len(versions) > 1 else [name])
    }
