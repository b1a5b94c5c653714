"""Writes results/published/, and the tables in the README and the docs.

`python -m scripts.publish NAME SOURCE...` takes that part's rows from these results folders. With
no arguments, it only rewrites the tables from the rows that are there.

A table opens with `<!-- published: TABLE ARGUMENT... -->`, where TABLE is a function below.
"""

import json
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
from scipy.stats import binomtest, permutation_test, spearmanr

import posx
from posx.config.identity import card_of, parent_of
from posx.config.pretrained import ModelCard
from posx.reports.document import Document
from posx.reports.render import latex, markdown
from posx.reports.selection import matching
from posx.reports.sources import read_sources
from posx.reports.tables import NOTHING, number, unsolved_flag
from posx.study import load_study
from posx.tasks.metrics import METRICS

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED = ROOT / "results" / "published"
PAGES = [
    ROOT / name
    for name in ("README.md", "docs/results.md", "docs/records.md", "docs/pretrained.md")
]
_BLOCK = re.compile(r"(<!-- published: (\w+) ([\w =.,-]+) -->\n).*?(<!-- end -->)", re.S)
# Exact match by string length, from the logs committed in lacoco-lab/length_generalization.
_THEIR_UNIQUE_COPY = {(51, 100): 0.999, (101, 150): 0.987}
_METHODS = ["plain", "linear", "ntk", "yarn", "rerope", "window"]

# The figures that the pages show, and which rows each has.
_FIGURES = {
    "main": ("overview", ["variant=plain", "train_length=64"]),
    "text": ("text-64-loss_by_position", []),
}


def config_of(name):
    own = ROOT / "configs" / "published" / f"{name}.yaml"
    return own if own.exists() else ROOT / "configs" / f"{name}.yaml"


def publish(name, *sources):
    folder = PUBLISHED / name
    config = config_of(name)
    with TemporaryDirectory() as scratch:
        posx.report(*sources, config=config, out=scratch, figures=False)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        (table,) = Path(scratch).glob("views/*/results.csv")
        shutil.copy(table, folder)
    if name in _FIGURES:
        stem, where = _FIGURES[name]
        figure = posx.figures(*sources, config=config, where=where)[stem]
        figure.savefig(folder / f"{stem}.png", dpi=150)


def document(name):
    runs, _ = read_sources([PUBLISHED / name])
    return Document(runs)


def study_of(name):
    """Pretrained models are as the rows describe them, so that this needs no network."""
    found = (card_of(json.loads(row.settings)) for row in document(name).rows)
    cards = {card["name"]: card for card in found if card}
    return load_study(config_of(name), find_model=lambda model: ModelCard(**cards[model]))


def reports(name):
    """What the folder's report.md and report.tex should hold."""
    report = document(name)
    if settings := study_of(name).report:
        report.baseline = settings.baseline
    return {
        PUBLISHED / name / "report.md": markdown.render(report),
        PUBLISHED / name / "report.tex": latex.render(report),
    }


def final_series(name):
    """The one series that no other was trained on from."""
    (panel,) = document(name).panels
    found = (parent_of(json.loads(row.settings)) for row in panel.rows)
    parents = {parent["run"] for parent in found if parent}
    (series,) = (series for series in panel.series if series.rows[0].run not in parents)
    return series


def training_minutes(name, seed):
    """Of all its stages."""
    runs = {row.run: row.train_seconds for row in document(name).rows if row.seed == seed}
    return sum(runs.values()) / 60


