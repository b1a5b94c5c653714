"""With no method, a model runs as transformers runs it."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from posx.errors import OptionError
from posx.model.pretrained.files import describe
from posx.model.pretrained.model import PretrainedModel
from posx.tasks.text import Text
from tests.helpers import close
from tests.pretrained.conftest import LENGTH

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "llama4_text", "xglm", "llama"])
@torch.no_grad()
def test_logits_are_those_of_eager_attention_past_the_length_too(saved, family):
    from transformers import AutoModelForCausalLM

    folder = saved(family)
    model = PretrainedModel(describe(folder), Text(Text.Options()))
    theirs = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    tokens = torch.randint(1, 600, (2, 2 * LENGTH))
    close(model(tokens, last=9), theirs(model.ids(tokens)).logits[:, -9:], 1e-3)


def test_mpt_is_refused_past_its_table_of_biases(saved):
    with pytest.raises(OptionError, match="a table of 64 positions"):
        describe(saved("mpt")).check_length(LENGTH + 1)


def test_falcon_with_alibi_has_no_rope(saved):
    assert describe(saved("falcon")).rope
    assert not describe(saved("falcon", alibi=True)).rope


def test_the_label_shows_a_scaling_that_the_config_adds(saved):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    assert describe(saved(rope_parameters=rope)).label == "tiny-llama [yarn x4]"


def test_no_kernel_gets_grouped_heads_which_are_quadratic_on_cuda(saved):
    calls = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention:
                calls.append((args[1].shape[1], "enable_gqa" in kwargs))
            return func(*args, **(kwargs or {}))

    model = PretrainedModel(describe(saved()), Text(Text.Options()))
    with Watch():
        model(torch.randint(600, (1, 20)))
    assert calls == [(4, False)] * 2
