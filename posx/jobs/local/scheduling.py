"""Which work a worker gets next, and which GPUs a run should keep away from."""

import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from posx.jobs import plan
from posx.jobs.plan import Job

_LEAST_TRIES = 2  # even with one GPU, where another process may have filled it for a moment
_MOST_STRIKES = 2


class Backlog:
    """The work that no worker has yet, as stacks: lists of jobs that can train as one model."""

    def __init__(self, jobs: list[Job], size: int | None, at_least: int) -> None:
        """With no `size`, stacks are as large as leaves `at_least` of them. `fit` cuts further."""
        grouped = plan.group_stacks(jobs, size or len(jobs))
        # Each with the time before which it must not be taken.
        self._waiting = deque(
            (stack, 0.0) for stack in (grouped if size else _spread(grouped, at_least))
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


def may_be_the_gpu(reason: str) -> bool:
    # By the text, since torch raises a plain RuntimeError for many of these.
    return bool(re.search(r"cuda|cudnn|cublas|out of memory", reason, re.IGNORECASE))


class GpuFaultTracker:
    """When a run breaks a worker on a GPU that still passes its proof, which is at fault?

    The run is, once it has broken a worker on every GPU. The GPU is, once the runs that it broke
    keep finishing on other GPUs.
    """

    def __init__(self) -> None:
        self._breaks: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by run: GPU, reason
        self._strikes: Counter[str] = Counter()

    def record_break(self, run: str, gpu: str, reason: str) -> None:
        self._breaks[run].append((gpu, reason))

    def is_hopeless(self, run: str, gpus: set[str]) -> bool:
        return len(self._breaks[run]) >= _LEAST_TRIES and not self._untried(run, gpus)

    def should_try(self, run: str, gpu: str | None, gpus: set[str]) -> bool:
        untried = self._untried(run, gpus)
        return gpu in untried or not untried

    def record_finish(self, run: str, gpu: str) -> dict[str, str]:
        """Returns the GPUs that this shows to be faulty, each with the error that it gave."""
        self._strikes[gpu] = 0
        others = {other: reason for other, reason in self._breaks.pop(run, []) if other != gpu}
        self._strikes.update(others.keys())
        return {
            other: why for other, why in others.items() if self._strikes[other] >= _MOST_STRIKES
        }

    def _untried(self, run: str, gpus: set[str]) -> set[str]:
        return gpus - {gpu for gpu, _ in self._breaks.get(run, [])}
