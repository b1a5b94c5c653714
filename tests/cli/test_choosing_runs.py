"""Every command means the same runs by a name, a condition or a state, and rm takes no others."""

import random
from pathlib import Path

import pytest

import posx
from posx.store.folders import Results
from posx.store.migrate import score_revision
from posx.store.records import FORMAT_VERSION, Failure, RunRecord, Score, Trained
from posx.study import load_study
from tests.helpers import tiny, write_config

# What became of a run: its state, and whether it is solved.
FATES = {
    "learned": ("done", True),
    "unlearned": ("done", False),
    "waiting": ("pending", None),
    "unscored": ("unscored", None),
    "crashed": ("failed", False),
    "overflowed": ("done", False),
}


def store(config, fate):
    folder = Results(Path("results")).run(config.name)
    (folder.path / "scores").mkdir(parents=True)
    has_weights = fate not in ("waiting", "crashed")
    record = RunRecord(
        format_version=FORMAT_VERSION,
        name=config.name,
        settings=config.to_dict(),
        code=config.code,
        encoding_label=config.encoding.label,
        task_label=config.task.label,
        trained=Trained(steps=1, seconds=1, validation_loss=1) if has_weights else None,
        failure=Failure(status="failed", reason="no memory") if fate == "crashed" else None,
    )
    (folder.path / "run.json").write_text(record.model_dump_json())
    for request in config.score_requests() if has_weights and fate != "unscored" else ():
        store_score(folder, request, None if fate == "overflowed" else float(fate == "learned"))
    return folder


def store_score(folder, request, value):
    outcome = {"status": "ok", "token_accuracy": value, "exact_match": value}
    score = Score(
        run=folder.path.name,
        request=request,
        examples=request.most_examples,
        **({"status": "nonfinite", "reason": "not finite"} if value is None else outcome),
        chance=0,
        exact_chance=0,
        device="cpu",
        revision=score_revision(),
    )
    folder.score_path(request).write_text(score.model_dump_json())


def family(seeds=(0,), encodings=("rope",)):
    shared = {"seed": list(seeds), "encoding": list(encodings)}
    grid = [{**shared, "label": "base"}, {**shared, "train": {"init_from": "base", "steps": 3}}]
    return tiny(recipe=2, grid=grid)


def left():
    return {path.name for path in Path("results/runs").glob("[!.]*")}


# Each condition, and what it means in terms of a config and its fate.
CONDITIONS = {
    "seed=1": lambda config, _: config.seed == 1,
    "seed=1,11": lambda config, _: config.seed in (1, 11),
    "encoding=RoPE": lambda config, _: config.encoding.name == "rope",
    "encoding.base=5": lambda config, _: getattr(config.encoding.options, "base", 0) == 5,
    "train.init_from=null": lambda config, _: not config.parent,
    "train.init_from=off": lambda config, _: not config.parent,
    "train.init_from=base": lambda config, _: bool(config.parent),
    "train.init_from=rope-copy-s1": lambda config, _: (
        bool(config.parent) and config.seed == 1 and config.encoding.name == "rope"
    ),
    "label=base": lambda config, _: not config.parent,
    "solved=false": lambda _, fate: FATES[fate][1] is False,
    "solved=true": lambda _, fate: FATES[fate][1] is True,
}


@pytest.mark.filterwarnings("ignore::posx.errors.PosxWarning")
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))]
)
def test_rm_deletes_exactly_what_runs_shows(seed):
    draw = random.Random(seed)
    encodings = [draw.choice(["rope", {"name": "rope", "base": 5}]), "alibi"]
    configs = load_study(family([1, 10, 11], encodings)).cells
    fates = {config.name: draw.choice(list(FATES)) for config in configs}
    for config in configs:
        store(config, fates[config.name])
    assert dict(posx.runs()[["run", "state"]].values) == {r: FATES[f][0] for r, f in fates.items()}

    for _ in range(4):
        where = draw.sample(list(CONDITIONS), draw.choice([1, 1, 2]))
        failed = draw.random() < 0.3
        meant = {
            config.name
            for config in configs
            if config.name in left()
            and all(CONDITIONS[condition](config, fates[config.name]) for condition in where)
        }
        before = left()
        if not meant:
            with pytest.raises(posx.PosxError):
                posx.remove(where=where)
            assert left() == before
            continue
        assert set(posx.runs(where).run) == meant, where
        if failed:
            meant = {name for name in meant if fates[name] == "crashed"}
        assert set(posx.remove(where=where, failed=failed)) == meant == before - left()


