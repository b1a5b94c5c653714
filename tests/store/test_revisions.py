import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import posx
from posx.config.identity import short_hash, training_settings
from posx.encodings import ENCODINGS
from posx.store import migrate, tensors
from posx.tasks import TASKS
from tests.helpers import ROOT, snapshot, tiny


@pytest.mark.parametrize("revised", [ENCODINGS["rope"], TASKS["copy"]])
def test_old_weights_are_never_scored_under_a_new_formula(cli, monkeypatch, revised):
    run = posx.train(tiny()).path[0]
    monkeypatch.setattr(revised, "revision", 2)
    before = snapshot(run)
    for command in (["eval", "--lengths", 50], ["show", run]):
        assert "trained with revision 1" in cli(*command, expect=1).err
    with pytest.raises(posx.PosxError, match="has revision 2"):
        posx.load_run(run)
    assert snapshot(run) == before
    assert [row["status"] for row in cli("report", "--json", "--tables-only").json] == ["ok"]
    assert posx.train(f"{run}/config.yaml").path[0] != run


def test_a_change_to_training_alone_leaves_old_runs_scorable():
    run = Path(posx.train(tiny()).path[0])
    before = posx.evaluate(run)
    shutil.rmtree(run / "scores")
    record = json.loads((run / "run.json").read_text())
    record["code"]["training"] = 0
    name = f"rope-copy-s0-{short_hash(training_settings(record['settings'], record['code']))}"
    values, _ = tensors.read(run / "weights.safetensors", run.name)
    record["trained"]["weights"] = tensors.write(run / "weights.safetensors", name, values, {})
    (run / "run.json").write_text(json.dumps({**record, "name": name}))
    after = posx.evaluate(run.rename(run.with_name(name)))
    assert set(after.run) == {name} and list(after.loss) == list(before.loss)


def test_a_corrected_score_replaces_a_stale_one_and_no_other(monkeypatch):
    run = Path(posx.train(tiny()).path[0])
    right = posx.evaluate(extend="ntk")
    for path in run.glob("scores/*"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "loss": 99}))
    correction = migrate.Correction(50, "a fault", lambda stored: stored.variant.extend == "ntk")
    monkeypatch.setattr(migrate, "CORRECTIONS", [correction])
    again = posx.evaluate(extend="ntk")
    assert list(again.loss) == [99, 99, *right.loss[2:]]
    assert len(list(run.glob("scores/*"))) == 4


@pytest.mark.slow
def test_a_study_of_format_2_opens_whole_and_scores_alike():
    shutil.copytree(ROOT / "tests" / "data" / "format-2", "results")
    stored = pd.read_csv("results/results.csv")
    posx.report(figures=False)
    pd.testing.assert_frame_equal(pd.read_csv("results/results.csv")[stored.columns], stored)
    for scores in Path("results").glob("runs/*/scores"):
        shutil.rmtree(scores)
    both = stored.merge(posx.evaluate(all_runs=True), on=["run", "variant", "length"])
    assert len(both) == len(stored) == 8 and list(both.loss_y) == pytest.approx(both.loss_x, 1e-4)
    for name in stored.run.unique():
        assert posx.load_run(name).config.name == name
