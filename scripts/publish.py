"""Writes results/published/, and the tables in the README and the docs.

`python -m scripts.publish NAME SOURCE...` takes that part's rows from these results folders. With
no arguments, it only rewrites the tables and figures from the rows that are there.

A table opens with `<!-- published: TABLE ARGUMENT... -->`, where TABLE is a function below.
"""

import csv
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
from posx.encodings.defaults import scaled_defaults
from posx.reports.document import Document
from posx.reports.plots.by_length import score_figure
from posx.reports.plots.style import Figure, styled
from posx.reports.render import latex, markdown
from posx.reports.selection import matching
from posx.reports.sources import read_sources
from posx.reports.tables import NOTHING, number, unsolved_flag
from posx.reports.text import paper_spelling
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

_MAIN_SETTING = {
    "sinusoidal": "base",
    "learned": "init_std",
    "shaw": "clip",
    "t5": "max_distance",
    "rope": "base",
    "alibi": "slope_scale",
    "fire": "threshold",
    "cope": "positions",
}
_TEXT_FIGURE = "text-64-loss_by_position"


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
    # These two need the runs' folders, since the rows don't hold what they show.
    if name == "text":
        figure = posx.figures(*sources, config=config)[_TEXT_FIGURE]
        figure.savefig(folder / f"{_TEXT_FIGURE}.png", dpi=150)
    if name == "search":
        write_validation(name, sources)


