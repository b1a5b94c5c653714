"""Whether an encoding sees the future, which would make every score meaningless."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from posx.config.plugins import Plugin
from posx.config.resolve import Config
from posx.config.sections import ModelSettings
from posx.diagnostics.random_inputs import random_tokens, randomize
from posx.encodings.base import Encoding, Sizes
from posx.encodings.methods import extend
from posx.errors import InputError, warn
from posx.model.build import new_encoding, seeded
from posx.model.transformer import Transformer
from posx.tasks.base import Task

TOLERANCE = 2e-4  # of the largest value compared
_EXAMPLES = 6
_PAIRS = 2**18  # of queries and keys in one example, over all heads and layers
_WIDEST = 128


def require_causal(config: Config) -> None:
    """Raises InputError if a plug-in encoding or a user's test-time method sees the future."""
    paths = [part.plugin.path for part in config.encoding.members("").values() if part.plugin]
    suspects: dict[str, Plugin | None] = {" or ".join(paths): None} if paths else {}
    suspects |= {method.path: method for method in config.eval.methods.values()}
    for name, method in suspects.items():
        if (leaks := _sees_the_future(config, method)) is None:
            warn(f"{name} fails on random tokens, so its causality is untested; try `posx check`")
        elif leaks:
            raise InputError(
                f"{name} sees the future: a later token changes an earlier output, so its scores "
                "would mean nothing. Pad convolutions on the left only, and take no mean or "
                "other statistic over the sequence"
            )


def _sees_the_future(config: Config, method: Plugin | None) -> bool | None:
    """On a narrow model and a short input, unless the plug-in only works at its own sizes."""
    own, full = config.sizes, config.eval.lengths[-1] if method else config.train.length
    heads = min(own.heads, 4)
    narrow = own if own.width <= _WIDEST else replace(own, heads=heads, width=16 * heads)
    short = min(full, max(16, math.isqrt(_PAIRS // (narrow.heads * own.layers))))
    for sizes, length in dict.fromkeys(product((narrow, own), (short, full))):
        with suppress(Exception, SystemExit), _same_draws(), torch.inference_mode(False):
            model = _stand_in(config, sizes)
            if method:
                kind = method.load(Encoding)
                model.encoding = extend(model.encoding, kind, full, config.longest_trained)
            return bool(leak(model, config.build_task(), length))
    return None


def _stand_in(config: Config, sizes: Sizes) -> Transformer:
    """All layers share their weights, and the output is the last hidden state."""
    encoding = new_encoding(config.encoding, sizes, config.seed)
    if config.train.extend:
        encoding = encoding.extended(config.train.extend, config.longest_trained)
    randomize(encoding)
    shape = {"width": sizes.width, "heads": sizes.heads, "layers": 1, "ff_ratio": 1}
    settings = ModelSettings.model_validate({**shape, "qk_norm": False})
    model = Transformer(settings, config.build_task().vocab_size, encoding)
    layers = [copy(model.layers[0]) for _ in range(sizes.layers)]
    for index, layer in enumerate(layers):
        layer.layer = index
    model.add_module("layers", nn.ModuleList(layers))
    model.add_module("head", nn.Identity())
    return model


def leak(model: Transformer, task: Task, length: int) -> float:
    """How far later tokens move an earlier output, in training or in scoring; 0 if they don't."""
    kept = torch.tensor([1, 2, 7, length // 2, length // 2 + 1, length - 1])
    kept = kept.clamp(max=length - 1)[:, None]
    early = torch.arange(length) < kept
    tokens = random_tokens(task, _EXAMPLES, length)
    changed = torch.where(early, tokens, random_tokens(task, _EXAMPLES, length))
    # The very next token always changes, and in every other example it becomes a separator.
    following = (tokens.gather(1, kept) + 1) % task.vocab_size
    for row, separator in zip((0, 2, 4), 3 * task.separators, strict=False):
        following[row] = separator
    changed.scatter_(1, kept, following)

    def outputs(given: Tensor) -> Tensor:
        with _same_draws(device := model.embedding.weight.device):
            return model(given.to(device)).detach().cpu()[early].nan_to_num(0, 0, 0)

    for training in (False, True):
        with torch.set_grad_enabled(training):
            model.train(training)
            plain = outputs(tokens)
            moved = gap(outputs(changed), plain)
            # Noise that no seed controls is not a leak.
            if moved > TOLERANCE and gap(outputs(tokens), plain) <= TOLERANCE:
                return moved
    return 0


def gap(ours: Tensor, theirs: Tensor) -> float:
    return ((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1)).item()


@contextmanager
def _same_draws(device: torch.device | None = None) -> Iterator[None]:
    """A plug-in may draw from any global generator. Each is left as it was."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        with seeded("causality", device=device):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
