"""`posx eval --find-break`: the length at which a run stops doing its task."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from posx.config.identity import ScoreRequest
from posx.jobs.executor import Executor
from posx.jobs.plan import Job
from posx.reports.data.rows import Row, run_rows
from posx.store.folders import RunFolder

_FURTHEST, _FURTHEST_PRETRAINED = 256, 8  # times the training length, unless the user names one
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
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low, high


def find_breaks(
    job: Job, limit: int | None, folder: RunFolder, executor: Executor
) -> list[dict[str, Any]]:
    """One for each variant that the job asks for."""
    config, record = job.config, folder.read_record()

    @cache
    def row_at(request: ScoreRequest, length: int) -> Row:
        found = executor.score_aside(Job(config, [replace(request, length=length)]), folder)
        return run_rows(record, folder.read_scores(record.name)[0], [found])[0]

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
