import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom
from typer.main import get_command

import posx
from posx.cli.app import app
from posx.encodings import ENCODINGS
from posx.encodings.base import LAYER_HOOKS
from posx.reports.rows import Row
from posx.reports.statistics import estimate
from posx.study import load_study
from posx.tasks import TASKS
from tests.helpers import ROOT, documented, tiny
from tests.pretrained.conftest import saved  # noqa: F401

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


def blocks(page):
    """Each code block's language, its file name if it has one, and its text."""
    for language, text in FENCED.findall((DOCS / page).read_text("utf-8")):
        named = re.match(r"# (\w+\.\w+)\n", text)
        yield language, named and named[1], text


def shortened(words, model):
    settings = ["eval.examples=2"] if words[0] in ("train", "sweep", "eval") else []
    if "pretrained.yaml" in words:
        settings += [f"model.pretrained={model}", "task={name: text, scored: 16}"]
    elif words[0] in ("train", "sweep"):
        settings.append("train.steps=2")
    flags = [word for setting in settings for word in ("--set", setting)]
    return [*words, *flags, *(["--workers", 1, "--tables-only"] if words[0] == "sweep" else [])]


def first_words(output):
    """What a shorter run leaves the same: how each line starts, without its numbers."""
    return set(re.findall(r"^[a-z]+(?: \+ [a-z]+)?", output, re.M | re.I))


def test_the_tutorial_runs_from_an_empty_folder(cli, saved):  # noqa: F811
    model, printed = saved("gpt_neox", name="pythia"), ""
    for language, name, text in blocks("tutorial.md"):
        if name:
            Path(name).write_text(text)
        elif language == "text":
            assert first_words(text) <= first_words(printed), printed
        elif language == "sh":
            printed = ""
            for program, *words in (shlex.split(line, comments=True) for line in text.splitlines()):
                assert program in ("posx", "pip")
                if program == "posx":
                    printed += cli(*shortened(words, model)).out
        else:
            assert language == "latex"
            for path in re.findall(r"\\(?:input|includegraphics\S*?)\{(\S+?)\}", text):
                assert Path(path).stat().st_size
    assert set(posx.runs().state) == set(posx.runs(out="real").state) == {"done"}


EXAMPLES = [name for language, name, _ in blocks("plugins.md") if language == "python"]


# A test-time method needs a trained run, so tests/encodings/test_combining.py has that one.
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "grouped.py"])
def test_each_example_of_a_plugin_passes_the_checks(cli, name):
    Path(name).write_text(documented("plugins.md", name))
    cli("check", name, "--set", "model={width: 16, heads: 2}", "--set", "train.length=16")


@pytest.mark.slow
def test_the_abacus_example_trains_the_rows_past_the_training_length():
    Path("abacus.py").write_text(documented("plugins.md", "abacus.py"))
    spec = {"name": "./abacus.py", "random_offset": 256}
    tables = [
        posx.load_run(
            posx.train(tiny(steps, encoding=spec, task="addition"), device="cpu").path[0]
        ).model.encoding.table.weight
        for steps in (1, 3)
    ]
    assert (tables[0] != tables[1])[28:].any()


@pytest.mark.slow
def test_the_python_example_runs():
    Path("study.py").write_text(documented("runs.md", "study.py"))
    assert list(runpy.run_path("study.py")["rows"].length) == [64, 128]


@pytest.mark.parametrize("page", ["configs.md", "sweeps.md"])
def test_the_configs_on_a_page_load(page):
    texts = [text for language, _, text in blocks(page) if language == "yaml"]
    Path("config.yaml").write_text("".join(texts))
    assert load_study("config.yaml").cells


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("encodings.md", ENCODINGS.keys() - {"mix"}),
        ("tasks.md", TASKS),
        ("plugins.md", LAYER_HOOKS),
        ("runs.md", Row.model_fields),
    ],
)
def test_the_reference_leaves_nothing_out(page, names):
    text = (DOCS / page).read_text("utf-8")
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []


def test_every_command_has_the_flags_that_the_docs_give_it():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    lines = re.findall(r"^posx (\w.*)", "".join(t for _, t in FENCED.findall(text)), re.M)
    lines += re.findall(r"`posx\s(\w[^`]*)`", text)
    commands = get_command(app).commands
    assert len(lines) > 50
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        flags = {flag for option in commands[name].params for flag in option.opts}
        assert {word for word in words if word.startswith("--")} <= flags, (name, words)


def test_the_coverage_of_the_intervals_is_as_stated():
    stated = re.findall(r"^\| (\d+) \| (.+) \|$", prose(DOCS / "reports.md"), re.M)
    shares = np.arange(1, 100)[:, None] / 100
    assert stated
    for seeds, figures in ((int(count), figures) for count, figures in stated):
        found = [estimate([1] * k + [0] * (seeds - k), 256) for k in range(seeds + 1)]
        low, high = np.array([(interval.low, interval.high) for interval in found]).T
        odds = binom.pmf(range(seeds + 1), seeds, shares)
        coverage = (odds * ((low <= shares) & (shares <= high))).sum(1)
        assert figures == f"{coverage.mean():.3f} | {coverage.min():.3f} | {high[0]:.2f}"


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    titles = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
