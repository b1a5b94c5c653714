"""Each table tells the whole story, since any of them may be read alone."""

import json
import time

import pytest

from posx.config.identity import Variant
from posx.config.sections import ReportSettings
from posx.errors import PosxWarning
from posx.reports import notes
from posx.reports.build import select
from posx.reports.render import latex, markdown
from posx.reports.runs import merge, verdict
from posx.reports.sources import folder_verdict, requested_rows
from posx.reports.tables import break_table
from tests.reports.made_up import (
    document_of,
    edited,
    fine_tuned,
    made_up_folder,
    made_up_rows,
    merged,
    printed,
    seeds,
)


def standalone(document):
    """Each table of report.md, of report.tex and of tables/."""
    return [
        *(part for part in markdown.render(document).split("\n#") if "| ---" in part),
        *latex.render(document).split(r"\begin{table}")[1:],
        *latex.table_files(document).values(),
    ]


def test_every_table_of_a_child_says_from_what_and_under_what():
    parent = seeds([1, 0.25], {"label": "base"}, train_seconds=1)
    children = fine_tuned(seeds([1, 0.75], train_seconds=1), parent, 128, "yarn")
    document = document_of(parent + children + seeds([1, 0], {"encoding": "t5"}), baseline="t5")
    own = [text for text in standalone(document) if "0.750" in text]
    assert len(own) > 7 and all("fine-tuned from base under yarn" in t.lower() for t in own)
    assert all(parent[0].run in text for text in own)
    both = latex.table_files(document)["copy-128-exact_match-fine-tuning.tex"]
    assert both.index("base, trained at 64 (before)") < both.index("0.250") < both.index("0.750")


def test_children_of_several_parents_name_rows_that_exist():
    parents = [seeds([1, 0], {"train.lr": lr}) for lr in (0.01, 0.5)]
    children = [row for parent in parents for row in fine_tuned(seeds([1, 1]), parent, 128)]
    before, after = document_of([*parents[0], *parents[1], *children]).panels
    assert {series.label for series in after.series} == {
        f"rope, fine-tuned from ({series.label})" for series in before.series
    }
    assert {series.label for series in document_of(children).panels[0].series} == {
        f"rope, fine-tuned from rope, train.init_from={parent[0].run}" for parent in parents
    }


def test_each_row_of_a_paper_names_its_own_baseline_and_has_an_interval():
    rows = []
    for lr, theirs in ((0.01, 1), (0.5, 0)):
        rows += seeds([1, theirs], {"train.lr": lr})
        rows += seeds([1, 1 - theirs], {"train.lr": lr, "encoding": "alibi"})
    text = latex.table_files(document_of(rows, baseline="rope"))[
        "copy-64-exact_match-difference.tex"
    ]
    assert r"ALiBi, train.lr=0.01 minus RoPE, train.lr=0.01 & $0.000$ & $\mathbf{-1.000}$" in text
    assert r"ALiBi, train.lr=0.5 minus RoPE, train.lr=0.5 & $0.000$ & $\mathbf{+1.000}$" in text
    assert "[0.20, 1.00]" in text and "[-1.00, -0.20]" in text  # 1 - sqrt(2) x 3.84 / 6.84


def test_an_encodings_note_and_the_datas_are_under_every_table():
    told = {"note": "is told the separators", "data": "a.txt; UTF-16", "train_seconds": 1}
    rows = seeds([1] * 9, {"encoding": "t5"}, variant=Variant("window"), **told)
    tables = standalone(document_of(rows + seeds([1] * 9, train_seconds=1), baseline="rope"))
    assert len(tables) > 20
    assert all("t5: is told the separators" in text and "UTF-16" in text for text in tables)


@pytest.mark.parametrize(
    ("encoding", "method", "stays"),
    [("rope", "clamp", True), ("learned", "clamp", False), ("learned", "window", True)],
)
def test_only_the_note_on_untrained_rows_goes_under_an_extension(encoding, method, stays):
    folder = made_up_folder([1], {"encoding": encoding})
    (score,) = folder.path.glob("scores/*")
    stored = json.loads(score.read_text())
    stored["request"]["extend"] = method
    extended = folder.read_scores(folder.path.name)[0][0].model_validate(stored)
    record = folder.read_record().model_copy(update={"note": "a note"})
    (folder.path / "run.json").write_text(record.model_dump_json())
    (row,) = requested_rows(folder, [extended])
    assert (row.note == "a note") == stays


