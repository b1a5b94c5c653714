"""Typing into a trained model: greedy decoding, beside what the task's solver would answer."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from posx import devices, limits
from posx.config.resolve import Config
from posx.errors import InputError
from posx.model.transformer import Transformer
from posx.tasks.base import Task
from posx.tasks.streams import Stream


def predict(model: Transformer, config: Config, typed: str, count: int | None) -> dict[str, Any]:
    task = config.build_task()
    if not (symbols := task.read_typed(typed)):
        raise InputError("the input is empty; `posx sample` shows what examples look like")
    prompt, usual = task.as_prompt(symbols)
    count, most = usual if count is None else count, config.encoding.options.randomized
    if not 0 < count <= (most or limits.LENGTH) + 1 - len(prompt):
        raise InputError(
            f"ask for 1 token or more, and at most {most or limits.LENGTH:,} with the input"
        )
    device, tokens, sureness = model.head.weight.device, list(prompt), []
    ids = np.arange(len(prompt) + count - 1)
    ids = np.sort(Stream("predict").distinct(most, len(ids))[0]) if most else ids
    with devices.pinned(), torch.no_grad():
        for _ in range(count):
            positions = torch.tensor(ids[: len(tokens)], device=device) if most else None
            logits = model(torch.tensor([tokens], device=device), positions=positions, last=1)
            probability, token = logits[0, 0].softmax(-1).max(-1)
            tokens.append(int(token))
            sureness.append(probability.nan_to_num().item())
    answer, expected = tokens[len(prompt) :], _solved(task, prompt, count)
    return {
        "prompt": task.spell_tokens(prompt),
        "answer": task.spell_tokens(answer),
        "expected": expected and task.spell_tokens(expected),
        "correct": expected and expected == answer,
        "probabilities": sureness,
        "length": len(ids),
        "train_length": config.longest_trained,
    }


def _solved(task: Task, prompt: list[int], count: int) -> list[int] | None:
    """None if the task has no solver, or if what was typed is no example of it."""
    tokens = list(prompt)
    with suppress(NotImplementedError, ValueError, LookupError, StopIteration):
        for _ in range(count):
            tokens.append(int(task.solve(tokens)))
        return tokens[len(prompt) :]
    return None
