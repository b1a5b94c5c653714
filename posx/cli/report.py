"""posx report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from posx.cli import flags
from posx.cli.output import print_json, say, stdout_console
from posx.errors import InputError, suggest


def report(
    sources: Annotated[
        list[Path] | None,
        Argument(
            metavar="[SOURCE]...", help="Results folders or CSV files to merge. Default: --out."
        ),
    ] = None,
    format_name: Annotated[
        str | None, Option("--format", metavar="NAME", help="Print md, csv, json or latex.")
    ] = None,
    where: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Keep matching rows, such as task=copy. Repeatable."),
    ] = None,
    config: Annotated[
        str | None, Option(metavar="FILE", help="Keep only the runs of this sweep.")
    ] = None,
    settings: flags.Settings = None,
    best: Annotated[
        str | None,
        Option(metavar="KEY", help="Choose a setting, such as train.lr, by validation loss."),
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="ENCODING", help="Add differences from this, paired by seed.")
    ] = None,
    seeds: Annotated[bool, Option("--seeds", help="Print each seed's scores as numbers.")] = False,
    tables_only: flags.TablesOnly = False,
    out: flags.Out = flags.DEFAULT_OUT,
    trust_code: flags.TrustCode = False,
    json: flags.Json = False,
) -> None:
    """Make tables and figures from stored scores. Prints one format, and writes all."""
    from posx.jobs import reporting
    from posx.reports import FORMATS, has_figures, terminal

    format_name = format_name and format_name.lower()
    if format_name and format_name not in FORMATS:
        raise InputError(f"--format {format_name}: {suggest(format_name, FORMATS)}")
    document = reporting.report(
        sources or [],
        out,
        where=where or (),
        config=config,
        overrides=settings,
        best=best,
        baseline=baseline,
        with_figures=not tables_only,
        trust_code=trust_code,
    )
    if json:
        print_json([vars(row) for row in document.rows])
    elif format_name:
        # As bytes, so that `> table.csv` is UTF-8 whatever the terminal's encoding is.
        echo(FORMATS[format_name](document).encode(), nl=False)
    else:
        terminal.show(document, stdout_console(), with_seeds=seeds)
    names = [path.name + "/" * path.is_dir() for path in document.written]
    say(f"Wrote {out}/: {', '.join(names)}")
    if tables_only and has_figures(out):
        say("warning: report.html and figures/ were not redrawn, and may be out of date")