def write_validation(name, sources):
    published = {run.name for run in document(name).runs}
    runs, _ = read_sources([Path(source) for source in sources])
    with (PUBLISHED / name / "validation.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["run", "length", "examples", "exact_match", "bits_per_byte"])
        for run in runs:
            if run.name not in published:
                continue
            for point in run.folder.read_validation():
                bits = point.bits_per_byte if run.task == "text" else ""
                writer.writerow([run.name, point.length, point.examples, point.exact_match, bits])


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
    """Exact match at twice the training length."""
    panels = _panels(name, choices)
    (labels,) = {tuple(series.label for series in panel.series) for panel in panels}
    rows = []
    for panel in panels:
        trained = panel.rows[0].train_length
        cells = [
            number(series.estimate("exact_match", 2 * trained).mean) + unsolved_flag(series)
            for series in panel.series
        ]
        rows.append([panel.task, trained, *cells])
    return _markdown(["task", "trained at", *labels], rows)


def method_scores(name, task, score):
    """By model and multiple of its training length: each method's scores, one for each seed."""
    found = defaultdict(lambda: defaultdict(list))
    for row in sorted(document(name).rows, key=lambda row: (row.length, row.seed)):
        if row.task == task:
            times = row.length // row.train_length
            found[row.label, times][row.variant].append(getattr(row, score))
    return found


def methods(model):
    """A pretrained model's needles and text under each method, beside the tiny model's recall."""
    needles = method_scores("pretrained", "needle", "exact_match")
    text = method_scores("pretrained", "text", "bits_per_byte")
    tiny = method_scores("tiny-methods", "recall", "exact_match")
    multiples = [times for label, times in needles if label == model]
    columns = {f"needles, {times}x": needles[model, times] for times in multiples}
    columns |= {f"bits, {times}x": text[model, times] for times in multiples}
    columns |= {f"tiny recall, {times}x": tiny["rope", times] for times in multiples[1:]}
    rows = [
        [method, *(f"{fmean(column[method]):.3f}" for column in columns.values())]
        for method in sorted(needles[model, 1], key=lambda method: (method != "plain", method))
    ]
    return _markdown([model, *columns], rows)


def ranking(*models):
    """How alike the tiny model's recall and each pretrained model's needles rank the methods."""
    tiny = method_scores("tiny-methods", "recall", "exact_match")
    rows = []
    for (model, times), found in method_scores("pretrained", "needle", "exact_match").items():
        if model in models and times > 1:
            own = np.array([tiny["rope", times][method] for method in found]).T
            shares = [fmean(scores) for scores in found.values()]
            rows.append([f"{model} at {times}x", *_agreement(own, shares)])
    return _markdown(["needles of", "Spearman", "p", "over tiny seeds"], rows)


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


def main_setting(run):
    """ALiBi's is null at the paper's slopes."""
    return run.stored["encoding"].get(_MAIN_SETTING[run.encoding]) or 1


def validation_scores(name):
    """By (task, training length, encoding, main setting): the mean over seeds at each length."""
    runs = {run.name: run for run in document(name).runs}
    found = defaultdict(lambda: defaultdict(list))
    with (PUBLISHED / name / "validation.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            run = runs[row["run"]]
            place = run.task, run.train_length, run.encoding, main_setting(run)
            found[place][row["length"]].append(float(row["bits_per_byte"] or row["exact_match"]))
    return {place: [fmean(seeds) for seeds in own.values()] for place, own in found.items()}


def candidate_scores(name, tasks, train_length):
    """By encoding and main setting: the mean on validation examples, with the tasks alike."""
    scores = validation_scores(name)
    found = defaultdict(dict)
    for task, length, encoding, value in sorted(scores):
        if task == tasks[0] and length == train_length:
            by_task = [fmean(scores[each, length, encoding, value]) for each in tasks]
            found[encoding][value] = fmean(by_task)
    return found


def candidates(name):
    """The search and its two checks, with today's defaults in bold."""
    tests = {
        "exact match, L = 64": (["copy", "recall"], 64),
        "exact match, L = 32": (["copy", "recall"], 32),
        "bits per byte, L = 64": (["text"], 64),
    }
    values = sorted({value for *_, value in validation_scores(name)})
    rows = []
    for title, (tasks, train_length) in tests.items():
        found = candidate_scores(name, tasks, train_length)
        for encoding in sorted(found, key=list(_MAIN_SETTING).index):
            setting = _MAIN_SETTING[encoding]
            cells = {value: f"{score:.3f}" for value, score in found[encoding].items()}
            default = scaled_defaults(encoding, train_length)[setting]
            cells[default] = f"**{cells[default]}**"
            rows.append([f"{encoding} `{setting}`: {title}", *(cells.get(x, "") for x in values)])
    return _markdown(["setting", *(f"{value:g}" for value in values)], rows)


def all_seeds():
    """The main table's own runs, but those of copy-seeds where that has more of them."""
    more = document("copy-seeds").runs
    replaced = {(run.task, run.encoding) for run in more}
    longest = max(row.length for run in more for row in run.rows)
    runs = list(more)
    for run in matching(document("main").runs, ["variant=plain", "train_length=64"]):
        if run.task != "copy":
            runs.append(run)
        elif (run.task, run.encoding) not in replaced:
            runs.append(run.only([row for row in run.rows if row.length <= longest]))
    return Document(runs)


@styled
def draw_overview():
    figure = score_figure(all_seeds().panels, ["exact_match"])
    figure.savefig(PUBLISHED / "main" / "overview.png", dpi=150)


@styled
def draw_settings():
    """For each task (down) and encoding (across), exact match by main setting and length."""
    panels = document("settings").panels
    encodings = list(dict.fromkeys(series.run.encoding for series in panels[0].series))
    counts = [sum(s.run.encoding == name for s in panels[0].series) for name in encodings]
    figure = Figure((10, 4.6), layout="constrained")
    grid = figure.subplots(
        len(panels), len(encodings), sharex="col", sharey=True, width_ratios=counts
    )
    for row, panel in zip(grid, panels, strict=True):
        for axes, encoding in zip(row, encodings, strict=True):
            own = [series for series in panel.series if series.run.encoding == encoding]
            own.sort(key=lambda series: main_setting(series.run))
            image = _draw_against_setting(axes, own, panel.lengths)
        row[0].set_ylabel(f"{panel.task}: length (tokens)")
    for top, bottom, encoding in zip(grid[0], grid[-1], encodings, strict=True):
        top.set_title(paper_spelling(encoding))
        bottom.set_xlabel(_MAIN_SETTING[encoding])
    figure.colorbar(image, ax=grid, label="mean exact match", aspect=40, pad=0.01)
    figure.supxlabel("Trained at 64 tokens. The default setting is in bold.", size=8)
    figure.savefig(PUBLISHED / "settings" / "settings.png", dpi=150)


def _draw_against_setting(axes, members, lengths):
    scores = np.array([[s.means("exact_match")[length] for s in members] for length in lengths])
    image = axes.imshow(scores, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
    for (row, column), score in np.ndenumerate(scores):
        colour = "white" if score > 0.6 else "black"
        axes.text(column, row, f"{score:.2f}", ha="center", va="center", size=7, color=colour)
    settings = [f"{main_setting(series.run):.5g}".replace("+0", "") for series in members]
    axes.set_xticks(range(len(members)), settings, size=7)
    axes.set_yticks(range(len(lengths)), lengths, size=8)
    for series, tick in zip(members, axes.get_xticklabels(), strict=False):  # none in the top row
        if series.label == series.run.encoding:
            tick.set_fontweight("bold")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return image


def _markdown(header, rows):
    alignment = ["---", *("---:" for _ in header[1:])]
    lines = [header, alignment, *rows]
    assert all(len(line) == len(header) for line in lines)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def filled(page):
    known = (
        means,
        by_length,
        by_task,
        methods,
        ranking,
        seeds,
        working_seeds,
        beside_theirs,
        candidates,
    )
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
    draw_overview()
    draw_settings()
    for page in PAGES:
        page.write_text(filled(page), "utf-8")
