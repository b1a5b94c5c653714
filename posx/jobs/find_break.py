"""`posx eval --find-break`: the length at which a run stops doing its task."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from posx import devices
from posx.config.identity import ScoreRequest
from posx.config.plugins import describe_error
from posx.jobs.executor import Executor
from posx.jobs.plan import Job
from posx.jobs.progress import Event, Listener
from posx.jobs.signals import stop_on_signals
from posx.jobs.slots import Resources
from posx.reports.rows import Row
from posx.reports.sources import requested_rows

_FURTHEST = 256  # times the training length, unless the user names one
_FURTHEST_PRETRAINED = 8
_MOST_BYTES_IN_A_TOKEN = 6  # on average over a text
_CLOSE_ENOUGH = 1.03


def bracket(holds: Callable[[int], bool], first: int, last: int) -> tuple[int | None, int | None]:
    """A length that holds and a slightly longer one that fails, by doubling and then halving."""
    if not holds(first):
        return None, first
    low = first
    while low < last and holds(high := min(last, 2 * low)):
        low = high
    if low >= last:
        return low, None
    while high > max(low + 1, _CLOSE_ENOUGH * low):
        middle = (low + high) // 2
        if holds(middle):
            low = middle
        else:
            high = middle
    return low, high


def find_breaks(
    jobs: list[Job], is_capped: bool, resources: Resources, listener: Listener
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """A break for each variant of each job, and the reason for each run whose search failed.

    With `is_capped`, a search ends at the job's longest length.
    """
    device = devices.choose_device(resources.device)
    breaks = []
    failures = {}
    with stop_on_signals() as stop:
        executor = Executor(device, resources.threads, listener, stop)
        for job in jobs:
            limit = job.config.eval.lengths[-1] if is_capped else None
            try:
                breaks += executor.when_free(partial(_breaks_of, job, limit, executor))
            except (Exception, SystemExit) as error:
                failures[job.name] = describe_error(error)
                listener(Event("failed", job.name, failures[job.name]))
    return breaks, failures


def _breaks_of(job: Job, limit: int | None, executor: Executor) -> list[dict[str, Any]]:
    config = job.config

    @cache
    def row_at(request: ScoreRequest, length: int) -> Row:
        found = executor.score_for_search(replace(job, requests=[replace(request, length=length)]))
        return requested_rows(job.folder, [found])[0]

    firsts = {request.variant: request for request in reversed(job.requests)}
    breaks = []
    for request in (request for request in job.requests if firsts[request.variant] is request):
        room = config.build_task(request.task).longest_in_data()
        if config.pretrained and config.task.reads_data:
            room //= _MOST_BYTES_IN_A_TOKEN
        furthest = (_FURTHEST_PRETRAINED if config.pretrained else _FURTHEST) * request.length
        last = min(limit or furthest, room, config.longest_input)
        breaks.append(_search(partial(row_at, request), request.length, last))
    return breaks


def _search(row_at: Callable[[int], Row], first: int, last: int) -> dict[str, Any]:
    start = row_at(first)
    key = start.metric.key
    metric = start.level(start.metric, getattr(start, key) or 0)

    def holds(length: int) -> bool:
        score = getattr(row_at(length), key)
        return start.solved is not False and score is not None and metric.holds(score)

    names = ("run", "label", "variant", "train_length", "note")
    found = {name: getattr(start, name) for name in names}
    found |= {"metric": key, "level": metric.learned_at}
    for side, length in zip(("holds", "fails"), bracket(holds, first, last), strict=True):
        row = row_at(length) if length else None
        found |= {f"{side}_at": length, f"{side}_score": row and getattr(row, key)}
        found[f"{side}_examples"] = row and row.examples
    return found
