"""posx init, list, sample, show, check and schema: the commands that train nothing."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from posx import limits
from posx.cli import flags
from posx.cli.output import print_json, stdout_console
from posx.errors import counted, printable, say

if TYPE_CHECKING:
    from rich.table import Table


def init(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Default: here.")] = Path(),
    json: flags.Json = False,
) -> None:
    """Write editable presets and a Makefile for a new study. Keeps any file that exists."""
    from posx.commands.scaffold import init

    found = init(folder)
    if json:
        print_json(found)
        return
    for path in found["kept"]:
        say(f"Kept your {path}")
    print(f"Wrote {counted(len(found['written']), 'file')} in {folder.resolve()}.")
    print(
        "There, try `posx train --config rope.yaml`, or edit configs/sweep.yaml and `make sweep`."
    )


def list_all(json: flags.Json = False) -> None:
    """List the encodings, tasks and presets."""
    from posx.commands.explore import catalogue
    from posx.encodings.base import Encoding

    found = catalogue()
    if json:
        print_json(found)
        return
    grid = _table("Encodings, with where each puts position in", "", "absolute", "relative")
    grid.show_lines = True
    for kind in ("fixed", "learned"):
        cells = [
            [f"{e['name']} ({e['point']})" for e in found["encodings"] if e["cell"] == cell]
            for cell in (f"absolute, {kind}", f"relative, {kind}")
        ]
        grid.add_row(kind, *("\n".join(cell) for cell in cells))
    grid.caption = "nope, the control, has no encoding, and mix combines several."
    options = _table("Their options", "encoding", "options", "--extend")
    options.caption = f"Any encoding also takes {', '.join(Encoding.Options.model_fields)}."
    for entry in found["encodings"]:
        if entry["options"]:
            options.add_row(entry["name"], ", ".join(entry["options"]), ", ".join(entry["extend"]))
    tasks = _table("Tasks", "task", "what it asks", "options")
    for entry in found["tasks"]:
        tasks.add_row(entry["name"], entry["summary"], ", ".join(entry["options"]))
    presets = _table("Presets", "file", "what it runs")
    for entry in found["presets"]:
        presets.add_row(entry["name"], entry["summary"])
    stdout_console().print(grid, "", options, "", tasks, "", presets)


def sample(
    task: Annotated[str, Option(metavar="NAME", help="A task's name, or a .py file.")] = "copy",
    length: Annotated[str, Option(metavar="L", help="Tokens in each example.")] = "32",
    count: Annotated[int, Option(min=1, max=limits.EXAMPLES, metavar="N")] = 1,
    seed: Annotated[int, Option(min=0, metavar="S", help="As eval.seed.")] = 0,
    coordinates: Annotated[
        bool, Option("--coordinates", help="Also print each token's column and segment.")
    ] = False,
    settings: flags.Settings = None,
    json: flags.Json = False,
) -> None:
    """Print a task's test examples, without training."""
    from posx.commands import explore
    from posx.tasks.base import UNSCORED

    found = explore.sample(task, length, settings, count=count, seed=seed, coordinates=coordinates)
    if json:
        print_json(found)
        return
    width = stdout_console().width
    for example in found:
        lines = {
            key: ["." if token == UNSCORED else found.task.token_name(token) for token in values]
            if key in ("tokens", "targets")
            else list(map(str, values))
            for key, values in example.items()
        }
        margin = max(map(len, lines))
        step = max(len(name) for names in lines.values() for name in names) + 1
        per_line = max(1, (width - margin - 1) // step)
        for start in range(0, len(example["tokens"]), per_line):
            for title, names in lines.items():
                shown = "".join(name.rjust(step) for name in names[start : start + per_line])
                print(title.ljust(margin), shown)
        print()


def check(
    encodings: Annotated[
        list[str] | None,
        Argument(metavar="[NAME]...", help="Names or .py files. Default: each encoding."),
    ] = None,
    settings: flags.Settings = None,
    device: flags.Device = "auto",
    json: flags.Json = False,
) -> None:
    """Test that encodings, test-time methods or tasks keep their contract."""
    from posx.commands import explore

    findings = []
    for finding in explore.check(encodings or (), settings, device=device):
        _print_finding(finding)
        findings.append(finding)
    passed = sum(finding["passed"] for finding in findings)
    if json:
        print_json(findings)
    else:
        print(f"{passed} of {counted(len(findings), 'check')} passed.")
    raise Exit(passed < len(findings))


def _print_finding(finding: dict[str, Any]) -> None:
    """With --json, these lines go to stderr."""
    subject = finding.get("encoding") or finding.get("method") or finding["task"]
    verdict = "ok" if finding["passed"] else "FAIL"
    line = ": ".join(filter(None, [subject, finding["check"], verdict, finding["detail"]]))
    print(printable(line), flush=True)


def schema(json: flags.Json = False) -> None:
    """Print the JSON Schema of a config, for an editor."""
    from posx.config.json_schema import config_schema

    print_json(config_schema(), indent=None if json else 1)


def _table(title: str, *columns: Any) -> "Table":
    from rich.table import Table

    return Table(*columns, title=title, title_justify="left", caption_justify="left")


def show(
    subject: Annotated[
        str,
        Argument(
            metavar="ENCODING|RUN|order",
            help="A name, a .py file or a run.",
            autocompletion=flags.run_names,
        ),
    ],
    length: Annotated[
        str | None,
        Option(metavar="L", help="Default: 2x the training length, or 8x for a run."),
    ] = None,
    width: Annotated[int | None, Option(min=1, metavar="D", help="The model's width.")] = None,
    positions: Annotated[
        str | None, Option(metavar="A,B", help="Print two positions' vectors and their similarity.")
    ] = None,
    shift: Annotated[
        int | None,
        Option(
            min=0, max=limits.LENGTH, metavar="K", help="Show the matrix from p(i) to p(i + K)."
        ),
    ] = None,
    settings: flags.Settings = None,
    out: flags.Out = flags.DEFAULT_OUT,
    device: flags.Device = "auto",
    trust_code: flags.TrustCode = False,
    json: flags.Json = False,
) -> None:
    """Draw an encoding, or find out why a run fails. `posx show order` is a demonstration."""
    from posx.commands import explore

    pair = None if positions is None else positions.replace(",", " ").split()
    found = explore.show(
        subject,
        settings,
        length=length,
        width=width,
        positions=pair,
        shift=shift,
        out=out,
        device=device,
        trust_code=trust_code,
    )
    if json:
        print_json(found)
        return
    printers = {"encoding": _print_encoding, "sentence": _print_order, "run": _print_run}
    next(printer for key, printer in printers.items() if key in found)(found)
    for note in found.get("notes", ()):
        stdout_console().print(note)
    for path in found["files"]:
        print(f"Wrote {path} (and .pdf)")


def _print_encoding(found: dict[str, Any]) -> None:
    if "vectors" in found:
        for position, vector in zip(found["positions"], found["vectors"], strict=True):
            print(f"p({position}) = [{', '.join(f'{value:.3f}' for value in vector)}]")
        print(f"cosine similarity: {found['similarity']:.3f}")
    if "shift" in found:
        print(
            f"One matrix M gives M p(i) = p(i + {found['shift']}) for every i below "
            f"{found['length']}: the largest error is {found['shift_error']:.1e}."
        )


def _print_order(found: dict[str, Any]) -> None:
    print(f"Sentence: {found['sentence']}\nShuffled: {found['shuffled']}\n")
    print("The largest change in any word's output from one layer of attention:")
    for title, change in found["changes"].items():
        remark = "  the same outputs, shuffled" if change < 1e-5 else ""
        print(f"  {title:<26} {change:.4f}{remark}")
    stdout_console().print(
        "\nWithout an encoding, unmasked attention sees a set. Every encoding changes that. "
        "So does the causal mask, in a different way: it changes which words a word sees, "
        "and still tells one layer nothing of their order."
    )


def _print_run(found: dict[str, Any]) -> None:
    from posx.diagnostics.probes import LABELS

    console = stdout_console()
    print(f"{found['run']}: trained at {found['train_length']}, examined at {found['length']}\n")
    console.print(found["verdict"], style="bold", end="\n\n")
    print(f"{found['metric'].replace('_', ' ').capitalize()}, with one change at a time:")
    for name, accuracy in found["probes"].items():
        why_not = found["not_applicable"].get(name)
        print(f"  {LABELS[name]:<37} {f'no test: {why_not}' if why_not else f'{accuracy:.3f}'}")
    entropy = ", ".join(f"{nats:.2f} at {length}" for length, nats in found["entropy"].items())
    if entropy:
        console.print(f"Mean attention entropy, in nats: {entropy}")
    print()
