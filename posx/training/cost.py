"""What a run will cost, to within a small factor."""

from collections.abc import Iterable

from posx.config.requests import ScoreRequest
from posx.config.resolved import Config

_OPERATIONS_PER_SECOND = 3e10  # on one CPU core
# Tokens in a step times width squared. Below this for each thread, more threads gain little.
_WORK_PER_THREAD = 2**23


def forward_operations(config: Config, examples: float, length: int) -> float:
    model = config.model
    per_token = model.width * ((4 + 2 * model.ff_ratio) * model.width + length)
    return 2 * examples * length * model.layers * per_token


def core_seconds(config: Config, requests: Iterable[ScoreRequest]) -> float:
    train = config.train
    training = 3 * train.steps * forward_operations(config, train.batch_size, train.length)
    scoring = sum(forward_operations(config, r.examples, r.length) for r in requests)
    return 1 + (training + scoring) / _OPERATIONS_PER_SECOND


def default_threads(config: Config, cores: int) -> int:
    """One for a tiny model on any machine, so that train, sweep and Slurm give the same weights."""
    work = config.train.batch_size * config.train.length * config.model.width**2
    return max(1, min(cores, work // _WORK_PER_THREAD))
