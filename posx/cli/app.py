"""The commands, and how their errors and warnings reach the user."""

import logging
import os.path
import re
import warnings
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import typer
from typer.core import TyperGroup

from posx import __version__
from posx.cli import experiment, explore, results
from posx.cli.output import only_json_on_stdout
from posx.config.plugins import describe_error, plugin_line
from posx.errors import InputError, PosxError, say

_SECTIONS = {
    "Run an experiment": ["train", "eval", "sweep"],
    "Read the results": ["report", "runs", "show", "predict", "export"],
    "Set up and tidy a study": ["init", "list", "sample", "check", "schema", "rm"],
}
_SETTING = re.compile(r"[+~]*([A-Za-z_][\w.]*=.*)", re.S)
_DOTTED_FLAG = re.compile(r"--(\w+\.[\w.]+)(=.*)?", re.S)
_LENGTH = re.compile(r"[\d.,]+[kKxX]?,?")
_TAKE_SETTINGS = ("--set", "--where", "--out", "--config", "--baseline")


class _Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                rows = [(n.ljust(width), self.commands[n].get_short_help_str(200)) for n in names]
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help takes longer to import than all the rest
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(experiment.train)
app.command("eval")(experiment.evaluate)
app.command()(experiment.sweep)
app.command()(results.report)
app.command()(explore.init)
app.command("list")(explore.list_all)
app.command()(explore.sample)
app.command()(explore.show)
app.command()(explore.check)
app.command()(explore.schema)
app.command()(results.runs)
app.command("rm")(results.remove)
app.command()(results.predict)
app.command()(experiment.export)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"posx {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Train a tiny transformer on short sequences, and score it on long ones."""


def run(arguments: list[str]) -> int:
    """One command, to its exit code."""
    shown: set[str] = set()

    def show_once(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            say(f"warning: {message}")

    log = logging.getLogger("posx")
    handler = logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with (
            warnings.catch_warnings(),
            only_json_on_stdout() if "--json" in arguments else nullcontext(),
        ):
            warnings.showwarning = show_once
            _check_spelling(arguments)
            app(arguments, prog_name="posx")
    except (Exception, SystemExit) as error:
        return _report(error)
    finally:
        log.removeHandler(handler)
    return 0


def _report(error: BaseException) -> int:
    """Say what went wrong in one line, and give the exit code. Only a bug gets a traceback."""
    if plugin_line(error):
        say(f"error: {describe_error(error)}")
    elif isinstance(error, SystemExit):
        return int(error.code or 0)
    elif isinstance(error, PosxError):
        say(f"error: {error}")
    elif isinstance(error, OSError):
        say(f"error: {error.filename or 'posx'}: {error.strerror or error}")
    else:
        raise error
    return getattr(error, "exit_code", 1)


def _check_spelling(arguments: list[str]) -> None:
    if arguments[:1] == ["predict"]:  # whose input can be any text
        return
    for place, (before, word) in enumerate(pairwise(arguments), 1):
        if os.path.exists(word) or before in _TAKE_SETTINGS:  # noqa: PTH110 (it never raises)
            continue
        if setting := _SETTING.fullmatch(word):
            flag = "--where" if arguments[0] in ("report", "runs", "rm") else "--set"
            raise InputError(f"{word}: write {flag} {setting[1]}, with one {flag} for each key")
        if dotted := _DOTTED_FLAG.fullmatch(word):
            raise InputError(f"{word}: write --set {dotted[1]}{dotted[2] or '=VALUE'}")
        if arguments[place - 2] == "--lengths" and _LENGTH.fullmatch(word):
            listed = f"{before.rstrip(',')},{word.rstrip(',')}"
            raise InputError(f"{word}: join lengths with commas, as in --lengths {listed}")
