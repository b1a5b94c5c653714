"""posx report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from posx.cli import flags
from posx.cli.output import print_json, stdout_console
from posx.errors import InputError, say, suggest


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
    where: flags.Where = None,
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
    metrics: Annotated[
        list[str] | None,
        Option("--metric", metavar="LIST", help="Such as loss. Default: each task's own."),
    ] = None,
    x: Annotated[
        str | None,
        Option("--x", metavar="KEY", help="Also plot against a setting, such as encoding.base."),
    ] = None,
    intervals: Annotated[
        bool, Option("--intervals", help="Draw 95% intervals in place of each seed.")
    ] = False,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Also write the curves as TensorBoard logs.")
    ] = False,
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
    look = {"where": where, "best": best, "baseline": baseline, "metrics": metrics, "x": x}
    asked = {**look, "intervals": intervals, "tensorboard": tensorboard}
    document = reporting.report(
        sources or [], out, asked, config, settings, trust_code, with_figures=not tables_only
    )
    if json:
        print_json([vars(row) for row in document.rows])
    elif format_name:
        # As bytes, so that `> table.csv` is UTF-8 whatever the terminal's encoding is.
        echo(FORMATS[format_name](document).encode(), nl=False)
    else:
        terminal.show(document, stdout_console(), with_seeds=seeds, with_cost=True)
    names = [path.name + "/" * path.is_dir() for path in document.written]
    say(f"Wrote {out}/: {', '.join(names)}")
    if tables_only and has_figures(out):
        say("warning: report.html and figures/ were not redrawn, and may be out of date")
