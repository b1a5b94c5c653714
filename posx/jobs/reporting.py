"""`posx report`, which may need a config to say which runs it is of."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from posx.errors import InputError, warn
from posx.reports import View, write_report
from posx.reports.document import Document

if TYPE_CHECKING:
    from posx.config.study import ConfigSource, OverrideSource


def report(
    sources: Sequence[Path],
    out: Path,
    *,
    where: Sequence[str],
    config: "ConfigSource | None",
    overrides: "OverrideSource",
    best: str | None,
    baseline: str | None,
    with_figures: bool,
    trust_code: bool,
) -> Document:
    if overrides and config is None:
        raise InputError("--set changes the sweep that --config names; to filter, use --where")
    asked = None
    if config is not None:
        from posx.config.study import load_study  # this alone needs torch
        from posx.jobs.plan import plan

        asked = {
            (job.name, str(request.variant), request.length)
            for job in plan(load_study(config, overrides, trust_code).cells)
            for request in job.requests
        }
    document = write_report(list(sources), out, View(where, asked, best, baseline), with_figures)
    for problem in document.problems:
        warn(problem)
    return document
