import json
import shutil
from pathlib import Path

import pytest
import torch

import posx
from posx.study import load_study
from posx.training.batches import training_batch
from tests.helpers import close, documented, interrupt_at, snapshot, tiny, weights, write_config


def child(parent, train=(), **changes):
    config = tiny(recipe=2, **changes)
    config["train"] |= {"init_from": parent, **dict(train)}
    return config


def logits(path, length=28):
    with torch.no_grad():
        return posx.load_run(path).model(torch.arange(length)[None] % 60)


@pytest.mark.parametrize(
    "encoding", ["t5", "learned", {"name": "mix", "parts": ["shaw", "learned"]}]
)
def test_a_child_starts_as_its_parent_even_at_a_greater_length(encoding):
    parent = posx.train(tiny(recipe=2, encoding=encoding)).path[0]
    longer = posx.train(
        child(parent, {"lr": 1e-12, "length": 56}, encoding=encoding, seed=1, eval={})
    )
    close(logits(longer.path[0], 56), logits(parent, 56), 1e-4)
    assert longer.train_length[0] == 56


def test_under_an_extension_it_starts_as_the_extended_parent_and_stays_extended():
    parent = posx.train(tiny(recipe=2)).path[0]
    scored = posx.evaluate(parent, 56, extend="linear").query(
        "variant == 'linear' and length == 56"
    )
    tuned = posx.train(child("rope-copy-s0", {"lr": 1e-12, "length": 56, "extend": "linear"}))
    assert tuned.loss[0] == pytest.approx(scored.loss.item(), 1e-5)
    with pytest.raises(posx.PosxError, match=r"set train\.extend: linear"):
        posx.train(child(tuned.path[0]))


def test_the_docs_sweep_trains_parents_first_and_pairs_them_by_seed(cli):
    Path("tuned.yaml").write_text(documented("encodings.md", "tuned.yaml"))
    quick = [
        "train.steps=3",
        "model={width: 16, heads: 2}",
        "seed=0,1",
        "eval={examples: 2, lengths: 512}",
    ]
    flags = [word for setting in quick for word in ("--set", setting)]
    rows = cli(
        "sweep", "--config", "tuned.yaml", *flags, "--tables-only", "--stack", 2, "--json"
    ).json
    assert {row["status"] for row in rows} == {"ok"}
    bases = {row["seed"]: row["run"] for row in rows if row["label"] == "base"}
    for row in (row for row in rows if row["label"] != "base"):
        assert json.loads(row["settings"])["train"]["init_from"]["run"] == bases[row["seed"]]
    cells = posx.report(config="tuned.yaml", overrides=quick, figures=False).query("length == 512")
    found = cells.drop_duplicates("label")
    assert list(zip(found.encoding, found.train_length, found.seeds, strict=True)) == [
        ("rope", 64, 2),
        ("nope", 64, 2),
        ("rope", 256, 2),
    ]


def test_the_name_follows_the_parent_and_not_its_place_and_the_child_outlives_it(cli):
    first, second = (posx.train(tiny(recipe=2, seed=seed)).path[0] for seed in (0, 1))
    name = posx.train(child(first)).run[0]
    assert posx.train(child(second)).run[0] != name
    shutil.move(first, "elsewhere")
    assert posx.train(child("elsewhere"), out="other").run[0] == name
    assert weights("other")[name] == weights("results")[name]
    shutil.rmtree("elsewhere")
    assert set(posx.evaluate(name, 50).status) == {"ok"}
    assert (
        cli("train", "--config", f"results/runs/{name}/config.yaml", "--json").json["name"] == name
    )


def test_a_child_is_never_taken_for_its_own_parent():
    parent = posx.train(tiny(recipe=2)).run[0]
    (name,) = {posx.train(child("rope", task="reverse")).run[0] for _ in range(2)}
    with pytest.warns(UserWarning, match=f"the parent of {name}"):
        posx.remove(parent)
    with pytest.raises(posx.PosxError, match="no run 'rope'"):
        posx.train(child("rope", task="reverse"))


