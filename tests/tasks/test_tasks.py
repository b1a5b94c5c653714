import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from posx.tasks import TASKS
from posx.tasks.base import UNSCORED
from posx.tasks.checked import generate
from posx.tasks.streams import Stream, derive_seed


def task_of(name, **options):
    return TASKS[name](TASKS[name].Options(**options))


tasks = st.one_of(
    st.builds(
        task_of,
        st.sampled_from(["copy", "reverse"]),
        vocab=st.integers(2, 300),
        unique=st.booleans(),
        end_token=st.booleans(),
    ),
    st.builds(
        task_of,
        st.just("recall"),
        pairs=st.integers(1, 32),
        queries=st.integers(1, 9),
        filler=st.sampled_from(["blank", "random"]),
    ),
    st.builds(task_of, st.just("mqar"), key_tokens=st.integers(1, 4), keys=st.integers(2, 40)),
    st.builds(task_of, st.just("flipflop"), write_rate=st.floats(0, 0.9)),
)


@given(tasks, st.integers(0, 400), st.integers(0, 2**62))
def test_examples_have_the_exact_length_and_the_solver_gets_them_all(task, extra, seed):
    length = min(task.min_length + extra, task.max_length)
    tokens, targets = generate(task, length, Stream(seed, count=3))
    assert tokens.shape == targets.shape == (3, length)
    for row, place in np.argwhere(targets != UNSCORED):
        assert task.solve(tokens[row, : place + 1].tolist()) == targets[row, place]
    assert 0 < task.chance(length) <= 1


@given(tasks, st.integers(0, 400))
def test_an_example_does_not_depend_on_its_batch(task, extra):
    length = min(task.min_length + extra, task.max_length)
    together = np.array(generate(task, length, Stream("test", count=9)))
    alone = np.array(generate(task, length, Stream("test", count=2, first=5)))
    assert (together[:, 5:7] == alone).all()


def test_the_layout_of_copy(cli):
    (example,) = cli("sample", "--task", "copy", "--length", 9, "--json").json
    string = example["tokens"][1:4]
    assert example["tokens"] == [1, *string, 2, *string, 0]
    assert example["targets"] == [-100] * 4 + string + [-100] * 2


def test_recall_never_shows_an_answer_and_places_pairs_uniformly():
    task = task_of("recall", pairs=2, filler="blank")
    tokens, targets = generate(task, 17, Stream("test", count=6000))
    assert (tokens[:, 9:] < task.first_value).all() and (targets[:, :9] == UNSCORED).all()
    layouts, counts = np.unique(tokens[:, :8] > 0, axis=0, return_counts=True)
    assert len(layouts) == 15  # 2 pairs among 4 blanks
    assert chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(
    ("name", "options", "guess"),
    [
        ("copy", {}, lambda tokens: 4),
        ("copy", {"unique": True}, lambda tokens: min(set(tokens[1:32]) - set(tokens[33:]))),
        ("recall", {"filler": "blank"}, lambda tokens: max(tokens)),
        ("mqar", {}, lambda tokens: tokens[3]),
        ("flipflop", {}, lambda tokens: 0),
    ],
)
def test_chance_is_what_a_guess_scores(name, options, guess):
    task = task_of(name, **options)
    tokens, targets = generate(task, 64, Stream("test", count=1000))
    hits = [
        guess(tokens[row, : place + 1].tolist()) == targets[row, place]
        for row, place in np.argwhere(targets != UNSCORED)
    ]
    assert np.mean(hits) == pytest.approx(task.chance(64), rel=0.15)


@pytest.mark.parametrize("high", [50, 1000])
def test_distinct_draws_are_distinct_and_uniform(high):
    values = Stream("distinct", count=2000).distinct(high, 40)
    assert all(len(set(row)) == 40 for row in values.tolist())
    assert chisquare(np.bincount(values.ravel(), minlength=high)).pvalue > 0.001


def test_streams_match_splitmix64_in_plain_integers():
    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden = 0x9E3779B97F4A7C15
    assert mix(golden) == 0xE220A8397B1DCDAF  # SplitMix64's first output for seed 0
    key = mix(3 * golden + derive_seed("test", 0))
    expected = [mix(key + (2**32 + column) * golden) % 64 for column in range(5)]
    assert Stream("test", 0, first=3).integers(64, 5).tolist() == [expected]


@pytest.mark.parametrize(
    ("name", "options", "length", "guess"),
    [
        ("copy", {"unique": True}, 8, lambda tokens: min(set(tokens[1:4]) - set(tokens[5:]))),
        ("copy", {"vocab": 2, "end_token": True}, 6, lambda tokens: 3 if len(tokens) == 6 else 4),
        ("flipflop", {}, 64, lambda tokens: 0),
        ("flipflop", {"write_rate": 0.01}, 64, lambda tokens: 1),
        ("flipflop", {"write_rate": 0.5, "read_rate": 0.4}, 12, lambda tokens: 0),
        ("mqar", {"values": 2}, 28, lambda tokens: tokens[3]),
    ],
)
def test_chance_of_exact_match_is_what_a_guess_scores(name, options, length, guess):
    task = task_of(name, **options)
    tokens, targets = generate(task, length, Stream("test", count=6000))
    right = targets == UNSCORED
    for row, place in np.argwhere(~right):
        right[row, place] = guess(tokens[row, : place + 1].tolist()) == targets[row, place]
    assert right.all(1).mean() == pytest.approx(task.exact_chance(length), abs=0.015)
    assert right[targets != UNSCORED].mean() == pytest.approx(task.chance(length), abs=0.015)


def test_three_unique_symbols_have_six_orders():
    assert task_of("copy", unique=True).exact_chance(8) == pytest.approx(1 / 6)


@given(tasks, st.integers(0, 100), st.integers(0, 100))
def test_a_curriculum_gives_true_examples_at_any_batch_size(task, extra, more):
    shortest = task.min_curriculum_length or task.min_length
    train_length = min(task.min_length + extra, task.max_length)
    length = min(shortest + more, train_length)
    tokens, targets = generate(task, length, Stream("train", count=5), train_length)
    for row, place in np.argwhere(targets != UNSCORED):
        assert task.solve(tokens[row, : place + 1].tolist()) == targets[row, place]
    alone = generate(task, length, Stream("train", count=1, first=3), train_length)[0]
    assert (alone == tokens[3]).all()


def test_recalls_curriculum_ends_at_the_task_itself():
    task = task_of("recall", pairs=24)
    assert np.array_equal(generate(task, 64, Stream("a"), 64), generate(task, 64, Stream("a")))
    tokens = generate(task, 9, Stream("a", count=50), 64)[0]
    assert ((tokens[:, :-2] < task.first_value).sum(1) == 3).all()  # an eighth of the pairs
