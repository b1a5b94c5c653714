"""A plug-in that sees the future is refused before anything trains or is discarded."""

from pathlib import Path

import pytest

import posx
from tests.helpers import snapshot, tiny, write_config

LEAK = """
import posx

class Leak(posx.{base}):
    def embed(self, x, positions):
        return x + x.roll(-1, 1)
"""


@pytest.mark.parametrize("command", ["train", "sweep"])
@pytest.mark.parametrize("encoding", ["./leak.py", {"name": "mix", "parts": ["rope", "./leak.py"]}])
def test_an_encoding_that_sees_the_future_never_trains(cli, command, encoding):
    Path("leak.py").write_text(LEAK.format(base="Encoding"))
    reply = cli(command, "--config", write_config(tiny(encoding=encoding)), expect=2)
    assert (
        "leak.py would give wrong scores: it sees the future" in reply.err
        and not Path("results").exists()
    )


def test_a_method_that_sees_the_future_never_scores(cli):
    Path("leak.py").write_text(LEAK.format(base="RoPE"))
    posx.train(tiny())
    before = snapshot("results")
    assert (
        "leak.py would give wrong scores: it sees the future"
        in cli("eval", "--extend", "./leak.py", expect=2).err
    )
    assert snapshot("results") == before
