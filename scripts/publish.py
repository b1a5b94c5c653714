"""Writes results/published/, and the tables in the README and the docs.

`python -m scripts.publish NAME SOURCE...` takes that part's rows from these results folders. With
no arguments, it only rewrites the tables from the rows that are there.

A table opens with `<!-- published: TABLE FOLDER ARGUMENT... -->`, where TABLE is a function below.
"""

import json
import re
import shutil
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from scipy.stats import binomtest

import posx
from posx.config.identity import parent_of
from posx.config.load import load_study
from posx.reports.data import select_runs
from posx.reports.data.io import read_csv
from posx.reports.document import Document
from posx.reports.render import latex, markdown
from posx.reports.tables import NOTHING, number, unsolved_flag
from posx.tasks.metrics import METRICS

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED = ROOT / "results" / "published"
PAGES = [ROOT / "README.md", ROOT / "docs" / "results.md", ROOT / "docs" / "records.md"]
_BLOCK = re.compile(r"(<!-- published: (\w+) ([\w =-]+) -->\n).*?(<!-- end -->)", re.S)
# Exact match by string length, from the logs committed in lacoco-lab/length_generalization.
_THEIR_UNIQUE_COPY = {(51, 100): 0.999, (101, 150): 0.987}


# The figures that the pages show, and which rows each has.
_FIGURES = {
    "main": ("overview", ["variant=plain", "train_length=64"]),
    "text": ("text-64-loss_by_position", []),
}


def config_of(name):
    own = ROOT / "configs" / "published" / f"{name}.yaml"
    return own if own.exists() else ROOT / "configs" / f"{name}.yaml"


def publish(name, *sources):
    folder, config = PUBLISHED / name, config_of(name)
    with TemporaryDirectory() as scratch:
        posx.report(*sources, config=config, out=scratch, figures=False)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        shutil.copy(Path(scratch, "results.csv"), folder)
    if name in _FIGURES:
        stem, where = _FIGURES[name]
        figure = posx.figures(*sources, config=config, where=where)[stem]
        figure.savefig(folder / f"{stem}.png", dpi=150)


def document(name):
    return Document(read_csv(PUBLISHED / name / "results.csv"))


def reports(name):
    """What the folder's report.md and report.tex should hold."""
    report, folder, look = document(name), PUBLISHED / name, load_study(config_of(name)).report
    report.baseline = look and look.baseline
    return {
        folder / "report.md": markdown.render(report),
        folder / "report.tex": latex.render(report),
    }


def final_series(name):
    """The one series that no other was trained on from."""
    (panel,) = document(name).panels
    parents = {
        parent["run"] for row in panel.rows if (parent := parent_of(json.loads(row.settings)))
    }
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


def means(name, score, *choices):
    """Tasks side by side: the seeds solved, and the mean score.

    `choices` are lengths, tasks, and conditions as `--where` takes them.
    """
    lengths = [int(word) for word in choices if word.isdigit()]
    tasks = [word for word in choices if word.isalpha()]
    conditions = [word for word in choices if "=" in word]
    if tasks:
        conditions.append(f"task={','.join(tasks)}")
    kept = select_runs.matching_rows(document(name).rows, conditions)
    header, rows = ["encoding"], {}
    for panel in Document(kept).panels:
        header += [f"{panel.task}: solved", *(f"at {length}" for length in lengths)]
        for series in panel.series:
            found = [series.estimate(score, length) for length in lengths]
            row = rows.setdefault(series.label, [series.label])
            row += [
                series.solved_count + unsolved_flag(series),
                *(number(x.mean, METRICS[score]) if x else NOTHING for x in found),
            ]
    return _markdown(header, rows.values())


def by_task(name, *tasks):
    """Exact match at twice the training length, with a row for each task."""
    panels = [panel for panel in document(name).panels if panel.rows[0].task in tasks]
    labels, rows = [series.label for series in panels[0].series], []
    for panel in sorted(panels, key=lambda panel: tasks.index(panel.rows[0].task)):
        assert [series.label for series in panel.series] == labels
        trained = panel.rows[0].train_length
        cells = [
            number(series.estimate("exact_match", 2 * trained).mean) + unsolved_flag(series)
            for series in panel.series
        ]
        rows.append([panel.task, trained, *cells])
    return _markdown(["task", "trained at", *labels], rows)


def seeds(name, *lengths):
    """Each seed's exact match and training time."""
    series, rows = final_series(name), []
    for seed in series.seeds:
        scores = [number(series.scores("exact_match", int(length))[seed]) for length in lengths]
        rows.append([seed, *scores, f"{training_minutes(name, seed):.1f}"])
    header = ["seed", *(f"at {length}" for length in lengths), "minutes of training, one core"]
    return _markdown(header, rows)


def working_seeds(name, length):
    """The seeds that get most examples right at this length, with Wilson's interval."""
    rows, (panel,) = [], document(name).panels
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
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    assert all(len(line) == len(header) for line in lines)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def filled(page):
    tables = {
        table.__name__: table for table in (means, working_seeds, by_task, seeds, beside_theirs)
    }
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
