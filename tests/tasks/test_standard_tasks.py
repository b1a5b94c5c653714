import re
from pathlib import Path

import numpy as np
import pytest

import posx
from posx.tasks import TASKS
from posx.tasks.streams import Stream


def task_of(name, **options):
    return TASKS[name](TASKS[name].Options(**options))


def spelled(task, length, count=40):
    """Each example's tokens, and its scored targets, as text."""
    tokens, targets = task.generate(length, Stream("test", count=count))
    rows = zip(tokens.tolist(), targets.tolist(), strict=True)
    return [
        (task.spell_tokens(row), task.spell_tokens([t for t in own if t >= 0])) for row, own in rows
    ]


@pytest.mark.parametrize(
    ("length", "pairs", "position", "distance"), [(64, 4, 22.2, 19.2), (256, 16, 88.4, 73.4)]
)
def test_zoologys_queries_lie_where_its_own_do(length, pairs, position, distance):
    tokens, targets = task_of("zoology", pairs=pairs).generate(length, Stream("test", count=20_000))
    rows, places = np.nonzero(targets >= 0)
    keys = (tokens[rows, : 2 * pairs] == tokens[rows, places, None]).argmax(1)
    assert len(rows) == pairs * 20_000 and not (places % 2).any()
    assert (places.mean(), (places - keys).mean()) == pytest.approx((position, distance), rel=0.01)


@pytest.mark.parametrize("length", [6, 8, 64, 200])
def test_addition_adds(length):
    for tokens, answer in spelled(task_of("addition"), length, 200):
        a, b = re.match(r"BOS(\d+)\+(\d+)SEP", tokens.replace(" ", "")).groups()
        assert int(a[::-1]) + int(b[::-1]) == int(answer.replace(" ", "")[::-1])
        assert len(a) == len(b) == length // 3 - 1


def test_sort_sorts_and_parity_counts():
    for tokens, answer in spelled(task_of("sort"), 41):
        assert sorted(map(int, tokens.split(" SEP")[0].split()[1:])) == list(
            map(int, answer.split())
        )
    for scratchpad in (True, False):
        for tokens, answer in spelled(task_of("parity", scratchpad=scratchpad), 41):
            assert tokens.split("SEP")[0].count("1") % 2 == int(answer[-1])


@pytest.mark.parametrize(("context", "pairs"), [(15, 2), (44, 5), (64, 8), (600, 80)])
def test_mqmtar_has_the_published_layout(context, pairs):
    for tokens, answer in spelled(task_of("mqmtar"), context + 20):
        stored = dict(re.findall(r"(\d+ \d+) : (\d+ \d+) _", tokens))
        asked = re.findall(r"\? (\d+ \d+)", tokens)
        assert len(stored) == pairs and len(asked) == 4 and tokens.split().index("?") == context
        assert " ".join(stored[key] for key in asked) == answer


@pytest.mark.parametrize(
    "name",
    [*sorted(TASKS.keys() - {"text", "needle"}), pytest.param("text", marks=pytest.mark.slow)],
)
def test_each_built_in_task_passes_its_checks(name):
    findings = posx.check(name)
    assert list(findings.query("not passed").detail) == [] and set(findings.task) == {name}


TEMPLATE = """
import numpy as np, posx
class Mine(posx.Task):
    vocab_size, min_length = 8, 3
    def generate(self, length, random):
        tokens = random.integers(8, length)
        targets = np.roll(tokens, 1, axis=1)
        targets[:, 0] = posx.UNSCORED
        return tokens, targets
    def solve(self, tokens): return tokens[-2]
    def chance(self, length): return 1 / 8
"""


@pytest.mark.parametrize(
    ("right", "wrong", "failed"),
    [
        ("", "", set()),
        ("np.roll(tokens, 1, axis=1)", "tokens.copy()", {"solver", "chance", "no leak"}),
        ("np.roll(tokens, 1, axis=1)", "(tokens + 1) % 8", {"solver", "chance", "no leak"}),
        ("tokens, 1, axis", "tokens, -1, axis", {"solver"}),
        (
            "random.integers(8, length)",
            "np.random.randint(8, size=(random.count, length))",
            {"batch"},
        ),
        ("random.integers(8, length)", "random.integers(12, length) % 8", {"chance"}),
        (
            "    def chance",
            "    def data_fingerprint(self): return 'x'\n    def chance",
            {"splits"},
        ),
        ("    def chance", "    fixed_targets = 2\n    def chance", {"fixed targets"}),
    ],
)
def test_each_check_of_a_task_catches_its_fault(cli, right, wrong, failed):
    Path("mine.py").write_text(TEMPLATE.replace(right, wrong))
    findings = cli("check", "mine.py", "--json", expect=int(bool(failed))).json
    assert {finding["check"] for finding in findings if not finding["passed"]} == failed
