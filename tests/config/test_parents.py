import shutil
from pathlib import Path

import pytest

import posx
from posx.config.identity import is_named
from posx.study import load_study
from tests.helpers import documented, tiny, write_config

SCALED = """import torch, posx
class Scaled(posx.Encoding):
    def __init__(self, options, sizes):
        super().__init__(options, sizes)
        self.scale = torch.nn.Parameter(torch.ones(()))
    def embed(self, x, positions):
        return x * self.scale
"""


def child_of(reference, encoding="rope", **train):
    config = tiny(recipe=2, encoding=encoding)
    return {**config, "train": {**config["train"], "init_from": reference, **train}}


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        *(
            (x, True)
            for x in ("rope_2d", "rope_2d-copy-", "rope_2d-copy-s10", "rope_2d-copy-s10-a")
        ),
        *((x, False) for x in ("", "rope", "rope_2d-co", "rope_2d-copy-s1", "rope_2d-copy-s10-b")),
    ],
)
def test_a_name_matches_at_its_own_boundaries(reference, expected):
    assert is_named("rope_2d-copy-s10-a1b2c3d4e5f6", reference) == expected


def test_a_plugin_method_does_not_apply_to_a_child_that_was_extended():
    Path("grouped.py").write_text(documented("plugins.md", "grouped.py"))
    grid = [{"label": "base"}, {"train": {"init_from": "base", "extend": "linear", "length": 40}}]
    config = tiny(recipe=2, grid=grid)
    parent, child = load_study(config, ["eval.extend=./grouped.py"]).cells
    assert any(request.extend for request in parent.score_requests())
    assert not any(request.extend for request in child.score_requests())
    assert "does not apply to rope as trained under linear" in child.left_out()[0]


@pytest.mark.slow
@pytest.mark.parametrize("edit", [" # a comment", "; self.b = torch.nn.Parameter(torch.ones(2))"])
def test_an_edited_plugin_inherits_the_parameters_that_match(edit):
    def scale(run):
        return posx.load_run(run).model.encoding.scale.item()

    Path("scaled.py").write_text(SCALED)
    parent = posx.train(tiny(20, encoding="scaled.py", label="base")).path[0]
    Path("scaled.py").write_text(SCALED.replace("ones(()))", f"ones(())){edit}"))
    child = posx.train(child_of("base", "scaled.py", lr=1e-9)).path[0]
    assert scale(child) == pytest.approx(scale(parent)) != pytest.approx(1)
    assert posx.load_run(child).config.name == Path(child).name


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["rope", "learned"])
def test_a_finished_child_opens_after_its_parent_is_removed(cli, encoding):
    parent = Path(posx.train(tiny(recipe=2, label="base", encoding=encoding)).path[0])
    child = posx.train(child_of("base", encoding, length=20))
    shutil.rmtree(parent)
    assert posx.evaluate(child.path[0]).status.eq("ok").all()
    stored = f"{child.path[0]}/config.yaml"
    assert posx.train(stored).run[0] == child.run[0]
    assert "can't start" in cli("train", "--force", "--config", stored, expect=2).err
    config = write_config(child_of("base", encoding, length=20))
    assert "train it first" in cli("train", "--config", config, expect=2).err
