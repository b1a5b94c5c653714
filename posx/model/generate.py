"""Typing into a trained model: greedy decoding, beside what the task's solver would answer."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from posx import devices
from posx.config.resolve import Config
from posx.encodings.positions import are_drawn, draw
from posx.errors import InputError
from posx.model.attention.cache import Cache
from posx.model.pretrained.model import Model, PretrainedModel
from posx.tasks.base import Task
from posx.tasks.streams import Stream


def predict(model: Model, config: Config, typed: str, count: int | None) -> dict[str, Any]:
    task = config.build_task()
    if isinstance(model, PretrainedModel):
        task = model.in_its_tokens(task)
    if not (symbols := task.read_typed(typed)):
        raise InputError("the input is empty; `posx sample` shows what examples look like")
    prompt, usual = task.as_prompt(symbols)
    count = usual if count is None else count
    options = config.encoding.options
    if not 0 < count <= config.longest_input + 1 - len(prompt):
        raise InputError(
            f"ask for 1 token or more, and at most {config.longest_input:,} with the input"
        )
    length = len(prompt) + count - 1
    positions = None
    if are_drawn(options, training=False):
        positions = torch.from_numpy(draw(options, length, Stream("predict")))
    with devices.pinned():
        answer, sureness = decode_greedily(model, prompt, count, positions)
    expected = _solved(task, prompt, count)
    return {
        "prompt": task.spell_tokens(prompt),
        "answer": task.spell_tokens(answer),
        "expected": expected and task.spell_tokens(expected),
        "correct": expected and expected == answer,
        "probabilities": sureness,
        "length": length,
        "train_length": config.longest_trained,
    }


@torch.inference_mode()
def decode_greedily(
    model: Model, prompt: list[int], count: int, positions: Tensor | None = None
) -> tuple[list[int], list[float]]:
    """The next tokens, and the probability of each. `positions` [1, T] covers them too."""
    device = next(model.parameters()).device
    cache = Cache()
    own_cache = None  # of a pretrained model
    first = torch.tensor([prompt], device=device)
    new = first
    steps: list[tuple[Tensor, Tensor]] = []
    seen = 0
    for _ in range(count):
        ids = None if positions is None else positions[:, seen : seen + new.shape[1]].to(device)
        seen += new.shape[1]
        if isinstance(model, PretrainedModel):
            so_far = torch.cat([first, *(token for token, _ in steps)], dim=1)
            logits, own_cache = model.next_logits(so_far, own_cache)
        else:
            logits = model(new, positions=ids, last=1, cache=cache)
        probability, new = logits.softmax(-1).max(-1)
        steps.append((new, probability))
    tokens, probabilities = (
        torch.cat(part).nan_to_num().flatten().tolist() for part in zip(*steps, strict=True)
    )
    return tokens, probabilities


def _solved(task: Task, prompt: list[int], count: int) -> list[int] | None:
    """None if the task has no solver, or if what was typed is no example of it."""
    tokens = list(prompt)
    with suppress(NotImplementedError, ValueError, LookupError, StopIteration):
        for _ in range(count):
            tokens.append(int(task.solve(tokens)))
        return tokens[len(prompt) :]
    return None