def test_reach_is_a_lower_bound_where_the_longest_test_passed():
    rows = made_up_rows([1, 1]) + made_up_rows([1, 1, 0], {"encoding": "t5"})
    text = markdown.render(document_of(rows))
    assert "| rope | 1.000 | 1.000 | - | 1/1 | ≥128 |" in text and "| 0.000 | 1/1 | 128 |" in text


def test_sizes_are_beside_the_scores_only_where_they_differ():
    cost = {"train_seconds": 21.6, "steps": 4500, "cpu_seconds": 7.5, "operations": 1.234e12}
    rows = made_up_rows([1], parameters=75_264, **cost)
    alike = document_of(rows + made_up_rows([1], {"encoding": "t5"}, parameters=75_392, **cost))
    assert "params" not in markdown.render(alike)
    assert "| rope | 75,264 | 4,500 | 1.23T | 7.5 | 21.6 |" in markdown.render(alike)
    sink = document_of(rows + made_up_rows([1], {"model.sink": True}, parameters=75_272, **cost))
    assert "| rope, model.sink=true | 1.000 | 1/1 | ≥64 | 75.3k | 1.23T |" in markdown.render(sink)
    assert (
        "RoPE & 1.000 & 1/1 & 75.3k & 1.23T" in latex.table_files(sink)["copy-64-exact_match.tex"]
    )


def test_rounding_never_contradicts_a_verdict_or_signs_a_zero():
    rows = seeds([1], loss=2.0)
    for encoding, loss in (("t5", 2.004), ("alibi", 1.99993)):
        rows += seeds([1], {"encoding": encoding}, loss=loss)
    rows += seeds([0.9999], {"encoding": "nope"}, loss=2.0)
    document = document_of(rows, baseline="rope")
    document.look = document.look.model_copy(update={"metrics": ["loss", "exact_match"]})
    text = markdown.render(document)
    assert "| +0.004 [0.004, 0.004] worse |" in text
    assert "| -0.00007 [-0.00007, -0.00007] better |" in text
    assert "| nope | 0.000 [-0.57, 0.57] | 3 |" in text and "-0.000 " not in text


def test_an_unequal_search_is_said_under_the_scores():
    rows = seeds([1], {"encoding": "t5"}, validation_loss=1)
    for lr in (0.01, 0.02, 0.04):
        rows += seeds([1], {"train.lr": lr}, count=2 + (lr > 0.01), validation_loss=abs(lr - 0.02))
    unequal = "unequal: t5 had 1 value (0.02); rope had 3 values (0.01, 0.02, 0.04)"
    with pytest.warns(PosxWarning, match="the search was unequal"):
        document = select(merge(rows), ReportSettings(), {"best": "train.lr"})
    assert unequal in latex.table_files(document)["copy-64-exact_match.tex"]
    assert [row[-1].text for row in document.choice_table.rows] == ["0, 1, 2", "0, 1"]


def test_break_lengths_have_a_table():
    found = {"run": "r-s0", "label": "coupled", "variant": "yarn", "note": "is told"}
    found |= {"metric": "exact_match", "level": 0.9, "holds_at": 96, "holds_score": 0.95}
    found |= {"holds_examples": 256, "fails_at": 99, "fails_score": None, "fails_examples": 32}
    open_ended = {**found, "variant": "plain", "fails_at": None, "fails_examples": None}
    table = break_table([found, open_ended])
    assert [[cell.text for cell in row] for row in table.rows] == [
        ["coupled + yarn, r-s0", "0.9", "96", "0.950", "99", "not finite"],
        ["coupled, r-s0", "0.9", "≥96", "0.950", "-", "-"],
    ]
    assert "coupled: is told." in table.notes


def test_a_test_seed_that_all_rows_share_is_said_once():
    rows = [
        row
        for encoding in ("rope", "t5")
        for row in made_up_rows([1], {"encoding": encoding}, Variant(seed=7))
    ]
    text = printed(document_of(rows))
    assert text.count("eval.seed=7") == 1 and "+" not in text


