"""Fitting an encoding to the model and the task."""

from pathlib import Path

import pytest

from posx.errors import InputError
from posx.model.build import new_model
from posx.study import load_study
from tests.helpers import tiny

RECURRENT = """import posx
class Mean(posx.Encoding):
    def replace_attention(self, block):
        return block.v.cumsum(2)
"""


def cell(*overrides, **changes):
    return load_study(tiny(recipe=2, **changes), overrides).cells[0]


def test_an_encoding_gets_the_tasks_separators():
    config = cell(task="addition")
    assert [*map(config.build_task().token_name, config.sizes.separators)] == ["BOS", "+", "SEP"]


@pytest.mark.parametrize("option", ["qk_norm", "canon", "gate", "sink"])
def test_the_parameter_count_is_that_of_the_model(option):
    config = cell(f"model.{option}=true", "model.ff_ratio=3", encoding="t5")
    assert config.parameter_count == sum(p.numel() for p in new_model(config).parameters())
    assert config.name != cell("model.ff_ratio=3", encoding="t5").name


def test_what_a_replaced_attention_would_ignore_is_refused_or_left_out():
    Path("mean.py").write_text(RECURRENT)
    for setting in ("encoding.window=4", "model.sink=true"):
        with pytest.raises(InputError, match=r"no window|drop the sink"):
            cell(setting, encoding="mean.py")
    assert cell("eval.extend=window", encoding="mean.py").left_out()
    hybrid = {"name": "mix", "parts": [{"name": "mean.py", "layers": [0]}]}
    assert not cell("eval.extend=window", "model.sink=true", encoding=hybrid).left_out()
