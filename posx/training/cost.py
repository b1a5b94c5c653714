"""What a run will cost in time and memory, to within a small factor."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from posx.config.identity import ScoreRequest
from posx.config.run_config import Config
from posx.encodings.plan import LayerPlan
from posx.encodings.pointer import Pointer
from posx.tasks.base import UNSCORED
from posx.tasks.streams import Stream
from posx.training.scoring import rounds

PROCESS_BYTES = 400_000_000  # Python and torch, before any model
_OPERATIONS_PER_SECOND = 3e10  # on one CPU core
_FLOAT = 4
_FEW_KEYS = 64


def step_operations(config: Config) -> float:
    """Forward, backward and the optimiser."""
    model = config.model
    train = config.train
    muon = 0
    if train.optimizer == "muon":  # three rounds of three products, for each of a layer's matrices
        muon = 6 * (16 + 3 * model.gate + 4 * model.ff_ratio) * model.width**3
    layer = (4 + model.gate + 2 * model.ff_ratio) * model.width + train.length
    per_token = 2 * model.width * (model.layers * layer + config.build_task().vocab_size)
    return 3 * train.batch_size * train.length * per_token + model.layers * muon


def example_operations(config: Config, request: ScoreRequest) -> float:
    """To score one example. The last layer needs queries only where there are targets."""
    model = config.model
    length = request.length
    queries = [length] * (model.layers - 1) + [_scored_tail(config, request)]
    total: float = queries[-1] * config.build_task().vocab_size
    looks_often = any(not options.look_cost for options in _pointers(config))
    for plan, count in zip(config.encoding.plans(config.sizes), queries, strict=True):
        mean_keys = _keys_read(plan, length - count / 2, looks_often)
        total += 2 * length * model.width
        total += count * ((2 + model.gate + 2 * model.ff_ratio) * model.width + 2 * mean_keys)
    return 2 * model.width * total


def _pointers(config: Config) -> list[Any]:
    """The options of each `pointer`, which replaces attention and still weighs every key."""
    members = config.encoding.members("").values()
    return [member.options for member in members if issubclass(member.cls, Pointer)]


def _keys_read(plan: LayerPlan, at_most: float, looks_often: bool) -> float:
    """By each query. A recurrent state costs about as much as one chunk of keys."""
    few = not (plan.attends or looks_often) or plan.path == "sparse"
    return min(at_most, plan.window or at_most, _FEW_KEYS if few else at_most)


def _scored_tail(config: Config, request: ScoreRequest) -> int:
    """The tokens from the first target on, or all of them if finding out could fail."""
    if config.task.plugin or config.task.reads_data:
        return request.length
    options = config.build_task(request.task).options.model_dump_json()
    return _sampled_tail(config.task.cls, options, request.length)


@cache
def _sampled_tail(kind: Any, options: str, length: int) -> int:
    task = kind(kind.Options.model_validate_json(options))
    targets = task.generate(length, Stream("estimate", count=1))[1][0]
    return length - int((targets != UNSCORED).argmax())


def scoring_operations(config: Config, request: ScoreRequest) -> float:
    """At most, since a test may end early."""
    return rounds(config, request)[-1].stop * example_operations(config, request)


def core_seconds(
    config: Config, requests: Iterable[ScoreRequest], steps: int | None = None
) -> float:
    """For these scores and steps, by default all of the config's."""
    training = (config.train.steps if steps is None else steps) * step_operations(config)
    scoring = sum(scoring_operations(config, request) for request in requests)
    return 1 + (training + scoring) / _OPERATIONS_PER_SECOND


def peak_bytes(config: Config, requests: Iterable[ScoreRequest]) -> int:
    """Beyond PROCESS_BYTES."""
    return max(sum(training_bytes(config).values()), sum(scoring_bytes(config, requests).values()))


def training_bytes(config: Config, stacked: bool = False) -> dict[str, int]:
    """By the keys that would lower each part."""
    if config.pretrained:
        return {}
    model = config.model
    train = config.train
    encoding = config.encoding
    tokens = train.batch_size * train.length
    vocab = config.build_task().vocab_size
    # Weights, gradients, the optimiser's state and work, any average, and a checkpoint's copies.
    copies = 11 if train.average else 8
    embeddings = 2 * vocab * model.width
    steps = _FLOAT * tokens * model.layers * model.width * (12 + 2 * model.ff_ratio)
    layers = config.encoding.plans(config.sizes)
    rewritten = any(plan.rewrites or plan.logit_noise for plan in layers) or _pointers(config)
    if stacked or rewritten or any(plan.attends and plan.path != "plain" for plan in layers):
        # The backward pass keeps every block's bias, and for a trained bias its weights too.
        trained = stacked or any(part.cls.learned for part in (encoding, *encoding.parts))
        copies_of_weights = 8 if rewritten else 2 if trained else 0
        per_pair = model.heads * max(1, copies_of_weights * train.batch_size) + 2
        steps += _FLOAT * model.layers * train.length**2 // 2 * per_pair
    return {
        "model.width or model.layers": _FLOAT * copies * (config.parameter_count - embeddings),
        "the task's vocabulary": _FLOAT * (copies * embeddings + 2 * tokens * vocab),
        "train.length or train.batch_size": steps,
    }


def scoring_bytes(config: Config, requests: Iterable[ScoreRequest]) -> dict[str, int]:
    """For one example of the longest test, by the keys that would lower each part."""
    model = config.model
    vocab = config.build_task().vocab_size
    length = max((request.length for request in requests), default=config.train.length)
    if config.pretrained:
        size = 2 if config.train.precision == "bf16" else _FLOAT
        # Its files stay mapped beside the weights, and transformers itself is as large as torch.
        weights = (size + 2) * config.parameter_count + PROCESS_BYTES
        squares = _FLOAT * config.pretrained.squares * length**2
        return {
            "the model's size, or train.precision to bf16": weights,
            "eval.lengths": size * length * model.width * 24 + squares,
        }
    per_token = model.width * (10 + model.ff_ratio) + vocab
    return {
        "model.width or model.layers": _FLOAT * 3 * config.parameter_count,
        "eval.lengths": _FLOAT * length * per_token,
    }
