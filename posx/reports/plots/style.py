"""What all of posx's figures share: a safe start of matplotlib, a style, and saving.

Import this module before matplotlib, and put `styled` on each function that draws.
"""

import io
import math
import os
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from posx.encodings import ENCODINGS
from posx.errors import PosxError
from posx.reports.analysis.series import Series
from posx.store import files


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
from matplotlib.ticker import NullLocator  # noqa: E402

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

# Afterwards matplotlib's settings are as the user had them.
styled = matplotlib.rc_context(_STYLE)


@styled
def save(figure: Figure, stem: Path) -> bytes:
    """Writes the PNG and the PDF, and returns the PNG."""
    contents = {}
    for kind, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
        buffer = io.BytesIO()
        figure.savefig(buffer, format=kind, dpi=160, metadata=metadata)
        contents[kind] = buffer.getvalue()
        files.write_atomically(stem.with_name(f"{stem.name}.{kind}"), contents[kind])
        figure.set_layout_engine("none")  # laid out once is enough, and it is most of the time
    return contents["png"]


def log_lengths(axes: Axes, lengths: list[int], train_length: int, most_ticks: int = 8) -> None:
    """Length on a log axis, with the training range shaded."""
    axes.set_xscale("log", base=2)
    low, high = lengths[0] / 1.25, lengths[-1] * 1.15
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
