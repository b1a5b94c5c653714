import shutil
from pathlib import Path

import pandas as pd
import pytest

from posx.config.identity import Variant
from posx.reports.statistics import wilson
from posx.tasks.metrics import METRICS, Metric
from tests.helpers import python, tiny, write_config
from tests.reports.made_up import cells, made_up_folder, markdown


def test_each_seed_is_visible_and_unsolved_ones_are_kept_apart(cli, add_run):
    for seed, scores in enumerate([[0, 0], [1, 1], [1, 0.9]]):
        add_run(scores, {"seed": seed})
    text = cli("report", "--format", "md", "--tables-only").out
    assert "| rope † | 0.667 [0.00, 1.00] | 0.633 [0.00, 1.00] | 2/3 | - |" in text
    assert "| rope, solved seeds | 1.000 [0.34, 1.00] | 0.950 [0.31, 1.00] | 2/2 | ≥128 |" in text
    assert "| rope, seed 0 † | 0.000 | 0.000 |" in text and "| chance | 0.016 | 0.016 |" in text
    assert "allows for an outcome that the seeds missed" in text
    assert text == Path("results/report.md").read_text()


def test_a_failed_seed_stays_in_the_count(cli, add_run):
    add_run([1, 1])
    add_run([None, None], {"seed": 1}, precision=None, reason="the loss was nan")
    text = cli("report", "--format", "md", "--tables-only").out
    assert "| rope † | 1.000 n=1 | 1.000 n=1 | 1/2 | ≥128 |" in text and "the loss was nan" in text


def test_a_pending_seed_is_not_called_unsolved(cli, add_run):
    add_run([1, 1])
    add_run([None, None], {"seed": 1}, status="pending", reason="not trained yet")
    text = cli("report", "--format", "md", "--tables-only").out
    assert "| rope | 1.000 n=1 | 1.000 n=1 | 1/1 | ≥128 |" in text and "not trained yet" in text


def test_only_seeds_are_averaged(add_run):
    add_run([1, 0.1])
    add_run([1, 0.3], {"seed": 1, "eval.lengths": 999, "train.log_every": 3})
    add_run([1, 0.5], {"train.lr": 0.5})
    add_run([1, 0.6], {"seed": 2}, precision="bf16")
    add_run([1, 0.7], {"label": "same", "encoding.base": 7})
    add_run([1, 0.8], {"label": "same", "encoding.base": 8})
    assert cells()["mean"].to_dict() == {
        "rope, train.lr=0.02, precision=bf16": 0.6,
        "rope, train.lr=0.02, precision=float32": 0.2,
        "rope, train.lr=0.5, precision=float32": 0.5,
        "same, train.lr=0.02, precision=float32, encoding.base=7": 0.7,
        "same, train.lr=0.02, precision=float32, encoding.base=8": 0.8,
    }


def test_differences_are_paired_by_seed(cli, add_run):
    for seed, score in enumerate([0.02, 0.1, 0.18]):
        add_run([1, score], {"seed": seed})
        add_run([1, score + 0.8], {"seed": seed, "encoding": "alibi"})
        add_run([1, 1 - 5 * score], {"seed": seed, "encoding": "t5"})
    add_run([1, 0], {"seed": 9, "encoding": "alibi"})
    found = cells(baseline="RoPE")
    assert found.verdict.dropna().to_dict() == {"t5": "can't tell", "alibi": "better"}
    assert found.difference_mean["alibi"] == pytest.approx(0.8)
    assert "can't tell (" in markdown(cli, "--baseline", "rope")
    assert "did you mean 'rope'" in cli("report", "--baseline", "rop", expect=2).err


def test_best_follows_validation_loss_and_never_a_test_score(cli, add_run):
    for encoding, lr, score, loss in [
        ("rope", 1, 0.9, 0.5),
        ("rope", 2, 0.1, 0.2),
        ("t5", 1, 0.3, 0.1),
    ]:
        add_run([1, score], {"encoding": encoding, "train.lr": lr}, validation_loss=loss)
    add_run([None, None], {"encoding": "t5", "train.lr": 2})
    add_run([1, 0.1], {"seed": 1, "train.lr": 2}, validation_loss=9)  # a seed that lr=1 lacks
    assert cells(best="train.lr")["mean"].to_dict() == {
        "t5, train.lr=1": 0.3,
        "rope, train.lr=2": 0.1,
    }
    text = cli("report", "--best", "train.lr", "--format", "md", "--tables-only").out
    assert "| copy: rope | 2 edge | 1: 0.5; 2: 0.2 |" in text and "2: diverged" in text


def test_a_filter_narrows_the_tables_and_loses_no_row(cli, add_run):
    for task in ("copy", "recall"):
        add_run([1, 1], {"task": task})
        add_run([1, 1], {"task": task, "train.lr": 0.001})
    before = len(pd.read_csv("results/results.csv"))
    rows = cli(
        "report", "--where", "task=copy", "--where", "train.lr=1e-3", "--json", "--tables-only"
    ).json
    assert [(row["task"], row["length"]) for row in rows] == [("copy", 64), ("copy", 128)]
    assert len(pd.read_csv("results/results.csv")) == before
    assert "did you mean 'task'" in cli("report", "--where", "tsk=copy", expect=2).err
    assert "did you mean 'copy'" in cli("report", "--where", "task=cpy", expect=2).err


