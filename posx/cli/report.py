"""posx report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
    from posx.reports import FORMATS, View, terminal, write_report

    format_name = format_name and format_name.lower()
    if format_name and format_name not in FORMATS:
        raise InputError(f"--format {format_name}: {suggest(format_name, FORMATS)}")
    if settings and not config:
        raise InputError("--set changes the sweep that --config names; to filter, use --where")
    asked = None
    if config:
        from posx.config.loader import load_study  # this alone needs torch
        from posx.jobs import plan

        asked = {
            (job.name, request.variant, request.length)
            for job in plan(load_study(config, settings, trust_code).cells)
            for request in job.requests
        }
    view = View(where or (), asked, best, baseline)
    document = write_report(sources or [], out, view, with_figures=not tables_only)
    if json:
        print_json([vars(row) for row in document.rows])
    elif format_name:
        print(FORMATS[format_name](document), end="")
    else:
        terminal.show(document, stdout_console(), with_seeds=seeds)
    for problem in document.problems:
        say(f"warning: {problem}")
    extras = "" if tables_only else ", report.html, figures/"
    say(f"Wrote {out}/: results.csv, results.json, summary.json, report.md, report.tex{extras}")
    if tables_only and (out / "report.html").exists():
        say("warning: report.html and figures/ were not redrawn, and may be out of date")
