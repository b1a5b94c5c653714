import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from posx.diagnostics.claims import require_causal
from posx.errors import InputError
from posx.study import load_study

PLUGIN = """
import random, numpy, torch, posx
import torch.nn.functional as F

class Mine(posx.Encoding):
    def __init__(self, options, sizes):
        super().__init__(options, sizes)
        self.conv = torch.nn.Conv1d(sizes.width, sizes.width, 3, padding="same")
        self.zero = torch.nn.Parameter(torch.zeros(()))
        self.own = torch.Generator()
    def {}
"""
LEAK = "embed(self, x, p): return x + self.conv(x.mT).mT"


def load(settings):
    return load_study(settings).cells[0]


def config_of(hook, **settings):
    Path("mine.py").write_text(PLUGIN.format(hook))
    return load({"encoding": "./mine.py", "train": {"length": 16}, **settings})


@pytest.mark.parametrize(
    "hook",
    [
        LEAK,
        "embed(self, x, p): return x + self.zero * x.roll(-1, 1)",
        "embed(self, x, p): return x + self.training * F.dropout(x.roll(-1, 1))",
        "embed(self, x, p): return x + (not torch.is_grad_enabled()) * x.roll(-1, 1)",
        "embed(self, x, p): return x + x.view(-1, 16, x.shape[-1]).mean(1, keepdim=True)",
        "query_key(self, b): return b.q + (b.layer == 1) * b.q.mean(2, keepdim=True), b.k",
        "embed_tokens(self, x, p, t): return x * (t == 2).sum(1).view(-1, 1, 1)",
        "replace_attention(self, b): return b.v.flip(2)",
    ],
)
def test_a_leak_is_refused(hook):
    with pytest.raises(InputError, match=r"mine\.py sees the future"):
        require_causal(config_of(hook))


def test_a_leak_is_refused_in_a_mix():
    with pytest.raises(InputError, match=r"mine\.py sees the future"):
        require_causal(config_of(LEAK, encoding={"name": "mix", "parts": ["rope", "./mine.py"]}))


def test_a_test_time_method_that_leaks_is_refused():
    Path("peek.py").write_text(
        "import posx\nclass Peek(posx.Encoding):\n"
        "    def embed(self, x, p): return x + x.roll(-1, 1)"
    )
    with pytest.raises(InputError, match=r"peek\.py sees the future"):
        require_causal(load({"encoding": "rope", "eval": {"extend": "./peek.py"}}))


@pytest.mark.parametrize(
    "hook",
    [
        "embed(self, x, p): return F.dropout(x, 0.5, self.training)",
        "embed(self, x, p): return x * random.random() * numpy.random.rand()",
        "embed(self, x, p): return x + torch.rand(x.shape, generator=self.own)",
        "embed(self, x, p): return x + torch.ones(16, 1).cumsum(0)",
        "embed(self, x, p): return x + self.conv(F.pad(x.mT, (1, 0))).mT[:, :-1]",
        "embed(self, x, p): return x + (-self.zero.abs()).sqrt()",
    ],
)
def test_a_sound_plugin_passes_and_no_random_state_moves(hook):
    config = config_of(hook, encoding={"name": "./mine.py", "logit_noise": 1})

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    require_causal(config)
    assert states() == before


def test_a_large_model_takes_no_longer():
    model = {"width": 1024, "heads": 16, "layers": 24}
    config = config_of("embed(self, x, p): return x", model=model, train={"length": 4096})
    started = time.process_time()
    require_causal(config)
    assert time.process_time() - started < 5
