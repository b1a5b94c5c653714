"""The command line: arguments and printing. Commands import the rest of posx only when they run."""

import logging
import os
import sys
import warnings
from contextlib import nullcontext

import typer

from posx import __version__
from posx.cli import experiment, explore, report, show
from posx.cli.output import only_json_on_stdout, say
from posx.errors import PosxError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help takes longer to import than all the rest
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(experiment.train)
app.command("eval")(experiment.evaluate)
app.command()(experiment.sweep)
app.command()(report.report)
app.command()(explore.init)
app.command("list")(explore.list_all)
app.command()(explore.sample)
app.command()(show.show)
app.command()(explore.check)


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

    log, handler = logging.getLogger("posx"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with (
            warnings.catch_warnings(),
            only_json_on_stdout() if "--json" in arguments else nullcontext(),
        ):
            warnings.showwarning = show_once
            app(arguments, prog_name="posx")
    except SystemExit as stop:
        if stop.code == 130:
            say("Stopped. Progress is saved: run the same command to go on.")
        return int(stop.code or 0)
    except Exception as error:
        from posx.config.plugins import describe_error, plugin_line

        if not isinstance(error, PosxError) and not plugin_line(error):
            raise
        say(f"error: {describe_error(error)}")
        return getattr(error, "exit_code", 1)
    finally:
        log.removeHandler(handler)
    return 0


def main() -> None:
    # torch's threads spin while they wait, which is several times slower when a core is shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    code = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # the terminal has gone, and Python would turn that into exit code 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)