def test_a_length_that_an_ancestor_trained_on_is_never_extrapolation():
    parent = posx.train(tiny(recipe=2)).path[0]
    short = posx.train(child(parent, {"length": 12}, encoding="nope", eval={"lengths": ["2x"]}))
    rows = posx.evaluate(
        posx.train(child(short.path[0], {"length": 8}, eval={"lengths": "2x"})).path[0]
    )
    assert list(zip(rows.train_length, rows.length, strict=True)) == [(28, 28), (28, 56)]


def test_a_child_gets_fresh_batches_and_resumes_to_the_bit(cli, monkeypatch):
    parent = tiny(recipe=2, label="base")
    parent["train"]["growth_share"] = 0
    both = load_study(
        {**parent, "grid": [{}, {"label": ["more"], "train.init_from": ["base"]}]}
    ).cells
    assert not torch.equal(*(training_batch(c, c.build_task(), 0).tokens for c in both))
    config = write_config(child(posx.train(parent, out="parents").path[0]))
    cli("train", "--config", config, "--out", "whole")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 3)
        cli("train", "--config", config, expect=130)
    cli("train", "--config", config)
    assert weights("results") == weights("whole")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (child("nothing"), "no run 'nothing'"),
        (child("rope-copy", seed=5), "with seed 5"),
        (child("rope-copy-s0", model={"width": 32, "heads": 2}), "model.width=16"),
        (child("rope-copy-s0", task={"name": "copy", "vocab": 9}), "another vocabulary"),
        (child("rope-copy-s0", {"extend": "yarn"}), "raise that past 28"),
        (child("rope-copy-s0", {"extend": "clamp", "length": 40}), "has no 'clamp'"),
        (child(None, {"extend": "yarn"}), "set train.init_from"),
        (child("rope-copy-s1"), "has no trained weights"),
    ],
)
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_a_parent_that_is_missing_or_does_not_fit_is_refused(cli, swept, command, config, message):
    next(swept.glob("runs/rope-copy-s1-*/weights.*")).unlink()
    name = write_config(config)
    before = snapshot()
    assert message in cli(command, "--config", name, expect=2).err and snapshot() == before


def test_tables_of_other_sizes_are_refused_and_a_failed_parent_fails_only_its_child(cli):
    grid = [{"label": ["base"]}, {"train.init_from": ["base"], "encoding.clip": [3]}]
    reply = cli("sweep", "--config", write_config(tiny(encoding="shaw", grid=grid)), expect=2)
    assert "tables of other sizes" in reply.err
    grid = [{"label": ["base"], "train.lr": [1e30]}, {"train.init_from": ["base", None]}]
    reply = cli("sweep", "--config", write_config(tiny(grid=grid)), "--tables-only", expect=1)
    assert "has no trained weights" in reply.err
    assert sorted(posx.runs().state) == ["diverged", "done", "failed"]


@pytest.mark.slow
def test_a_child_is_outdated_and_trained_again_once_its_parent_has_other_weights(monkeypatch):
    def states():
        return posx.runs().set_index("run").state[names].tolist()

    configs = [tiny(label="base"), {**child("base"), "label": "tuned"}, child("tuned")]
    names = [posx.train(config).run[0] for config in configs]
    posx.train(configs[0], force=True)
    assert states() == ["done", "done", "done"]

    # As another machine's rounding would.
    monkeypatch.setattr("posx.training.trainer.learning_rate", lambda *_: 0.5)
    posx.train(configs[0], force=True)
    assert states() == ["done", "outdated", "outdated"]
    posx.report(figures=False)
    rows = json.loads(Path("results/results.json").read_text())
    assert {row["run"] for row in rows if row["status"] == "ok"} == {names[0]}
    assert "outdated" in Path("results/report.md").read_text()
    with pytest.raises(posx.PosxError, match="is outdated"):
        posx.train(configs[2])
    posx.sweep({"grid": configs}, workers=1)
    assert states() == ["done", "done", "done"]
    parent, tuned = (json.loads(Path(f"results/runs/{n}/run.json").read_text()) for n in names[:2])
    assert tuned["trained"]["parent_weights"] == parent["trained"]["weights"]
