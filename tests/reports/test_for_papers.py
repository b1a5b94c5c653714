"""Tables and figures as a paper takes them, and the `report:` section that keeps them so."""

import re
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from scipy import stats

import posx
from posx.reports.plots.figures import draw
from posx.tasks.metrics import LOSS
from tests.helpers import documented, tiny, write_config
from tests.reports.made_up import document_of, made_up_folder, made_up_rows, markdown, paired


def seeds(encoding, *scores, **overrides):
    for seed, score in enumerate(scores):
        made_up_folder([1, score], {"encoding": encoding, "seed": seed, **overrides})


def table(name="copy-64-exact_match"):
    return Path(f"results/tables/{name}.tex").read_text()


def test_bold_needs_the_seeds_support():
    seeds("rope", 0.1, 0.12, 0.11)
    seeds("alibi", 0.9, 0.2, 1)
    posx.report(figures=False)
    assert "textbf" not in table() and r"\label{tab:copy-64-exact_match}" in table()
    seeds("t5", 0.8, 0.82, 0.84, task="recall")
    seeds({"name": "rope", "base": 50}, 0.1, 0.12, 0.11, task="recall")
    posx.report(figures=False)
    assert re.findall(r"(\S+) & .*textbf\{(.*?)\}(\S+)", table("recall-64-exact_match")) == [
        ("T5", "0.820", r"$_{\pm.02}$")
    ]
    assert "RoPE(base=50) &" in table("recall-64-exact_match") and "ALiBi &" in table()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_table_and_figure_goes_into_a_paper_whatever_its_labels():
    for index, label in enumerate([r"\x{&%$#^~ éβ$", "[a]", "rope", "*"]):
        seeds({"name": "rope", "base": 2 + index}, 0.1, 0.5, label=label)
    seeds("alibi", 0.9)
    posx.report(baseline="alibi")
    view = Path("results/views/baseline=alibi")
    inputs = [rf"\input{{{path}}}\ref{{tab:{path.stem}}}" for path in view.glob("tables/*")]
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        + "".join(inputs)
        + rf"\includegraphics[width=\linewidth]{{{view}/figures/copy-64-exact_match}}"
        + r"\end{document}"
    )
    for _ in range(2):
        done = subprocess.run(
            ["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True
        )
    log = done.stdout.decode(errors="replace")
    assert done.returncode == 0 and "undefined" not in log and len(inputs) == 5, log
    # A user's own label is not respelled.
    assert "\nrope & " in (view / "tables/copy-64-exact_match.tex").read_text()


@pytest.mark.parametrize("differences", [[0.1, 0.3, -0.05], [0.5, 0.1, 0.3], [-0.2, 0.1, -0.1]])
def test_the_seeds_that_would_tell_give_about_four_chances_in_five(differences):
    count, effect = (
        paired(differences, [0] * 3, 256, LOSS).seeds_to_tell,
        abs(stats.tmean(differences)) / stats.tstd(differences),
    )

    def power(n):
        return stats.nct.sf(stats.t.ppf(0.975, n - 1), n - 1, effect * n**0.5)

    assert power(count) > 0.78 and power(count - 2) < 0.8


def test_seeds_that_agree_tell_at_just_the_count_that_was_advised():
    count = paired([1] * 3, [0.7] * 3, 256).seeds_to_tell
    lows = [paired([1] * n, [0.7] * n, 256).estimate.low for n in (count - 1, count)]
    assert lows[0] <= 0 < lows[1]


def test_cant_tell_says_what_would(cli):
    seeds("rope", 0.5, 0.5, 0.5)
    seeds("alibi", 0.6, 0.8, 0.45)
    seeds("t5", 0.51, 0.51, 0.51)
    text = markdown(cli, "--baseline", "rope")
    assert f"can't tell (\\~{paired([0.6, 0.8, 0.45], [0.5] * 3, 256).seeds_to_tell} seeds)" in text
    assert "can't tell (more examples)" in text


def test_a_long_report_opens_with_a_summary(cli):
    for task in ("copy", "recall"):
        seeds("alibi", 0.95, task=task)
    text = markdown(cli)
    assert text.index("alibi reaches 128") < text.index("|")


def test_the_report_section_is_kept_whenever_the_tables_are_rewritten(cli, swept):
    section = documented("reports.md", "paper.yaml").partition("report:")[1:]
    Path("paper.yaml").write_text(Path(write_config(tiny())).read_text() + "".join(section))
    cli("sweep", "--config", "paper.yaml", "--tables-only")
    assert "Linear biases" in cli("eval", "--all", "--lengths", 50).out
    text = (swept / "report.md").read_text()
    assert "Copying, trained at 28: exact match minus rope's" in text and "recall," in text
    own = (swept / "views/paper/report.md").read_text()
    assert "Copying, trained at 28" in own and "recall," not in own
    assert text.index("| Linear biases") < text.index("| rope")
    assert "recall," in markdown(cli, "--where", "task=recall")
    cli("sweep", "--config", write_config(tiny(report={})), "--tables-only")
    assert "Linear" not in (swept / "report.md").read_text()


def test_a_section_that_names_missing_runs_costs_no_table(cli):
    report = {"baseline": "t5", "where": "seed=7", "order": ["ropee"]}
    err = cli("sweep", "--config", write_config(tiny(report=report)), "--tables-only").err
    assert all(f"report.{key}" in err for key in report) and Path("results/report.md").exists()


def test_any_task_can_report_its_loss(swept):
    cells, rows = posx.report(metrics="loss", figures=False), posx.evaluate(where="task=copy")
    expected = rows.query("label == 'rope' and length == 40").loss.mean()
    assert cells.query("task == 'copy' and label == 'rope'")["mean"].iloc[1] == pytest.approx(
        expected
    )


def test_points_stand_where_they_were_measured_and_a_plugin_stands_out():
    Path("fading.py").write_text(documented("plugins.md", "fading.py"))
    for encoding in ("rope", {"name": "rope", "base": 5}, "alibi", "fading.py"):
        seeds(encoding, 0.25, 0.75)
    figure = posx.figures(intervals=True)["copy-64-exact_match"]
    lines = {line.get_label(): line for line in figure.axes[0].lines if line.get_label()[0] != "_"}
    chance = lines.pop("chance")
    assert all(line.get_xydata().tolist() == [[64, 1], [128, 0.5]] for line in lines.values())
    assert len({line.get_color() for line in [*lines.values(), chance]}) == 5
    assert lines["fading"].get_linewidth() > 1.5 * lines["RoPE"].get_linewidth()
    assert len(figure.axes[0].collections) == 4 and not Path("results/figures").exists()


def test_score_against_a_setting_is_in_numeric_order(cli):
    for base, score in ((500, 0.5), (10_000, 0.25), (20, 0.75)):
        seeds({"name": "rope", "base": base}, score)
    seeds("alibi", 1)
    axes = posx.figures(x="encoding.base")["copy-64-exact_match_by_encoding_base"].axes[1]
    assert axes.lines[0].get_xydata().tolist() == [[20, 0.75], [500, 0.5], [10_000, 0.25]]
    assert axes.lines[0].get_label() == "RoPE" and axes.get_xscale() == "log"
    assert "did you mean" in cli("report", "--x", "encoding.bas", expect=2).err


@pytest.mark.slow
def test_close_lengths_do_not_print_their_ticks_over_each_other():
    (first,) = made_up_rows([1])
    rows = [first.model_copy(update={"length": n}) for n in (64, 65, 66, 140, 141, 900)]
    figure = draw(document_of(rows))["copy-64-exact_match"].figure
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
    assert len(boxes) == 3 and not any(a.overlaps(b) for a, b in pairwise(boxes))
