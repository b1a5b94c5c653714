"""The Python interface offers what the command line does."""

import inspect
from pathlib import Path

import typer

import posx
from posx.cli.app import app
from tests.helpers import tiny, write_config

FUNCTIONS = {"eval": "evaluate", "list": "catalogue", "rm": "remove"}
ARGUMENTS = {
    "settings": "overrides",
    "every": "all_runs",
    "tables_only": "figures",
    "no_wait": "wait",
    # Short for keys under `slurm:`.
    **dict.fromkeys(["partition", "time", "gpus", "account", "array_limit"], "overrides"),
}
PRINTING = {"json", "format_name", "seeds", "full", "yes"}


def test_each_command_has_a_function_with_its_options():
    for name, command in typer.main.get_command(app).commands.items():
        if name == "predict":  # a method of what load_run returns
            continue
        offered = inspect.signature(getattr(posx, FUNCTIONS.get(name, name))).parameters
        wanted = {ARGUMENTS.get(option.name, option.name) for option in command.params} - PRINTING
        assert wanted <= set(offered), name


def test_the_functions_return_what_the_commands_print(cli, swept):
    config = write_config(tiny(encoding="alibi", grid={"seed": [1, 2]}))
    states = posx.sweep(config, dry_run=True).to_dict("records")
    assert states == cli("sweep", "--config", config, "--dry-run", "--json").json
    assert set(posx.report(config=config, figures=False).label) == {"alibi"}
    assert posx.evaluate(all_runs=True).run.nunique() == 8
    assert posx.catalogue() == cli("list", "--json").json
    assert posx.sample("recall", 30) == cli("sample", "--task=recall", "--length=30", "--json").json
    assert posx.show("nope") == cli("show", "nope", "--json").json
    small = {"model": {"width": 8, "heads": 1, "layers": 1}, "train.length": 8}
    assert posx.check({"name": "rope", "base": 50}, small).passed.all()
    assert Path(posx.init("study")["written"][0]).exists()
