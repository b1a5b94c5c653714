import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from matplotlib.text import Text

from posx import encodings
from posx.config.identity import PLAIN, Variant
from posx.reports.document import Document
from posx.reports.plots import by_length, curves
from posx.reports.sources import read_sources
from posx.store.folders import RunFolder
from posx.store.records import CurvePoint
from tests.helpers import python
from tests.reports.made_up import document_of, made_up_folder, made_up_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("count", "plots_of_lines"), [(8, 1), (15, 15), (50, 0)])
def test_any_number_of_built_in_encodings_can_be_told_apart(monkeypatch, count, plots_of_lines):
    for index in range(count):
        monkeypatch.setitem(encodings._REGISTRY, f"new{index}", "nope:NoPE")
    rows = [row for n in range(count) for row in made_up_rows([1, 0], {"encoding": f"new{n}"})]
    figure = by_length.best_figure(document_of(rows).panels[0], "exact_match")
    assert (
        sum(not axes.images and axes.get_label() != "<colorbar>" for axes in figure.axes)
        == plots_of_lines
    )
    named = {text.get_text() for text in figure.findobj(Text)}
    assert {f"new{index}" for index in range(count)} <= named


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
    assert Path("results/report.html").read_text().count("<h3>Scores during training") == 2


@pytest.mark.filterwarnings("ignore:.*different weights")
def test_each_length_has_a_line_from_the_weights_that_were_scored():
    add_validation(made_up_folder([], out="unscored", weights="bb"), scale=2)
    add_validation(made_up_folder([1]))
    runs, _ = read_sources([Path("unscored"), Path("results")])
    (axes,) = curves.step_figure(Document(runs).panels[0], "exact_match").axes
    assert {line.get_label(): line.get_xydata().tolist() for line in axes.lines} == {
        "length 64 (training)": [[10, 10 / 64], [20, 20 / 64]],
        "length 128": [[10, 10 / 128], [20, 20 / 128]],
    }


@pytest.mark.parametrize("backend", ["module://matplotlib_inline.backend_inline", "svg"])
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


def many_rows(count):
    """Each third under a test-time method, which has dashes of its own."""
    variants = [PLAIN, PLAIN, Variant(extend="ntk")]
    return [
        row
        for n in range(count)
        for row in made_up_rows([1, 0.5], {"encoding.base": 2 + n}, variants[n % 3])
    ]


def test_each_of_forty_training_curves_has_a_look_and_a_name_of_its_own(monkeypatch):
    points = [CurvePoint.model_construct(step=step, loss=1 / step) for step in (1, 2)]
    document = document_of(many_rows(40))
    for run in document.runs:
        run.folder = SimpleNamespace(points=points)
    monkeypatch.setattr(RunFolder, "read_curve", lambda folder: folder.points)
    figure = curves.curve_figure(document.panels[0])
    lines = figure.axes[0].lines
    assert len({(line.get_color(), line.get_marker()) for line in lines}) == 40
    assert len({(line.get_color(), str(line._unscaled_dash_pattern)) for line in lines}) == 40
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert (
        len(legend.texts) == 40
        and figure.bbox.count_contains(legend.get_window_extent().corners()) == 4
    )


@pytest.mark.parametrize("count", [2, 9, 37])
def test_a_figure_carries_the_note_on_an_encoding(count):
    rows = [
        row.model_copy(update={"note": "told where the separators are"}) for row in many_rows(count)
    ]
    figure = by_length.best_figure(document_of(rows).panels[0], "exact_match")
    assert "told where the separators are" in " ".join(figure.get_supxlabel().split())
