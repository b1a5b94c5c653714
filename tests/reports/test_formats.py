import csv
import html
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import posx

LABELS = ["[red]x[/]", "a|b *c* _d_", "=1+1", "'q", "None", "<script>x</script>", r"\x{&%$#^~ éβ$"]


@pytest.fixture
def labelled(add_run):
    for index, label in enumerate(LABELS):
        add_run([1, 0.5], {"label": label, "encoding.base": 2 + index})


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def test_labels_stay_text(cli, labelled, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    printed = cli("report").out
    markdown = MarkdownIt().enable("table").render(Path("results/report.md").read_text())
    page = Path("results/report.html").read_text()
    for label in LABELS:
        assert label in printed
        assert f"<td>{html.escape(label, quote=False)}</td>" in markdown
        assert label in map(html.unescape, re.findall(r'<th scope="row">([^<]*)</th>', page))
    assert {row["label"] for row in cli("report", "--json", "--tables-only").json} == set(LABELS)
    with Path("results/results.csv").open(newline="") as file:
        assert not any(value.startswith("=") for row in csv.reader(file) for value in row)


@needs("pdflatex")
def test_latex_compiles_alone_and_inside_a_paper(cli, labelled, add_run):
    add_run([1, 0.2], {"encoding": "hard_alibi"})
    add_run([0.5, 0.1], {"encoding": "hard_alibi", "seed": 1})
    text = cli("report", "--format", "latex", "--baseline", "hard_alibi", "--tables-only").out
    assert r"\toprule" in text and r"hard\_alibi" in text
    Path("alone.tex").write_text(text)
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{alone}\end{document}"
    )
    for name in ("alone", "paper"):
        done = subprocess.run(["pdflatex", "-interaction=nonstopmode", name], capture_output=True)
        assert done.returncode == 0, done.stdout.decode(errors="replace")


@needs("chromium")
def test_the_page_is_self_contained_and_its_switches_work(cli, swept):
    cli("report")
    page = (swept / "report.html").read_text()
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    probe = """<script>
        const seen = () => [...document.querySelectorAll("h3")].find(h => h.offsetParent).innerText;
        const first = seen();
        for (const menu of document.querySelectorAll("select")) {
            menu.selectedIndex = 1; menu.dispatchEvent(new Event("change"));
        }
        const drawn = () => [...document.images].filter(image => image.naturalWidth).length;
        const figure = [...document.querySelectorAll("figure")].find(f => f.offsetParent);
        const lines = () => [...figure.querySelectorAll("polyline")]
            .filter(line => line.getBoundingClientRect().width).length;
        const before = lines();
        figure.querySelector("input").click();
        figure.querySelectorAll(".series")[1].querySelector("circle")
            .dispatchEvent(new Event("pointerenter"));
        const read = figure.querySelector("output").innerText;
        onload = () => document.title = [first, seen(), drawn(), before, lines(), read];
    </script>"""
    Path("probe.html").write_text(page + probe)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --user-data-dir=profile --dump-dom"
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *flags.split(), *sandbox, Path("probe.html").resolve().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    titles = (
        "copy, trained at 28: exact match,recall, trained at 28: token accuracy (teacher-forced)"
    )
    cells = posx.report(figures=False).query("task == 'recall' and score == 'token_accuracy'")
    mean = cells.query("label == 'alibi' and length == 28")["mean"].item()
    title = re.search("<title>(.*)</title>", shown)[1]
    assert title.startswith(f"{titles},2,3,2,alibi † at 28: {mean:.3f} [")


def test_outdated_figures_go_and_the_users_own_stay(cli, add_run):
    for task in ("copy", "recall"):
        add_run([1, 1], {"task": task})
    cli("report", "--where", "task=recall")
    Path("results/figures/mine.png").touch()
    cli("report", "--where", "task=copy")
    names = {path.name for path in Path("results/figures").glob("*.png")}
    assert names == {"copy-64-exact_match.png", "copy-64-token_accuracy.png", "mine.png"}
