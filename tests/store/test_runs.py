import errno
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch

import posx
from posx.store import tensors
from posx.store.files import Busy, holding
from posx.study import load_study
from tests.helpers import (
    ROOT,
    checkpoints,
    close,
    interrupt_at,
    snapshot,
    tiny,
    weights,
    write_config,
)

FORMAT_1 = ROOT / "tests" / "data" / "format-1"


def name_of(config):
    return load_study(config).cells[0].name


def test_a_run_of_format_1_loads_and_scores_alike(cli):
    shutil.copytree(FORMAT_1, "results")
    (folder,) = Path("results/runs").iterdir()
    expected = json.loads(Path("results/logits.json").read_text())
    close(posx.load_run(folder).model(torch.tensor(expected["tokens"])), expected["logits"], 1e-4)
    stored = cli("report", "results/results.csv", "--out", "a", "--json", "--tables-only").json
    # Only the run's folder says how many steps it took.
    assert cli("report", "--json", "--tables-only").json == [{**r, "steps": 300} for r in stored]
    assert name_of(folder / "config.yaml") == folder.name

    shutil.rmtree(folder / "scores")
    fresh = cli("eval", folder.name, "--json", "--device", "cpu").json
    assert stored[0]["token_accuracy"] > 0.8
    for new, old in zip(fresh, stored, strict=True):
        for column in ("length", "token_accuracy", "exact_match", "loss"):
            assert new[column] == pytest.approx(old[column], abs=1e-4)


def test_names_outlive_releases():
    assert name_of({"recipe": 1}) == "rope-copy-s0-99b65a5dad5c"
    t5 = {"name": "t5", "buckets": 16, "max_distance": 32}
    config = {"recipe": 1, "encoding": t5, "task": "recall", "seed": 2}
    assert name_of(config) == "t5-recall-s2-fa94da8fe0bd"


def test_only_what_affects_training_is_in_the_name():
    same = {
        "encoding": {"name": "ROPE", "base": 10000.0, "log_scale": False},
        "label": "../../mine",
        "eval": {"lengths": [99], "examples": 3},
        "train": {"checkpoint_every": 7, "log_every": 3, "lr": "2e-2"},
    }
    assert name_of(same) == name_of({})
    different = [{}, {"seed": 1}, {"train": {"lr": 0.01}}, {"model": {"qk_norm": True}}]
    assert len({name_of(config)[-12:] for config in different}) == 4


def test_a_run_is_readable_by_colleagues_and_holds_no_pickle():
    previous = os.umask(0o002)
    try:
        folder = Path(posx.train(tiny()).path[0])
    finally:
        os.umask(previous)
    stored = [path for path in folder.rglob("*") if path.is_file()]
    assert {path.suffix for path in stored} == {".json", ".jsonl", ".yaml", ".safetensors"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in stored} == {0o664}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o775


def test_only_force_overwrites_a_finished_run(cli):
    config = write_config(tiny())
    stored = Path(cli("train", "--config", config, "--json").json["run"]) / "weights.safetensors"
    os.utime(stored, (0, 0))
    assert "already trained" in cli("train", "--config", config, "--set", "label=mine").err
    assert stored.stat().st_mtime == 0
    assert cli("eval", "--json").json[0]["label"] == "mine"
    cli("train", "--config", config, "--force")
    assert stored.stat().st_mtime > 0


def test_a_newer_format_is_refused_by_name_and_left_alone(cli):
    config = write_config(tiny())
    folder = Path(cli("train", "--config", config, "--json").json["run"])
    (folder / "run.json").write_text('{"format_version": 99}')
    before = snapshot(folder)
    for command in (
        ["eval"],
        ["train", "--config", config],
        ["train", "--config", config, "--force"],
    ):
        assert f"{folder.name}/run.json has format 99" in cli(*command, expect=2).err
    assert snapshot(folder) == before


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1, "na', b"[1, 2]", b"\x89PNG\xff"])
@pytest.mark.parametrize("pattern", ["run.json", "scores/40-*"])
def test_a_damaged_file_is_named_and_the_other_runs_still_report(cli, swept, pattern, content):
    path = next(swept.glob(f"runs/rope-copy-s0-*/{pattern}"))
    path.write_bytes(content)
    reply = cli("report", "--json", "--tables-only")
    assert len(reply.json) == (14 if pattern == "run.json" else 15)
    assert str(path.relative_to(swept)) in reply.err
    assert path.name in (swept / "report.md").read_text()


