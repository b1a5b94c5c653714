"""Adding to a run's events what only the whole sweep knows."""

import json
from contextlib import suppress
from dataclasses import replace

from posx.errors import FileError
from posx.jobs.events import Event, Listener
from posx.jobs.plan import Job
from posx.reports.inventory import what_differs
from posx.reports.rows import requested_rows
from posx.reports.tables import headline
from posx.store.folders import Results


def with_scores(listener: Listener, planned: list[Job], results: Results) -> Listener:
    """Adds the score at the training length to the event that a run is done."""
    jobs = {job.name: job for job in planned}

    def relay(event: Event) -> None:
        if event.kind == "done":
            with suppress(FileError):
                (row,) = requested_rows(results.run(event.run), jobs[event.run].requests[:1])
                verdict = "solved" if row.solved else "NOT solved"
                event = replace(event, text=f"{headline(row)} at {row.length}, {verdict}")
        listener(event)

    return relay


def with_differences(listener: Listener, planned: list[Job]) -> Listener:
    runs = [(json.dumps(job.config.to_dict()), json.dumps(job.config.code)) for job in planned]
    differs = dict(zip((job.name for job in planned), what_differs(runs), strict=True))
    return lambda event: listener(replace(event, differs=differs.get(event.run, "")))
