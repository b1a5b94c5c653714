import csv
import html
import re
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from posx.errors import InputError
from posx.reports.render import latex
from posx.reports.rows import read_csv, to_csv, to_json
from tests.reports.made_up import edited, made_up_rows, markdown, training_of

LABELS = [
    "[red]x[/]",
    "a|b *c* _d_",
    "=1+1",
    "a;=3+3;'b",
    "'q",
    "None",
    "<script>x</script>",
    r"\x{&%$#^~ éβ$",
]


@pytest.fixture
def labelled(add_run):
    for index, label in enumerate(LABELS):
        add_run([1, 0.5], {"label": label, "encoding.base": 2 + index})


def test_labels_stay_text(cli, labelled, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    printed = cli("report").out
    rendered = MarkdownIt().enable("table").render(Path("results/report.md").read_text())
    page = Path("results/report.html").read_text()
    for label in LABELS:
        assert label in printed
        assert f"<td>{html.escape(label, quote=False)}</td>" in rendered
        assert label in map(html.unescape, re.findall(r'<th scope="row">([^<]*)</th>', page))
    assert {row["label"] for row in cli("report", "--json", "--tables-only").json} == set(LABELS)
    with Path("results/results.csv").open(newline="") as file:
        assert not any(re.search("(^|;)=", value) for row in csv.reader(file) for value in row)


@pytest.mark.needs("pdflatex")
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


@pytest.mark.slow
@pytest.mark.needs("pdflatex")
def test_any_character_compiles_and_the_usual_symbols_are_kept():
    assert latex.escape("θ=10⁴ ≥") == r"\ensuremath{\theta}=10\ensuremath{^4} \ensuremath{\geq}"
    lines = "\n\n".join(f"x{latex.escape(chr(code))}x" for code in range(32, 0x3000))
    Path("all.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{lines}\end{{document}}"
    )
    command = ["pdflatex", "-draftmode", "-interaction=nonstopmode", "all"]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")


@pytest.mark.parametrize("above", ["\n", "\r\n\r\n", "sep=,\n", 'My "results; of May\n,,,\n'])
def test_a_csv_is_read_whole_under_other_lines(above):
    rows = made_up_rows([1, 0.5])
    Path("a.csv").write_text(above + to_csv(rows), newline="")
    assert read_csv(Path("a.csv")) == rows
    Path("a.csv").write_text(above + to_csv(rows).replace(",0.5,", ",7,"), newline="")
    with pytest.raises(InputError, match=f"a.csv:{len(above.splitlines()) + 3}:"):
        read_csv(Path("a.csv"))


def test_a_csv_without_the_header_is_refused():
    Path("a.csv").write_text("name,score\n")
    with pytest.raises(InputError, match="no line names the column"):
        read_csv(Path("a.csv"))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("task_label", "Task_Label").replace("run,", " RUN ,", 1),
        lambda text: text.replace("\n", "\n   \n"),
        lambda text: text.replace(",copy,", ",copy ,", 1),
        lambda text: text.replace(",copy,rope,", ",Copy,rope.,", 1),
    ],
    ids=["header", "spaces", "cell", "case"],
)
def test_a_csv_that_was_typed_in_gives_the_same_rows(change):
    rows = made_up_rows([1, 0.5])
    Path("a.csv").write_text(change(to_csv(rows)))
    assert read_csv(Path("a.csv")) == rows


@pytest.mark.parametrize("home", ["/home/me/", "C:\\Users\\me\\"])
def test_files_for_publishing_name_no_folder_of_the_users(home):
    changes = {
        "encoding": {"name": f"{home}mine.py"},
        "task": {"name": "text", "path": [f"{home}a.txt"]},
        "model": {"pretrained": {"name": f"{home}model", "hash": "ab"}},
    }
    columns = {"code": '{"task.data": "cd"}', "reason": f"can't read {home}a.txt"}
    rows = [edited(row, changes, **columns) for row in made_up_rows([None])]
    assert not re.search(r"\bme\b", to_csv(rows) + to_json(rows))
    Path("a.csv").write_text(to_csv(rows))
    (again,) = read_csv(Path("a.csv"))
    assert training_of(again) == training_of(rows[0]) and again.reason == "can't read a.txt"


@pytest.mark.parametrize("name", ["# t", "- t", "1. t", "+ t"])
def test_a_tasks_name_starts_no_heading_or_list(cli, add_run, name):
    add_run([1], {"task": "recall"})
    add_run([1], task_label=name)
    assert f"<li>{name}, trained at 64:" in MarkdownIt().render(markdown(cli))


def test_latex_opens_and_closes_its_quotes():
    assert latex.escape('"a"') == r"{\textquotedblleft}a{\textquotedblright}"