def test_a_damaged_score_is_scored_again(cli, swept):
    path = next(swept.glob("runs/rope-copy-s0-*/scores/40-*"))
    original = path.read_text()
    path.write_text(next(swept.glob("runs/rope-copy-s1-*/scores/40-*")).read_text())
    assert path.name in cli("eval", "rope-copy-s0", "--device", "cpu").err
    assert path.read_text() == original


@pytest.mark.parametrize("foreign", [False, True])
def test_damaged_weights_fail_only_their_own_run(cli, swept, foreign):
    path, other = sorted(swept.glob("runs/rope-copy-*/weights.safetensors"))
    path.write_bytes(other.read_bytes() if foreign else path.read_bytes()[:500])
    reply = cli("eval", "--all", "--lengths", 44, "--json", expect=1)
    assert "weights.safetensors is damaged or foreign" in reply.err
    assert [row["run"] for row in reply.json if row["status"] != "ok"] == [path.parent.name]


def test_a_damaged_checkpoint_costs_only_time(cli):
    config = write_config(tiny())
    cli("train", "--config", config, "--out", "whole", "--device", "cpu")
    (folder,) = Path(shutil.copytree("whole", "results")).glob("runs/rope*")
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps({**record, "trained": None}))
    (folder / "weights.safetensors").unlink()
    (folder / "checkpoint.safetensors").write_bytes(b"cut short")
    assert (
        "checkpoint.safetensors is damaged"
        in cli("train", "--config", config, "--device", "cpu").err
    )
    assert weights("results") == weights("whole")


def zero_a_page(path):
    content = bytearray(path.read_bytes())
    content[-8192:-4096] = bytes(4096)
    path.write_bytes(content)


def test_zeros_inside_the_weights_are_never_scored(cli, swept):
    path = next(swept.glob("runs/rope-copy-s0-*/weights.safetensors"))
    zero_a_page(path)
    err = cli("eval", "rope-copy-s0", "--lengths", 50, expect=1).err
    assert "weights.safetensors is damaged or foreign: its contents don't match" in err
    assert not list(path.parent.glob("scores/50-*"))


def test_weights_of_another_training_under_the_same_name_are_refused():
    ours = Path(posx.train(tiny(), device="cpu").path[0])
    theirs = Path(shutil.copytree(ours, Path("other/runs") / ours.name))
    tensors.write(theirs / "weights.safetensors", ours.name, {"x": torch.ones(1)}, {})
    with pytest.raises(posx.PosxError, match="another training of this config"):
        posx.load_run(theirs)


def test_zeros_inside_a_checkpoint_are_never_resumed(cli, monkeypatch):
    config = write_config(tiny(steps=20))
    cli("train", "--config", config, "--out", "whole", "--device", "cpu")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 12)
        cli("train", "--config", config, "--device", "cpu", expect=130)
    zero_a_page(checkpoints()[0])
    assert "match its checksum" in cli("train", "--config", config, "--device", "cpu").err
    assert weights("results") == weights("whole")


def test_a_dead_nodes_lock_is_named_where_there_is_no_flock(monkeypatch):
    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", missing)
    lock = Path("runs/.locks/a-run")
    lock.parent.mkdir(parents=True)
    lock.write_text("12345\nanother-node\n")
    with (
        pytest.warns(UserWarning) as caught,
        pytest.raises(Busy),
        holding(lock, wait=False),
    ):
        pass
    assert f"remove the lock file {lock}" in str(caught[-1].message)


def test_what_a_user_put_in_a_run_is_never_lost():
    run = Path(posx.train(tiny()).path[0])
    edited = f"{(run / 'config.yaml').read_text()}# the run in figure 2\n"
    (run / "config.yaml").write_text(edited)
    (run / "notes.txt").write_text("mine")
    assert posx.train(tiny(label="new")).label[0] == "new"
    assert (run / "config.yaml").read_text() == edited
    for delete in (lambda: posx.remove(run), lambda: posx.train(tiny(), force=True)):
        with pytest.raises(posx.PosxError, match=r"notes\.txt"):
            delete()
    assert (run / "notes.txt").read_text() == "mine"
