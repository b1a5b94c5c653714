"""How each series is drawn, and the legend that says so."""

import textwrap
from typing import Any

from posx.encodings import ENCODINGS
from posx.reports.figures import COLOURS, Figure
from posx.reports.series import Series

Style = dict[str, Any]

# Their number shares no factor with that of the colours, so each pairing comes before any repeats.
_MARKERS = "osD^vPXph<>*d"
_DASHES: list[Any] = ["-", "--", "-.", (0, (5, 1, 1, 1, 1, 1))]
_OWN_COLOURS = ["black", "#882255", "#332288"]
_MOST_IN_LEGEND = 30
CHANCE: Style = {"color": "0.45", "linestyle": ":", "linewidth": 1, "zorder": 1}


def series_styles(members: list[Series]) -> dict[str, Style]:
    """By label. An encoding keeps its colour in every figure, and no two rows share one in few."""
    distinct = list({series.label: series for series in members}.values())
    usual = {name: index for index, name in enumerate(ENCODINGS)}
    own = [series for series in distinct if series.stands_out]
    colours = {series.label: colour for series, colour in zip(own, _OWN_COLOURS, strict=False)}
    for series in distinct:
        index = usual.get(series.encoding, len(COLOURS))
        if index < len(COLOURS) and COLOURS[index] not in colours.values():
            colours.setdefault(series.label, COLOURS[index])
    free = [colour for colour in COLOURS if colour not in colours.values()]
    styles = {}
    for place, series in enumerate(distinct):
        if series.label not in colours:
            colours[series.label] = free.pop(0) if free else COLOURS[place % len(COLOURS)]
        styles[series.label] = {
            "color": colours[series.label],
            "marker": _MARKERS[place % len(_MARKERS)],
            "linestyle": _DASHES[(bool(series.variant.extend) + place // len(COLOURS)) % 4],
            "linewidth": 2.4 if series.stands_out else 1.2,
            # Later marks are smaller, so that equal scores don't hide each other.
            "markersize": 6.5 - 3 * place / len(distinct),
            "zorder": 4 if series.stands_out else 2,
        }
    return styles


def add_legend(figure: Figure, last: tuple[str, ...] = ()) -> None:
    """Of every labelled line and patch. The figure grows to make room for it."""
    artists = [artist for axes in figure.axes for artist in (*axes.lines, *axes.patches)]
    entries = {str(artist.get_label()): artist for artist in reversed(artists)}
    labels = dict.fromkeys(str(artist.get_label()) for artist in artists)
    shown = [label for label in labels if label and not label.startswith("_child")]
    shown.sort(key=lambda label: label in (*last, "training lengths"))
    if not shown or len(shown) > _MOST_IN_LEGEND:
        return
    texts = [textwrap.fill(label, 30) for label in shown]
    lines = sum(text.count("\n") + 1.3 for text in texts)
    width, height = figure.get_size_inches()
    longest = max(len(line) for text in texts for line in text.splitlines())
    figure.set_size_inches(width + max(0, longest - 16) * 0.06, max(height, 0.135 * lines + 0.5))
    handles = [entries[label] for label in shown]
    figure.legend(handles, texts, loc="outside right center", fontsize=8, handlelength=2.6)
