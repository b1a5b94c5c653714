"""Separators, repetitive strings, and the paper's layout of mqmtar."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

from posx.errors import InputError
from posx.study import load_study
from posx.tasks import TASKS
from posx.tasks.base import UNSCORED
from posx.tasks.checked import generate
from posx.tasks.streams import Stream


def task_of(name, **options):
    return TASKS[name](TASKS[name].Options(**options))


def test_each_task_names_its_separators():
    named = {name: [task_of(name).token_name(t) for t in TASKS[name].separators] for name in TASKS}
    assert {name: words for name, words in named.items() if words} == {
        **{name: ["BOS", "SEP"] for name in ("copy", "reverse", "sort", "parity")},
        **{name: ["SEP"] for name in ("recall", "mqar", "mqmtar")},
        "addition": ["BOS", "+", "SEP"],
    }


def is_ambiguous(string, context):
    """Whether some run of this many symbols is followed now by one symbol, and now by another."""
    follows = defaultdict(set)
    for at in range(context, len(string)):
        follows[string[at - context : at]].add(string[at])
    return any(len(symbols) > 1 for symbols in follows.values())


@pytest.mark.parametrize(("length", "context", "share"), [(64, 5, 0.85), (1024, 40, 1)])
def test_context_does_not_tell_what_follows_in_a_repetitive_string(length, context, share):
    for repetitive in (False, True):
        tokens, _ = generate(task_of("copy", repetitive=repetitive), length, Stream(0, count=100))
        found = np.mean(
            [is_ambiguous(bytes(r), context) for r in tokens[:, 1 : length // 2].tolist()]
        )
        assert found >= share if repetitive else found == 0


def test_phrases_recur_in_the_longest_string():
    tokens, _ = generate(task_of("copy", repetitive=True), 2**20, Stream(0))
    string = tokens[0, 1 : 2**19].astype(np.uint8).tobytes()
    assert string.find(string[1000:3000], 1001) > 0


@pytest.mark.parametrize("name", ["copy", "reverse"])
@pytest.mark.parametrize("length", [4, 20, 64])
def test_repetitive_chance_is_that_of_a_guess_that_knows_the_phrases(name, length):
    task, n = task_of(name, repetitive=True, end_token=True), length // 2 - 1
    size, right = int(n**0.5), []
    tokens, targets = generate(task, length, Stream(0, count=4000))
    assert [task.solve(tokens[0, : at + 1].tolist()) for at in range(n + 1, 2 * n + 2)] == list(
        targets[0][targets[0] != UNSCORED]
    )
    for string in tokens[:, 1 : n + 1].tolist():
        phrases = [string[at : at + size] for at in range(0, n, size)]
        assert len({tuple(phrase[: len(phrases[-1])]) for phrase in phrases}) <= 2
        # It gets the first phrase by a toss, and always guesses that one. A miss costs one token.
        same = [phrase[0] == phrases[0][0] for phrase in phrases]
        right.append([hit == len(right) % 2 for hit in same])
    assert 1 - (~np.array(right)).sum(1).mean() / (n + 1) == pytest.approx(
        task.chance(length), 0.01
    )
    assert np.all(right, axis=1).mean() == pytest.approx(task.exact_chance(length), abs=0.015)


def test_repetitive_is_refused_with_unique():
    with pytest.raises(InputError, match=r"task\.repetitive: unique"):
        load_study({"task": {"repetitive": True, "unique": True}})


def test_a_subclass_of_copy_keeps_its_released_name():
    Path("mine.py").write_text("import posx\nclass Mine(posx.Copy):\n    pass\n")
    for options in ({}, {"repetitive": False}):
        config = {"recipe": 2, "task": {"name": "mine.py", **options}}
        assert load_study(config).cells[0].name == "rope-mine-s0-d7e5656f243a"


def read_paper_example(names, context):
    """The pairs by the place at which each starts, and the answer, read one token at a time."""
    pairs = {
        at - 2: (names[at - 2 : at], names[at + 1 : at + 3])
        for at in range(context)
        if names[at] == ":"
    }
    values, answer = {tuple(key): value for key, value in pairs.values()}, []
    for at in range(context, context + 12, 3):
        assert names[at] == "?"
        answer += ["?", *values[tuple(names[at + 1 : at + 3])]]
    return pairs, [*answer, "END"]


@pytest.mark.parametrize(
    ("context", "count", "used"), [(32, 4, 32), (64, 8, 64), (65_536, 8738, 61_166)]
)
def test_the_papers_layout(context, count, used):
    task = task_of("mqmtar", layout="paper")
    for tokens, targets in zip(*generate(task, context + 25, Stream("test", count=2)), strict=True):
        names = list(map(task.token_name, tokens.tolist()))
        pairs, answer = read_paper_example(names, context)
        assert list(map(task.token_name, targets[targets != UNSCORED])) == answer
        assert names[-13:] == ["SEP", *answer[:-1]]
        assert [task.solve(tokens[: context + n].tolist()) for n in range(13, 26)] == list(
            targets[-13:]
        )
        for edge in (0, 5):  # a pair's first token, and the blank after it
            cells = [(start + edge - (context - used)) // (used // count) for start in pairs]
            assert cells == list(range(count))
        assert names[:context].count("_") == context - 5 * count
        assert [len(set(map(tuple, side))) for side in zip(*pairs.values(), strict=True)] == [
            count
        ] * 2


def test_the_papers_keys_come_from_a_pool():
    tokens, _ = generate(task_of("mqmtar", layout="paper"), 2**16, Stream("test", count=8))
    rows, colons = np.nonzero(tokens == 1)
    assert len(set(zip(tokens[rows, colons - 2], tokens[rows, colons - 1], strict=True))) == 10_000


def test_the_papers_chance_is_that_of_picking_among_the_values():
    task, right = task_of("mqmtar", layout="paper", vocab=4), []
    for tokens in generate(task, 89, Stream("test", count=1000))[0].tolist():
        pairs, answer = read_paper_example(list(map(task.token_name, tokens)), 64)
        firsts = Counter(value[0] for _, value in pairs.values())
        right.append(5 + sum(firsts[first] / 8 + 1 / firsts[first] for first in answer[1:12:3]))
    assert np.mean(right) / 13 == pytest.approx(task.chance(89), abs=0.003)


@pytest.mark.parametrize(
    "task", [task_of("mqmtar", layout="paper"), task_of("reverse", repetitive=True)]
)
def test_the_curriculum_is_solvable_at_every_length(task):
    for length in range(task.min_curriculum_length or task.min_length, 90):
        tokens, targets = generate(task, length, Stream("train", length, count=4), 89)
        for row, at in np.argwhere(targets != UNSCORED):
            assert task.solve(tokens[row, : at + 1].tolist()) == targets[row, at]