def test_a_users_label_stands_alone_and_the_set_up_explains_it():
    rows = made_up_rows([1]) + made_up_rows([1], {"label": "brief", "train.steps": 99})
    document = document_of(rows)
    assert [series.label for series in document.panels[0].series] == ["rope", "brief"]
    assert notes.set_up(document.panels)["brief"] == "train.steps=99"


def test_a_child_that_stopped_early_shows_the_steps_that_it_took():
    parent = made_up_rows([1, 0], steps=700)
    document = document_of(parent + fine_tuned(made_up_rows([1, 1], steps=25), parent, 128))
    text = markdown.render(document)
    assert "is 25 steps at length 128" in text and "| rope, fine-tuned from rope | 25 |" in text


@pytest.mark.parametrize(
    ("card", "path", "title"),
    [
        ({"length": 64}, None, "configured for 64"),
        ({"length": 64, "length_given": True}, "mine.txt", "pretrained at 64"),
        ({"length": 256}, "mine.txt", "pretrained at 64"),
    ],
)
def test_a_pretrained_models_captions_claim_only_what_is_known(card, path, title):
    changes = {
        "model": {"pretrained": {"hash": "ab", **card}},
        "task": {"name": "text", "path": path},
    }
    document = document_of([edited(row, changes, data="a corpus") for row in made_up_rows([1, 1])])
    for text in standalone(document):
        assert ("configured for" in text) == (title == "configured for 64")
        assert ("probably seen" in text) == (path is None) and "never trained" not in text
    assert title in document.panels[0].title


@pytest.mark.parametrize(
    ("method", "follows"), [("yarn", True), ("yarn(factor=4)", False), ("rerope", False)]
)
def test_a_factor_that_follows_the_test_length_is_said_to(method, follows):
    tables = standalone(document_of(made_up_rows([1, 1], variant=Variant(method))))
    assert {"follows the test length" in text for text in tables} == {follows}


@pytest.mark.parametrize(("bits", "bigram", "solved"), [(8.07, 9.05, False), (3, 3.5, True)])
def test_text_must_beat_a_uniform_guess_too(bits, bigram, solved):
    text = {"metrics": "bits_per_byte", "bits_per_byte": bits, "baseline_bits": bigram}
    rows = made_up_rows([1], solved=True, **text)
    assert verdict(rows) is merged(rows)[0].solved is solved


@pytest.mark.parametrize(("scores", "solved"), [([], None), ([0.5, 1], False), ([0.9, 0], True)])
def test_a_folder_has_no_verdict_until_it_is_scored(scores, solved):
    assert folder_verdict(made_up_folder(scores)) is solved


def test_a_pretrained_model_is_measured_against_itself_and_never_unsolved():
    changes = {"model": {"pretrained": {"hash": "ab"}}, "train": {"length": 64}}
    columns = {"label": "pythia", "parameters": 70_000_000, "train_seconds": 0, "steps": 0}
    rows = [edited(row, changes, **columns) for row in made_up_rows([0.6, 0.55, 0.5])]
    document = document_of(rows)
    text = markdown.render(document)
    assert "pretrained at 64" in text and "| pythia | 0.600 | 0.550 | 0.500 | 128 |" in text
    assert not any(word in text for word in ("†", "is solved", "seconds", "=off", "One seed"))
    assert verdict(rows) is merged(rows)[0].solved is None
    assert "olved" not in text + latex.render(document)
    guessing = [row.model_copy(update={"chance": 0.55, "exact_chance": 0.55}) for row in rows]
    assert "| pythia | 0.600 | 0.550 | 0.500 | - |" in markdown.render(document_of(guessing))


@pytest.mark.slow
def test_a_large_table_takes_time_in_proportion_to_its_rows():
    first = seeds([1, 1, 1])

    def seconds(count):
        rows = [
            edited(row, {"label": f"r{n}", "encoding": {"name": "rope", "base": 2 + n}})
            .model_copy(update={"run": f"{row.run}{n}", "label": f"r{n}"})
            .model_copy(update={"exact_match": 1 - n / count, "token_accuracy": 1 - n / count})
            for n in range(count)
            for row in first
        ]
        start = time.process_time()
        document = document_of(rows, baseline="r0")
        document.summary(), markdown.render(document), latex.render(document)
        latex.table_files(document)
        return time.process_time() - start

    seconds(5)
    assert seconds(240) < 16 * seconds(30)
