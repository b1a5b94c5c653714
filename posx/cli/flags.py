"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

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
    Option(min=1, max=1024, metavar="N", help="CPU threads for a run. Default: by model size."),
]
TablesOnly = Annotated[
    bool,
    Option("--tables-only", help="Skip the figures and report.html, which take a few seconds."),
]