@pytest.mark.parametrize("command", [["rm", "--yes"], ["eval"], ["show"], ["predict"]])
def test_seed_1_is_not_seed_10(cli, command):
    store(load_study(tiny(recipe=2, seed=10)).cells[0], "learned")
    reply = cli(*command, "rope-copy-s1", *["1"] * (command == ["predict"]), expect=2)
    assert "no run 'rope-copy-s1'" in reply.err and len(left()) == 1


def test_a_run_named_in_another_folder_is_not_its_namesake_here(cli):
    config = load_study(tiny(recipe=2)).cells[0]
    store(config, "learned")
    Path("results").rename("other")
    store(config, "learned")
    cli("rm", f"other/runs/{config.name}", "--where", "seed=0", "--yes", expect=2)
    assert left() == {config.name}


def test_rm_of_a_link_to_another_studys_run_leaves_that_run():
    name = store(load_study(tiny(recipe=2)).cells[0], "learned").path.name
    Path("results").rename("other")
    Path("results/runs").mkdir(parents=True)
    Path("results/runs", name).symlink_to(Path("other/runs", name).resolve())
    assert posx.remove(name) == [name] and Path("other/runs", name, "run.json").exists()
    assert [path.name for path in Path("results/runs").iterdir()] == [".locks"]


def test_where_takes_what_the_tables_print():
    options = {"name": "rope", "base": 5, "window": 8}
    grid = {"encoding": ["rope", options], "task": ["copy", {"name": "copy", "vocab": 9}]}
    for config in load_study(tiny(recipe=2, grid=grid)).cells:
        store(config, "learned")
    for condition in [
        "encoding=rope(window=8, base=5)",
        "label=RoPE(window=8, base=5)",
        "task=copy(vocab=9)",
        "encoding.window=off",
    ]:
        assert len(posx.runs(condition)) == 2, condition


@pytest.mark.parametrize("extend", [None, "yarn"])
def test_all_commands_agree_after_a_score_that_is_not_finite(cli, extend):
    path = write_config(tiny(recipe=2, eval={"lengths": [40], "extend": ["yarn"]}))
    config = load_study(path).cells[0]
    (request,) = [r for r in config.score_requests() if (r.length, r.extend) == (40, extend)]
    store_score(store(config, "learned"), request, None)
    assert cli("sweep", "--config", path, "--dry-run", "--json").json[0]["state"] == "done"
    assert cli("runs", "--json").json[0]["state"] == "done"
    assert not cli("rm", "--failed", "--yes", "--json").json


@pytest.mark.parametrize(
    ("condition", "gone"),
    [
        ("window=8", ["mix"]),
        ("window=off", ["rope"]),
        ("base=10000", ["mix", "rope"]),
        ("clip=3", ["mix"]),
    ],
)
def test_the_options_of_a_mixs_parts_count(condition, gone):
    parts = [{"name": "rope", "window": 8, "layers": [0]}, {"name": "shaw", "clip": 3}]
    grid = {"encoding": ["rope", {"name": "mix", "parts": parts}]}
    for config in load_study(tiny(grid=grid)).cells:
        store(config, "learned")
    assert [name.split("-")[0] for name in posx.remove(where=f"encoding.{condition}")] == gone


def test_rm_of_a_parent_names_its_children_before_it_asks(cli):
    parent, child = (store(config, "learned").path.name for config in load_study(family()).cells)
    assert f"{parent} is the parent of {child}" in cli("rm", parent, expect=2).err
    assert "parent" not in cli("rm", parent, child, expect=2).err


def test_one_run_is_singular(cli):
    out = cli("sweep", "--config", write_config(tiny(recipe=2)), "--dry-run").out
    assert "1 run: 1 pending" in out