def test_config_keeps_just_that_sweeps_runs(cli, swept):
    config = write_config(tiny(encoding="alibi", grid={"seed": [1, 2]}))
    rows = cli("report", "--config", config, "--json", "--tables-only").json
    assert {(row["encoding"], row["task"], row["seed"]) for row in rows} == {("alibi", "copy", 1)}


def test_folders_merge_and_a_shared_run_counts_once(cli, swept):
    whole = cli("report", "--json", "--tables-only").json
    shutil.copytree(swept, "other")
    for folder in [*swept.glob("runs/rope-copy*"), *Path("other").glob("runs/alibi-copy*")]:
        shutil.rmtree(folder)
    assert cli("report", swept, "other", "--out", "both", "--json", "--tables-only").json == whole


def test_a_report_is_rebuilt_from_the_csv_alone_without_torch(swept):
    Path("alone").mkdir()
    shutil.copy(swept / "results.csv", "alone")
    python(
        "import sys; sys.modules['torch'] = None; import posx.cli\n"
        "sys.exit(posx.cli.run(['report', '--out', 'alone', '--where', 'task=copy']) "
        "or posx.cli.run(['report', '--out', 'alone', '--tables-only']))"
    )
    for name in ("report.md", "report.tex", "results.csv", "summary.json"):
        assert Path("alone", name).read_text() == (swept / name).read_text()
    assert (
        Path("alone/views/task=copy/figures/copy-28-exact_match.pdf")
        .read_bytes()
        .startswith(b"%PDF")
    )


def test_a_csv_that_is_cut_short_is_named(cli, add_run):
    add_run([1, 1])
    path = Path("results/results.csv")
    path.write_text(path.read_text()[:-50])
    assert "results.csv:" in cli("report", expect=2).err


def test_the_terminal_shows_every_number_whole_in_80_columns(cli, add_run):
    scores = [1, 0.987, 0.876, 0.765, 0.654, 0.543, 0.432, 0.321, 0.210, 0.109]
    for seed in range(3):
        add_run(scores, {"seed": seed, "label": "a label that is far too long for any one column"})
        add_run([1 - seed / 7] * 7, {"seed": seed, "encoding": "sinusoidal"})
    for flags in ([], ["--full"]):
        out = cli("report", "--tables-only", "--seeds", "--baseline", "sinusoidal", *flags).out
        assert max(map(len, out.splitlines())) <= 80
        assert all(f"{score:.3f}" in out for score in scores) and "64*" in out


def test_a_seed_without_weights_is_missing_from_every_variant(cli, add_run):
    add_run([1, 0.2])
    add_run([1, 1], variant=Variant("yarn"))
    add_run([None, None], {"seed": 1}, reason="the loss was nan")
    add_run([None, None], {"seed": 2}, status="pending", precision=None)
    assert "| rope + yarn † | 1.000 n=1 | 1.000 n=1 | 1/2 | ≥128 |" in markdown(cli)
    assert len(pd.read_csv("results/results.csv")) == 8


def test_a_seed_that_awaits_a_variant_counts_whether_it_was_solved_or_not(cli, add_run):
    for seed, score in enumerate([1, 0]):
        add_run([score], {"seed": seed}, validation_loss=1)
        waiting = {"status": "pending", "solved": bool(score), "validation_loss": 1}
        add_run([None], {"seed": seed}, Variant("yarn"), **waiting)
    assert "| rope + yarn † | pending | 1/2 | - |" in markdown(cli)


def test_a_run_with_no_score_at_its_training_length_is_not_called_unsolved(cli):
    folder = made_up_folder([1, 0.5])
    next(folder.path.glob("scores/64-*")).unlink()
    assert "| rope | pending | 0.500 | 0/0 | - |" in markdown(cli)


def test_intervals_and_notes_use_the_examples_that_were_really_scored(cli):
    for seed, examples in enumerate([[256, 256, 32, 32], [256, 256, 64, 32]]):
        made_up_folder([1, 1, 0, 0], {"seed": seed, "eval.examples": "auto"}, examples=examples)
    made_up_folder([], {"seed": 2, "eval.examples": 4, "eval.lengths": [256]})
    assert "Examples at each length: 256 at 64, 128; 32 to 64 at 256; 32 at 512." in markdown(cli)
    cell = cells(length=256).loc["rope"]
    assert (cell.examples, cell.high) == (32, pytest.approx(wilson(0, 2)[1]))
    assert list(pd.read_csv("results/results.csv").query("seed == 1").examples) == [
        256,
        256,
        64,
        32,
    ]


def test_a_metric_where_lower_is_better_needs_only_its_entry(cli, add_run, monkeypatch):
    monkeypatch.setitem(METRICS, "loss", Metric("loss", "bits", "chance", (0, 8), False, 2.0))
    for seed in range(3):
        add_run([1], {"seed": seed}, loss=2.0001)
        add_run([1], {"seed": seed, "encoding": "alibi"}, loss=1.5)
    text = markdown(cli, "--baseline", "rope", "--metric", "loss").partition("trained at 64: bits")[
        2
    ]
    assert "| rope | 2.001 [2.00, 2.01] | 3/3 | - |" in text
    assert "| alibi | 1.500 [1.50, 1.50] | 3/3 | ≥64 |" in text
    assert "| alibi | -0.500 [-0.51, -0.50] better | 3 |" in text
    assert "1.500" in cli("report", "--tables-only", "--metric", "loss").out


def test_where_goes_by_the_test_that_was_scored(cli, add_run):
    add_run([1, 0.25])
    add_run([1, 0.5], variant=Variant(seed=3))
    assert cells(where="eval.seed=3")["mean"].to_dict() == {"rope": 0.5}
