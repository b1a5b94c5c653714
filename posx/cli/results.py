"""posx report, runs, rm and predict."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, confirm, echo

from posx.cli import flags
from posx.cli.output import print_json, stdout_console
from posx.errors import InputError, counted, printable, say, suggest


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
    full: flags.Full = False,
    tables_only: flags.TablesOnly = False,
    out: flags.Out = flags.DEFAULT_OUT,
    trust_code: flags.TrustCode = False,
    json: flags.Json = False,
) -> None:
    """Make tables and figures from stored scores. Prints one format, and writes all."""
    from posx.commands.report import report
    from posx.reports.build import FORMATS, has_figures
    from posx.reports.render import terminal

    format_name = format_name and format_name.lower()
    if format_name and format_name not in FORMATS:
        raise InputError(f"--format {format_name}: {suggest(format_name, FORMATS)}")
    made = report(
        *(sources or ()),
        out=out,
        where=where or (),
        config=config,
        overrides=settings,
        best=best,
        baseline=baseline,
        metrics=metrics or (),
        x=x,
        intervals=intervals,
        tensorboard=tensorboard,
        figures=not tables_only,
        trust_code=trust_code,
    )
    document = made.document
    if json:
        print_json([vars(row) for row in document.rows])
    elif format_name:
        # As bytes, so that `> table.csv` is UTF-8 whatever the terminal's encoding is.
        echo(FORMATS[format_name](document).encode(), nl=False)
    else:
        terminal.show(document, stdout_console(), with_seeds=seeds, full=full)
    names = [f"{path.name}/" if path.is_dir() else path.name for path in document.written]
    say(f"Wrote {made.folder}/: {', '.join(names)}")
    if tables_only and has_figures(made.folder):
        say("warning: report.html and figures/ were not redrawn, and may be out of date")


def runs(
    where: flags.Where = None, out: flags.Out = flags.DEFAULT_OUT, json: flags.Json = False
) -> None:
    """List the runs, with their state, score, cost and the settings that differ."""
    from posx.commands.runs import runs

    entries = runs(where or (), out=out)
    if json:
        print_json(entries)
        return
    lines = [["run", "state", "score", "params", "steps", "seconds"], *map(_columns, entries)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    remarks = ["differs" if any(entry["differs"] for entry in entries) else ""]
    remarks += ["; ".join(filter(None, [e["differs"], e["reason"]])) for e in entries]
    for (name, state, *numbers), remark in zip(lines, remarks, strict=True):
        shown = [text.rjust(width) for text, width in zip(numbers, widths[2:], strict=True)]
        print("  ".join([name.ljust(widths[0]), state.ljust(widths[1]), *shown, remark]).rstrip())
    scored = [entry["metric"].replace("_", " ") for entry in entries if entry["metric"]]
    flag = "; † is unsolved" if any(entry["solved"] is False for entry in entries) else ""
    say(f"The score is {' or '.join(dict.fromkeys(scored))} at the training length{flag}.")


def _columns(entry: dict[str, Any]) -> list[str]:
    from posx.reports.tables import NOTHING, number
    from posx.tasks.metrics import METRICS

    score = entry["score"]
    text = NOTHING if score is None else number(score, METRICS[entry["metric"]])
    if score is not None and entry["solved"] is False:
        text = f"† {text}"
    costs = (entry[key] for key in ("parameters", "steps", "train_seconds"))
    return [
        entry["run"],
        entry["state"],
        text,
        *(NOTHING if x is None else f"{x:,.0f}" for x in costs),
    ]


def remove(
    runs: Annotated[
        list[str] | None,
        Argument(metavar="[RUN]...", help="Names or paths.", autocompletion=flags.run_names),
    ] = None,
    failed: Annotated[bool, Option("--failed", help="Only runs that failed or diverged.")] = False,
    where: flags.Where = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Don't ask first.")] = False,
    out: flags.Out = flags.DEFAULT_OUT,
    json: flags.Json = False,
) -> None:
    """Delete runs, after asking."""
    from posx.commands.runs import delete, runs_to_remove

    folders = runs_to_remove(out, runs or [], failed, where or ())
    count = counted(len(folders), "run")
    if folders and not yes:
        say("\n".join(str(folder.path) for folder in folders))
        if not sys.stdin.isatty():
            raise InputError(f"this would delete {count}; with no terminal to ask at, pass --yes")
        if not confirm(f"Delete {count}, with weights and scores?", err=True):
            say("Nothing was deleted.")
            raise Exit(1)
    names = delete(folders)
    if json:
        print_json(names)
    else:
        print(f"Deleted {count}.")


def predict(
    run: Annotated[
        str, Argument(metavar="RUN", help="A name or a path.", autocompletion=flags.run_names)
    ],
    text: Annotated[
        list[str], Argument(metavar="INPUT", help='The task\'s symbols, as in "7 3 5 9", or text.')
    ],
    count: Annotated[
        int | None, Option(min=1, metavar="N", help="Tokens to write. Default: the task's answer.")
    ] = None,
    out: flags.Out = flags.DEFAULT_OUT,
    device: flags.Device = "auto",
    trust_code: flags.TrustCode = False,
    json: flags.Json = False,
) -> None:
    """Show what a trained model answers."""
    from posx.commands.explore import load_run

    loaded = load_run(run, out=out, device=device, trust_code=trust_code)
    found = loaded.predict(" ".join(text), count)
    if json:
        print_json(found)
        return
    for key in ("prompt", "answer", "expected"):
        if found[key] is not None:
            stdout_console().print(printable(f"{key:<9}{found[key]}"), soft_wrap=True)
    verdict = {True: "Right. ", False: "Wrong. ", None: ""}[found["correct"]]
    print(
        f"{verdict}It read {found['length']} tokens, and trained on up to {found['train_length']}."
    )
