import json
import os
from pathlib import Path

import pytest

from posx import encodings
from posx.reports import plots
from posx.reports.document import Document
from posx.reports.sources import read_sources
from posx.store.folders import RunFolder
from tests.helpers import python
from tests.reports.made_up import made_up_folder, made_up_rows


def test_any_number_of_built_in_encodings_gets_a_style_each(monkeypatch):
    for index in range(30):
        monkeypatch.setitem(encodings._REGISTRY, f"new{index}", "nope:NoPE")
    rows = [row for name in encodings.ENCODINGS for row in made_up_rows([1], {"encoding": name})]
    (axes,) = plots.score_figure(Document(rows).panels, ["exact_match"]).axes
    lines = [line for line in axes.lines if line.get_label() in encodings.ENCODINGS]
    assert len({(line.get_color(), line.get_marker()) for line in lines}) == len(rows) > 40


def add_validation(folder, scale=1):
    points = [
        {"step": step, "length": length, "examples": 8, "loss": 1, "token_accuracy": 1}
        | {"exact_match": scale * step / length}
        for step in (10, 20)
        for length in (64, 128)
    ]
    folder.validation_path.write_text("".join(f"{json.dumps(point)}\n" for point in points))


def test_score_is_drawn_against_step_only_where_there_are_points(cli):
    add_validation(made_up_folder([1]))
    made_up_folder([1], {"task": "recall"})
    cli("report")
    assert {path.name for path in Path("results/figures").glob("*step*.png")} == {
        "copy-64-exact_match_by_step.png",
        "copy-64-token_accuracy_by_step.png",
    }
    assert Path("results/report.html").read_text().count("Scores during training") == 2


@pytest.mark.filterwarnings("ignore:.*different weights")
def test_each_length_has_a_line_from_the_weights_that_were_scored():
    add_validation(made_up_folder([], out="unscored", weights="bb"), scale=2)
    add_validation(made_up_folder([1]))
    found = read_sources([Path("unscored"), Path("results")])
    curves = found.curves(found.rows, RunFolder.read_validation)
    (axes,) = plots.step_figure(Document(found.rows).panels[0], "exact_match", curves).axes
    assert {line.get_label(): line.get_xydata().tolist() for line in axes.lines} == {
        "length 64 (training)": [[10, 10 / 64], [20, 20 / 64]],
        "length 128": [[10, 10 / 128], [20, 20 / 128]],
    }


@pytest.mark.parametrize(
    "backend", ["module://matplotlib_inline.backend_inline", "none-such", "svg"]
)
def test_the_users_matplotlib_set_up_changes_nothing_and_is_kept(
    cli, add_run, monkeypatch, backend
):
    add_run([1, 0.5])
    cli("report")
    figure = Path("results/figures/copy-64-exact_match.png")
    usual = figure.read_bytes()
    figure.unlink()
    Path("matplotlibrc").write_text("text.usetex: True\nsavefig.bbox: tight\naxes.grid: True\n")
    monkeypatch.setenv("MPLBACKEND", backend)
    printed = python(
        "import os, sys, posx.cli; assert not posx.cli.run(['report', '--json'])\n"
        "import matplotlib\n"
        "assert matplotlib.rcParams['text.usetex'] and 'matplotlib.pyplot' not in sys.modules\n"
        "print(os.environ['MPLBACKEND'], matplotlib.rcParams._get('backend'))"
    )
    variable, chosen = printed.splitlines()[-1].split(" ", 1)
    assert figure.read_bytes() == usual and variable == os.environ["MPLBACKEND"]
    assert chosen == backend or backend != "svg"
