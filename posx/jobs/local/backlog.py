"""The work that no worker has yet, as stacks: lists of jobs that can train as one model."""

import time
from collections import deque
from collections.abc import Callable

from posx.jobs import plan
from posx.jobs.plan import Job


class Backlog:
    def __init__(self, jobs: list[Job], size: int | None, gpus: int) -> None:
        """With no `size`, stacks are as large as leaves one for each GPU. `fit` cuts them later."""
        grouped = plan.group_stacks(jobs, size or len(jobs))
        # Each with the time before which it must not be taken.
        self._waiting = deque(
            (stack, 0.0) for stack in (grouped if size else _spread(grouped, gpus))
        )

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def take(self, suits: Callable[[Job], bool]) -> list[Job]:
        """The first stack that is due and suits the taker, or an empty one."""
        now = time.monotonic()
        for index, (stack, due) in enumerate(self._waiting):
            if due <= now and suits(stack[0]):
                del self._waiting[index]
                return stack
        return []

    def put_back(self, *returned: list[Job]) -> None:
        self._waiting.extendleft((stack, 0.0) for stack in reversed(returned) if stack)

    def postpone(self, job: Job, seconds: float) -> None:
        self._waiting.append(([job], time.monotonic() + seconds))

    def fit(self, stack: list[Job], memory_bytes: int) -> list[Job]:
        """The part of a taken stack that fits in this much memory. The rest goes back."""
        first = plan.cut_to_fit(stack, memory_bytes)[0]
        self.put_back(stack[len(first) :])
        return first


def _spread(grouped: list[list[Job]], wanted: int) -> list[list[Job]]:
    """Cut the largest stacks until there are as many as are wanted."""
    parts = [1] * len(grouped)
    while sum(parts) < min(wanted, sum(map(len, grouped))):
        parts[max(range(len(parts)), key=lambda n: len(grouped[n]) / parts[n])] += 1
    return [
        part for stack, count in zip(grouped, parts, strict=True) for part in plan.cut(stack, count)
    ]
