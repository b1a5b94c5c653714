"""What all of posx's figures share: a safe start of matplotlib, a style, and saving.

Import this module before matplotlib, and put `styled` on each function that draws.
"""

import io
import math
import os
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from posx.encodings import ENCODINGS
from posx.errors import PosxError
from posx.reports.series import Series


def _start_matplotlib() -> None:
    """matplotlib won't start if MPLBACKEND names a backend that it lacks, and posx needs none."""
    if "matplotlib" in sys.modules:
        return
    backend = os.environ.pop("MPLBACKEND", None)
    try:
        import matplotlib
    except (OSError, ValueError) as error:
        raise PosxError(f"matplotlib can't start; check your matplotlibrc: {error}") from error
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend
    if backend:
        with suppress(ValueError):  # the user's own plots still get the backend that they chose
            matplotlib.rcParams["backend"] = backend


_start_matplotlib()

import matplotlib  # noqa: E402
from matplotlib.axes import Axes  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.markers import MarkerStyle  # noqa: E402
from matplotlib.ticker import NullLocator  # noqa: E402
from matplotlib.transforms import Affine2D  # noqa: E402

Style = dict[str, Any]

_STYLE: Any = {
    # Over matplotlib's own defaults, so that a matplotlibrc or a notebook's theme changes nothing.
    **{key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"},
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a $ in a label is a dollar sign
}
# Okabe and Ito's palette, then Paul Tol's muted one. Markers repeat the distinction for print.
COLOURS = [
    *("#E69F00", "#56B4E9", "#009E73", "#CC79A7", "#0072B2", "#D55E00", "#777777"),
    *("#332288", "#999933", "#882255", "#44AA99", "#CC6677", "#117733", "#AA4499"),
]
CHANCE: Style = {"color": "0.45", "linestyle": ":", "linewidth": 1, "zorder": 1}
_OWN_COLOURS = ["black", "#882255", "#332288"]
_MARKERS = "osD^vPX<>*d"  # no pentagon or hexagon, which read as circles
_DASHES = [(), (4, 1.6), (6, 1.5, 1, 1.5), (5, 1, 1, 1, 1, 1)]
_LEGEND_ROWS = 30

# Afterwards matplotlib's settings are as the user had them.
styled = matplotlib.rc_context(_STYLE)


@styled
def export(figure: Figure) -> dict[str, bytes]:
    """As a PDF and a PNG, by suffix."""
    contents = {}
    for kind, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=kind, dpi=160, metadata=metadata)
        contents[kind] = buffer.getvalue()
        figure.set_layout_engine("none")  # laid out once is enough, and it is most of the time
    return contents


def marker_path(marker: str, size: float) -> str:
    """A marker as an SVG path, so that the page's charts match the figures."""
    shape = MarkerStyle(marker)
    scaled = shape.get_transform() + Affine2D().scale(size, -size)
    corners: Any = shape.get_path().to_polygons(scaled)[0]
    return f"M{' '.join(f'{x:.1f},{y:.1f}' for x, y in corners)}Z"


def log_lengths(axes: Axes, lengths: list[int], train_length: int, most_ticks: int = 8) -> None:
    """Length on a log axis, with the training range shaded."""
    axes.set_xscale("log", base=2)
    low = lengths[0] / 1.25
    high = lengths[-1] * 1.15
    shown = spaced_ticks(lengths, math.log(high / low) / most_ticks, first=train_length)
    axes.set_xticks(shown, [str(length) for length in shown])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlim=(low, high), xlabel="length (tokens)")
    axes.axvspan(low, train_length, color="0.92", zorder=0, label="training lengths")


def spaced_ticks(values: list[Any], least_gap: float, first: Any = None) -> list[Any]:
    """Those that leave room for their text on a log axis. `first` and the ends take priority."""
    kept: list[Any] = []
    for value in [*(v for v in values if v == first), values[-1], *values]:
        if all(abs(math.log(value / other)) >= least_gap for other in kept):
            kept.append(value)
    return sorted(kept)


def series_styles(tables: list[list[Series]]) -> dict[str, Style]:
    """By label, so that a row looks the same in each table of a report.

    Rows of one table that must share a colour differ in both marker and dashes.
    """
    distinct = {series.label: series for members in tables for series in members}
    neighbours: dict[str, set[str]] = defaultdict(set)
    for members in tables:
        labels = {series.label for series in members}
        for label in labels:
            neighbours[label] |= labels
    colours = _colours(distinct, neighbours)
    styles: dict[str, Style] = {}
    for place, (label, series) in enumerate(distinct.items()):
        beside = (styles[other] for other in neighbours[label] if other in styles)
        alike = [other for other in beside if other["color"] == colours[label]]
        dashes = [(0, pattern) for pattern in _DASHES]
        styles[label] = {
            "color": colours[label],
            "marker": _rarest(_MARKERS, (other["marker"] for other in alike), place),
            "linestyle": _rarest(
                dashes, (other["linestyle"] for other in alike), bool(series.variant.extend)
            ),
            "linewidth": 2.4 if series.stands_out else 1.2,
            # Later marks are smaller, so that equal scores don't hide each other.
            "markersize": 6.5 - 3 * place / len(distinct),
            "zorder": 4 if series.stands_out else 2,
        }
    return styles


def _colours(members: dict[str, Series], neighbours: dict[str, set[str]]) -> dict[str, str]:
    """An encoding has its usual colour, and a table shares none while another is free."""
    own = [label for label, series in members.items() if series.stands_out]
    colours = dict(zip(own, _OWN_COLOURS, strict=False))

    def taken(label: str) -> list[str]:
        return [colours[other] for other in neighbours[label] if other in colours]

    usual = dict(zip(ENCODINGS, COLOURS, strict=False))
    for label, series in members.items():
        if (colour := usual.get(series.run.encoding)) and colour not in taken(label):
            colours.setdefault(label, colour)
    for label in members:
        colours.setdefault(label, _rarest(COLOURS, taken(label)))
    return colours


def _rarest(options: Sequence[Any], used: Iterable[Any], start: int = 0) -> Any:
    """The first of the least used, counting round from `start`."""
    counts = Counter(used)
    start %= len(options)
    return min([*options[start:], *options[:start]], key=counts.__getitem__)


def add_legend(figure: Figure, last: tuple[str, ...] = ()) -> None:
    """Of every labelled line and patch. The figure grows to make room for it."""
    artists = [artist for axes in figure.axes for artist in (*axes.lines, *axes.patches)]
    entries = {str(artist.get_label()): artist for artist in reversed(artists)}
    labels = dict.fromkeys(str(artist.get_label()) for artist in artists)
    shown = [label for label in labels if label and not label.startswith("_child")]
    shown.sort(key=lambda label: label in (*last, "training lengths"))
    if not shown or len(shown) > len(COLOURS) * len(_DASHES):  # more can't be told apart
        return
    texts = [textwrap.fill(label, 30) for label in shown]
    columns = math.ceil(len(shown) / _LEGEND_ROWS)
    rows = math.ceil(len(texts) / columns)
    lines = max(
        sum(text.count("\n") + 1.3 for text in texts[first : first + rows])
        for first in range(0, len(texts), rows)
    )
    width, height = figure.get_size_inches()
    across = 0.06 * max(16, *(len(line) for text in texts for line in text.splitlines())) + 0.7
    figure.set_size_inches(width + columns * across - 1.66, max(height, 0.135 * lines + 0.5))
    handles = [entries[label] for label in shown]
    figure.legend(
        handles, texts, loc="outside right center", ncols=columns, fontsize=8, handlelength=3.4
    )