def mean_over_strings(series, seed, shortest, longest):
    """Exact match, over the tested copy lengths whose strings have this many symbols."""
    rows = [row for row in series.rows if row.seed == seed]
    return fmean(row.exact_match for row in rows if shortest <= row.length // 2 - 1 <= longest)


def _panels(name, choices):
    """`choices` are lengths, tasks, and conditions as `--where` takes them."""
    conditions = [word for word in choices if "=" in word]
    tasks = [word for word in choices if word.isalpha()]
    if tasks:
        conditions.append(f"task={','.join(tasks)}")
    panels = Document(matching(document(name).runs, conditions)).panels
    if tasks:
        return sorted(panels, key=lambda panel: tasks.index(panel.rows[0].task))
    return panels


def _mean_scores(series, score, choices):
    found = [series.estimate(score, int(word)) for word in choices if word.isdigit()]
    means = [number(x.mean, METRICS[score]) if x else NOTHING for x in found]
    return [series.solved_count + unsolved_flag(series), *means]


def _at_lengths(choices):
    return [f"at {word}" for word in choices if word.isdigit()]


def means(name, score, *choices):
    """Tasks side by side: the seeds solved, and the mean score."""
    header = ["encoding"]
    rows = {}
    for panel in _panels(name, choices):
        header += [f"{panel.task}: solved", *_at_lengths(choices)]
        for series in panel.series:
            rows.setdefault(series.label, [series.label])
            rows[series.label] += _mean_scores(series, score, choices)
    return _markdown(header, rows.values())


def by_length(name, *choices):
    """Exact match, with a row for each task and encoding."""
    rows = [
        [f"{panel.task}, {series.label}", *_mean_scores(series, "exact_match", choices)]
        for panel in _panels(name, choices)
        for series in panel.series
    ]
    return _markdown(["task and encoding", "solved", *_at_lengths(choices)], rows)


def by_task(name, *choices):
    """Exact match at twice the training length, with a row for each task."""
    panels = _panels(name, choices)
    labels = [series.label for series in panels[0].series]
    rows = []
    for panel in panels:
        assert [series.label for series in panel.series] == labels
        trained = panel.rows[0].train_length
        cells = [
            number(series.estimate("exact_match", 2 * trained).mean) + unsolved_flag(series)
            for series in panel.series
        ]
        rows.append([panel.task, trained, *cells])
    return _markdown(["task", "trained at", *labels], rows)


def method_scores(name, task, score, times):
    """For each model, [seeds, methods] at this multiple of its training length."""
    found = defaultdict(lambda: defaultdict(dict))
    for row in document(name).rows:
        if row.task == task and row.length == times * row.train_length:
            found[row.label][row.seed][row.variant] = getattr(row, score)
    return {
        label: np.array([[own[method] for method in _METHODS] for own in seeds.values()])
        for label, seeds in found.items()
    }


def methods(task, score):
    """The tiny model and the real ones under each method, and how alike they rank them."""
    rows = []
    for times in (2, 4):
        (tiny,) = method_scores("tiny-methods", task, score, times).values()
        for name in ("tiny-methods", "pretrained"):
            trained = method_scores(name, task, score, 1)
            for label, scores in method_scores(name, task, score, times).items():
                shown = [trained[label][:, 0].mean(), *scores.mean(0)]
                alike = _agreement(tiny, scores[0]) if name == "pretrained" else [""] * 3
                rows.append([f"{label} at {times}x", *(f"{x:.3f}" for x in shown), *alike])
    return _markdown(["model", "plain at 1x", *_METHODS, "Spearman", "p", "over seeds"], rows)


def _agreement(tiny, real):
    """Spearman's correlation with the tiny seeds' mean, its exact p, and its range over seeds."""

    def correlation(scores):
        return spearmanr(scores, real).statistic

    test = permutation_test(
        [tiny.mean(0)], correlation, permutation_type="pairings", alternative="greater"
    )
    each = [correlation(scores) for scores in tiny]
    return [f"{test.statistic:.2f}", f"{test.pvalue:.3f}", f"{min(each):.2f} to {max(each):.2f}"]


def seeds(name, *lengths):
    """Each seed's exact match and training time."""
    series = final_series(name)
    rows = []
    for seed in series.seeds:
        scores = [number(series.scores("exact_match", int(length))[seed]) for length in lengths]
        rows.append([seed, *scores, f"{training_minutes(name, seed):.1f}"])
    header = ["seed", *(f"at {length}" for length in lengths), "minutes of training, one core"]
    return _markdown(header, rows)


def working_seeds(name, length):
    """The seeds that get most examples right at this length, with Wilson's interval."""
    (panel,) = document(name).panels
    rows = []
    for series in panel.series:
        scores = series.scores("exact_match", int(length)).values()
        working = sum(score > 0.5 for score in scores)
        low, high = binomtest(working, len(scores)).proportion_ci(method="wilson")
        share = [f"{working} of {len(scores)}", f"{low:.0%} to {high:.0%}"]
        rows.append([series.label, number(fmean(scores)), *share])
    return _markdown(
        ["encoding", f"mean at {length}", "seeds above 0.5", "95% interval of that share"], rows
    )


def beside_theirs(name):
    series = final_series(name)
    rows = []
    for (shortest, longest), theirs in _THEIR_UNIQUE_COPY.items():
        ours = [mean_over_strings(series, seed, shortest, longest) for seed in series.seeds]
        rows.append([f"{shortest} to {longest}", *map(number, [theirs, fmean(ours), *ours])])
    return _markdown(["strings of", "theirs", "posx", *(f"seed {s}" for s in series.seeds)], rows)


def _markdown(header, rows):
    alignment = ["---", *("---:" for _ in header[1:])]
    lines = [header, alignment, *rows]
    assert all(len(line) == len(header) for line in lines)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def filled(page):
    known = (means, by_length, by_task, methods, seeds, working_seeds, beside_theirs)
    tables = {table.__name__: table for table in known}
    return _BLOCK.sub(
        lambda match: match[1] + tables[match[2]](*match[3].split()) + match[4],
        page.read_text("utf-8"),
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        publish(*sys.argv[1:])
    for folder in PUBLISHED.iterdir():
        for path, text in reports(folder.name).items():
            path.write_text(text, "utf-8")
    for page in PAGES:
        page.write_text(filled(page), "utf-8")
