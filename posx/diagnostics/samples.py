"""What `posx sample` shows: a task's test examples."""

from dataclasses import dataclass

from posx.config.study import OverrideSource, load_parts, read_length
from posx.config.tree import Node
from posx.errors import InputError
from posx.tasks.base import Task
from posx.tasks.streams import Stream
from posx.training.batches import generate, testing

_MOST_TOKENS = 2**26


@dataclass(frozen=True)
class Samples:
    task: Task
    examples: list[dict[str, list[int]]]  # each has `tokens` and `targets`


def sample(
    task: object, length: int | str, count: int, seed: int, overrides: OverrideSource
) -> Samples:
    size = read_length(length, train_length=64)
    if not 0 < count * size <= _MOST_TOKENS:
        raise InputError(f"--count {count}: from 1 example to {_MOST_TOKENS:,} tokens in all")
    parts = {
        "task": Node.of(task, f"--task {task}"),
        "train.length": Node(size, f"--length {length}"),
    }
    built = load_parts(parts, overrides).build_task()
    tokens, targets = generate(built, size, Stream(*testing(seed), size, count=count))
    pairs = zip(tokens.tolist(), targets.tolist(), strict=True)
    return Samples(built, [{"tokens": row, "targets": answers} for row, answers in pairs])
