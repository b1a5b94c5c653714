"""The geometry of report.html's own chart, in which a reader can hide series and read points."""

import math
from dataclasses import dataclass

from posx.reports.figures import spaced_ticks
from posx.reports.series import Panel
from posx.reports.styles import series_styles
from posx.reports.tables import number, rounded_outwards, unsolved_flag
from posx.tasks.metrics import METRICS

LEFT, RIGHT, TOP, BOTTOM = 60, 700, 12, 300


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    width: float
    dashed: bool
    points: list[tuple[float, float, str]]  # x, y, and what it reads


class Chart:
    left, right, top, bottom = LEFT, RIGHT, TOP, BOTTOM

    def __init__(self, panel: Panel, score: str) -> None:
        self.panel, self.score, self.metric = panel, score, METRICS[score]
        self.low, self.high = panel.lengths[0] / 1.2, panel.lengths[-1] * 1.1
        self.chance = {
            n: v for n, v in panel.chance(score, panel.tests[0]).items() if v is not None
        }
        values = [v for series in panel.series for v in series.means(score).values()]
        most = self.metric.bounds[1]
        self.most = (
            most if math.isfinite(most) else math.ceil(max([1, *values, *self.chance.values()]))
        )

    def x(self, length: float) -> float:
        share = math.log(length / self.low) / math.log(self.high / self.low)
        return round(LEFT + share * (RIGHT - LEFT), 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - 8 - value / self.most * (BOTTOM - TOP - 8), 1)

    @property
    def length_ticks(self) -> list[int]:
        gap = math.log(self.high / self.low) / 14
        return spaced_ticks(self.panel.lengths, gap, self.panel.train_length)

    @property
    def score_ticks(self) -> list[float]:
        return [self.most * quarter / 4 for quarter in range(5)]

    @property
    def lines(self) -> list[Line]:
        styles, lines = series_styles(self.panel.series), []
        for series in self.panel.series:
            label, style, points = series.label + unsolved_flag(series), styles[series.label], []
            for length in self.panel.lengths:
                if found := series.estimate(self.score, length):
                    text = f"{label} at {length}: {number(found.mean, self.metric)}"
                    if found.low is not None and found.high is not None:
                        text += " [{:.2f}, {:.2f}]".format(
                            *rounded_outwards((found.low, found.high))
                        )
                    points.append((self.x(length), self.y(found.mean), text))
            dashed = style["linestyle"] != "-"
            lines.append(Line(label, style["color"], 1.5 * style["linewidth"], dashed, points))
        name = self.panel.chance_name(self.score)
        levels = [(self.x(n), self.y(v), f"{name} at {n}: {v:.3f}") for n, v in self.chance.items()]
        return [*lines, Line(name, "#888", 1, True, levels)] if levels else lines
