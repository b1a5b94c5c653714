"""The table that a sweep ends with."""

import pytest

from tests.reports.made_up import document_of, made_up_rows, printed, seeds

T5 = {"encoding": "t5"}


def lines_of(text):
    """The entries of each row, by its first word."""
    return {line.split()[0]: line.split()[1:] for line in text.splitlines()[::-1] if line.strip()}


def test_each_task_has_one_table_and_each_row_one_line_within_80_columns():
    rows = []
    for task in ("copy", "recall"):
        rows += seeds([1] * 7, {"task": task, "encoding": "sinusoidal"})
        rows += seeds([1] + [0] * 6, {"task": task})
        rows += seeds([None] * 7, {"task": task, **T5}, reason="the loss was nan")
        rows += seeds([0.95] * 7, {"task": task, "encoding": "alibi", "label": "long " * 9 + "one"})
    text = printed(document_of(rows, baseline="rope"), width=80)
    assert max(map(len, text.split("rope-copy")[0].split("t5-copy")[0].splitlines())) <= 80
    tables = text.split("\n\n")[:2]
    for table in tables:
        body = table.partition("\nchance")[0].splitlines()[3:]
        assert len(body) == 4 and f"[1] {'long ' * 9}one" in table
        assert lines_of(table)["rope"] == ["1.000", *["0.000"] * 6, "3/3", "64"]
    assert "diverged: the loss was nan" in text and "continued" not in text


def test_a_mean_is_marked_where_its_seeds_disagree_or_are_missing_and_only_then_explained():
    rows = seeds([1, 1, 0], T5)
    assert not set("~°†+") & set(printed(document_of(rows)))
    for seed, scores in enumerate([[1, 1, 0.5], [0.9, 0.1]]):
        rows += made_up_rows(scores, {"seed": seed})
    text = printed(document_of(rows))
    assert lines_of(text)["rope"][:3] == ["0.950", "0.550~", "0.500°"]
    assert "~ seeds differ by over 0.2" in text and "° some seeds" in text


def test_verdicts_stay_and_intervals_and_cost_need_full():
    rows = seeds([1, 0, 1], train_seconds=1) + seeds([1, 1, 0], T5)
    document = document_of(rows, baseline="rope")
    brief = printed(document)
    assert lines_of(brief)["t5"][:3] == ["1.000", "1.000+", "0.000-"]
    assert "+ clearly better than rope" in brief
    for words in (".43\N{EN DASH}1", "token accuracy", "minus rope", "cost of a run"):
        assert words not in brief and words in printed(document, full=True)


@pytest.mark.parametrize(
    ("rope", "t5", "sentence"),
    [
        (
            [1, 0, 0],
            [1, 0.9, 0],
            "t5 reaches furthest: the mean exact match stays at 0.9 or more up to 128 tokens.",
        ),
        (
            [1, 1],
            [1, 1],
            "t5 and rope reach furthest: the mean exact match stays at 0.9 or "
            "more up to 128 tokens, the longest test.",
        ),
        ([1, 0], [0, 1], "No row reaches past 64 tokens"),
        ([1], [1], "no longer test has a score"),
    ],
)
def test_one_sentence_says_which_reaches_furthest(rope, t5, sentence):
    assert sentence in printed(document_of(seeds(rope) + seeds(t5, T5)))


def test_one_example_is_singular():
    assert "1 example at each" in printed(document_of(made_up_rows([1], examples=1)))
