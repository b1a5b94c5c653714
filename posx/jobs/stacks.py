"""Which jobs can train as one batched model, and how many of them fit."""

from collections import defaultdict

from posx.config.identity import across_seeds, digest
from posx.encodings.base import common_option
from posx.jobs.plan import Job
from posx.training import cost

_LARGEST = 64
_MEMORY_SHARE = 0.5  # the estimate is rough, and the allocator keeps blocks of every shape


def group(jobs: list[Job], size: int) -> list[list[Job]]:
    """Stacks of at most `size`, as even as can be, in the order of their first jobs."""
    alike: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        alike[_shared_settings(job) if size > 1 and not _is_noisy(job) else job.name].append(job)
    stacks = []
    for members in alike.values():
        total, count = len(members), -(-len(members) // size)
        stacks += [members[i * total // count : (i + 1) * total // count] for i in range(count)]
    return stacks


def default_size(job: Job, memory_bytes: int) -> int:
    each = sum(cost.training_bytes(job.config, stacked=True).values())
    return max(1, min(_LARGEST, int(_MEMORY_SHARE * memory_bytes / each)))


def _is_noisy(job: Job) -> bool:
    """A stack could not give each run the random numbers that it draws alone."""
    members = job.config.encoding.members("encoding").values()
    return any(common_option(member.options, "logit_noise") for member in members)


def _shared_settings(job: Job) -> str:
    settings = across_seeds(job.config.to_dict(), job.config.code)
    train = {**settings["train"], "lr": None, "weight_decay": None}
    # Runs of a stack need the same length at each step.
    seed = None if job.config.train.shared_lengths else job.config.seed
    return digest({**settings, "train": train, "seed": seed})
