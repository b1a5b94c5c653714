import shutil
from pathlib import Path

import pytest

import posx
from tests.helpers import documented, snapshot, tiny, write_config


@pytest.fixture
def study():
    """The docs' example, in a folder that is not the current one."""
    folder = Path("my study")
    folder.mkdir()
    for name in ("fading.py", "first.py", "mine.yaml"):
        (folder / name).write_text(documented("plugins.md", name))
    return folder


@pytest.fixture
def config(study):
    return write_config(tiny(encoding={"name": "./fading.py", "decay": "5e-1"}), study / "one.yaml")


def test_the_example_of_the_docs_passes_the_checks_and_sweeps(cli, study):
    cli("check", study / "fading.py", "--set", "encoding.decay=2")
    small = (
        "--set",
        "train.steps=3",
        "--set",
        "eval.examples=2",
        "--set",
        "seed=0",
        "--lengths",
        80,
    )
    rows = cli("sweep", "--config", study / "mine.yaml", *small, "--json", "--tables-only").json
    assert {row["status"] for row in rows} == {"ok"}
    assert {row["task"] for row in rows} == {"copy", "first"}
    assert {row["label"] for row in rows} == {"alibi", "fading", "fading(decay=2)"}


def test_the_source_is_part_of_the_name_and_is_stored(cli, study, config):
    first = cli("train", "--config", config, "--json").json["run"]
    with (study / "fading.py").open("a") as file:
        file.write("# edited\n")
    assert cli("train", "--config", config, "--json").json["run"] != first
    shutil.rmtree(study)
    assert {row["status"] for row in cli("eval", "--all", "--json").json} == {"ok"}
    assert Path("results/report.md").read_text().count("code.encoding=") >= 2
    assert posx.load_run(first).config.encoding.options.decay == 0.5
    assert cli("train", "--config", f"{first}/config.yaml", "--json").json["run"] == first


def test_stored_code_runs_only_when_trusted(cli, study, config, monkeypatch):
    run = cli("train", "--config", config, "--json").json["run"]
    monkeypatch.setenv("XDG_STATE_HOME", "another user")
    executed = []
    with monkeypatch.context() as patch:
        patch.setattr("posx.config.plugins._execute", executed.append)
        for command in (["eval"], ["show", run], ["train", "--config", f"{run}/config.yaml"]):
            assert "--trust-code" in cli(*command, expect=2).err
        with pytest.raises(posx.PosxError, match="--trust-code"):
            posx.load_run(run)
        cli("report", "--tables-only")
    assert executed == []
    cli("eval", "--trust-code")
    cli("eval")


def test_stored_code_that_was_changed_is_refused_even_if_trusted(cli, config):
    run = Path(cli("train", "--config", config, "--json").json["run"])
    (run / "encoding" / "fading.py").write_text("print('other code')")
    assert "trained with other code" in cli("eval", "--trust-code", expect=1).err


@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        ("import posx\ndef (:", 2, "mine.py:2: SyntaxError"),
        ("import posx\n\nimport not_installed", 2, "mine.py:3: ModuleNotFoundError"),
        ("import posx", 2, "one subclass of posx.Encoding, not 0"),
        ("import posx\nclass A(posx.Encoding):\n class Options: pass", 2, "posx.Encoding.Options"),
        ("import posx\nclass A(posx.Encoding):\n def score(s, b):\n  1 / 0", 2, "mine.py:4: Zero"),
    ],
)
def test_an_error_shows_the_users_own_line(cli, source, code, message):
    Path("mine.py").write_text(source)
    config = write_config(tiny(encoding="./mine.py"))
    before = snapshot()
    assert message in cli("train", "--config", config, expect=code).err
    assert snapshot() == before


def test_options_are_typed(cli, config):
    for setting, message in (
        ("decay=fast", "expected a number"),
        ("decy=1", "did you mean 'decay'"),
    ):
        assert (
            message
            in cli("train", "--config", config, "--set", f"encoding.{setting}", expect=2).err
        )


def test_a_task_that_breaks_its_contract_fails_loudly(cli, study):
    source = (
        (study / "first.py")
        .read_text()
        .replace("return tokens, targets", "return tokens[:, 1:], targets", 1)
    )
    Path("first.py").write_text(source)
    assert (
        "gave shapes" in cli("train", "--config", write_config(tiny(task="first.py")), expect=1).err
    )


def test_a_files_name_cannot_lead_out_of_the_results_folder(study):
    shutil.copy(study / "fading.py", ".. $x.py")
    path = Path(posx.train(tiny(encoding="./.. $x.py", label="../../x")).path[0])
    assert path.parent == Path("results/runs") and path.name.startswith("____x-copy")


def test_tied_weights_are_saved_and_prints_stay_off_json(cli, study, config):
    path = study / "fading.py"
    tied = "        self.twin = self.log_strength\n        print('built')\n\n    def score"
    path.write_text(path.read_text().replace("\n    def score", tied))
    reply = cli("train", "--config", config, "--json")
    encoding = posx.load_run(reply.json["run"]).model.encoding
    assert "built" in reply.err and encoding.twin is encoding.log_strength and encoding.twin.any()


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("return 1 / self.vocab_size", "return 16", "First.chance gave 16"),
        ("return tokens, targets", "return tokens / 3, targets", "not a whole number"),
        ("return tokens, targets", "raise SystemExit", "first.py:23: SystemExit"),
    ],
)
@pytest.mark.parametrize("command", ["train", "sweep"])
def test_a_slip_in_a_task_is_an_error_before_training(cli, study, command, right, wrong, message):
    Path("first.py").write_text((study / "first.py").read_text().replace(right, wrong, 1))
    assert message in cli(command, "--config", write_config(tiny(task="first.py")), expect=1).err
    assert not Path("results").exists()
