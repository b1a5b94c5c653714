"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

DEFAULT_OUT = Path("results")

Out = Annotated[Path, Option("--out", metavar="DIR", help="The results folder.")]
Device = Annotated[str, Option("--device", metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value, and nothing else.")]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=VALUE", help="Override a key, such as train.steps=200. Repeatable."
    ),
]
Force = Annotated[bool, Option("--force", help="Discard any run that exists, and train it again.")]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Run plug-in code that is stored with someone else's run.")
]
Threads = Annotated[
    int | None,
    Option(
        min=1,
        max=1024,
        metavar="N",
        help="CPU threads for a run. Default: 1 to train, all free cores to score.",
    ),
]
TablesOnly = Annotated[
    bool,
    Option("--tables-only", help="Skip the figures and report.html, which take a few seconds."),
]
Full = Annotated[
    bool, Option("--full", help="Print every table: each score, differences, cost and the legend.")
]
Where = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="Keep only what matches, such as task=copy. Repeatable."),
]


def run_names(context: Context, incomplete: str) -> list[str]:
    """For shell completion, as is `config_names`."""
    runs = Path(context.params.get("out") or DEFAULT_OUT) / "runs"
    return sorted(path.name for path in runs.glob("[!.]*") if path.name.startswith(incomplete))


def config_names(incomplete: str) -> list[str]:
    from posx.config.load import preset_files

    folder = Path(f"{incomplete}x").parent
    nearby = [str(path) for path in folder.glob("*.y*ml")]
    names = [path.name for path in (*Path("configs").glob("*.y*ml"), *preset_files())]
    return sorted({name for name in (*nearby, *names) if name.startswith(incomplete)})
