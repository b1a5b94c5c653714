"""When a run breaks a worker on a GPU that still passes its proof, which of the two is at fault?

The run is, once it has broken a worker on every GPU. The GPU is, once the runs that it broke keep
finishing on other GPUs.
"""

import re
from collections import Counter, defaultdict

_LEAST_TRIES = 2  # even with one GPU, where another process may have filled it for a moment
_MOST_STRIKES = 2


def may_be_the_gpu(reason: str) -> bool:
    # By the text, since torch raises a plain RuntimeError for many of these.
    return bool(re.search(r"cuda|cudnn|cublas|out of memory", reason, re.IGNORECASE))


class GpuFaultTracker:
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
