import pytest

from tests.reports.made_up import DATA, cells, markdown


def test_values_that_share_no_seed_are_not_compared(cli):
    reply = cli("report", DATA / "best-no-shared-seed.csv", "--best", "train.lr", expect=2)
    assert "share no seed (0.005 has 1; 0.02 has 0)" in reply.err


@pytest.mark.parametrize(
    ("encoding", "key", "values", "follower"),
    [
        ("nape", "model.heads", [2, 4, 8], "encoding.biased_heads"),
        ("t5", "encoding.max_distance", [8, 16, 32], "encoding.buckets"),
    ],
)
@pytest.mark.parametrize("winner", [0, 1, 2])
def test_a_derived_default_makes_one_choice(cli, add_run, encoding, key, values, follower, winner):
    for place, value in enumerate(values):
        loss = 0.1 if place == winner else 0.5
        add_run([1, value / 100], {"encoding": encoding, key: value}, validation_loss=loss)
    assert list(cells(best=key)["mean"]) == [values[winner] / 100]
    reply = cli("report", "--best", key, "--format", "md", "--tables-only")
    assert f"{follower} changes with {key}" in reply.out
    assert ("edge of the grid" in reply.err) == ('"edge"' in reply.out) == (winner != 1)


def test_an_option_with_an_axis_of_its_own_keeps_its_own_choice(add_run):
    for std in (0.5, 1):
        for distance in (8, 32):
            options = {"name": "t5", "init_std": std, "max_distance": distance}
            add_run(
                [1, distance / 100], {"encoding": options}, validation_loss=distance ** (std - 0.7)
            )
    assert sorted(cells(best="encoding.max_distance")["mean"]) == [0.08, 0.32]


@pytest.mark.parametrize(("key", "values"), [("model.heads", [2, 4]), ("train.lr", [1, 2])])
def test_an_option_that_the_user_set_is_not_taken_for_a_derived_one(add_run, key, values):
    for base, value in zip([500, 10_000], values, strict=True):
        add_run([1, 1], {"encoding.base": base, key: value}, validation_loss=value)
    assert len(cells(best=key)) == 2


def test_an_encoding_without_the_key_is_kept_and_gets_no_choice(cli, add_run):
    add_run([1, 1], {"encoding": "alibi"}, validation_loss=1)
    for base in (10, 100):
        add_run([1, 1], {"encoding.base": base}, validation_loss=base)
    assert set(cells(best="encoding.base").index) == {"alibi", "rope(base=10)"}
    assert "copy: alibi" not in markdown(cli, "--best", "encoding.base")


def test_an_unfinished_value_is_named(cli, add_run):
    add_run([1], validation_loss=1)
    add_run([None], {"train.lr": 1}, status="pending")
    assert "| 0.02 | 0.02: 1; 1: unfinished |" in markdown(cli, "--best", "train.lr")


def test_the_precision_in_use_follows_the_one_that_was_asked_for(add_run):
    for loss, name in enumerate(["bf16", "float32"]):
        add_run([1, 1], {"train.precision": name}, precision=name, validation_loss=loss)
    assert len(cells(best="train.precision")) == 1


@pytest.mark.parametrize("key", ["task.vocab", "train.length"])
def test_losses_on_other_examples_are_not_compared(cli, add_run, key):
    for value in (32, 64):
        add_run([1], {key: value}, validation_loss=1)
    assert "can't be compared" in cli("report", "--best", key, expect=2).err


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ([0.0001], [0.0004], 2),
        ([1.4], [1.405], 2),
        ([0.3, 0.5], [0.45, 0.4], 2),
        ([1.4], [1.45], 1),
        ([0.0002, 0.0002], [0.0001, 3], 1),
    ],
)
def test_values_that_the_losses_cannot_tell_apart_all_stay(add_run, first, second, kept):
    for lr, losses in ((0.01, first), (0.02, second)):
        for seed, loss in enumerate(losses):
            add_run([1, lr], {"train.lr": lr, "seed": seed}, validation_loss=loss)
    assert sorted(cells(best="train.lr")["mean"]) == [0.01, 0.02][:kept]
