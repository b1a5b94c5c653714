import shutil
from dataclasses import dataclass
from json import loads

import pytest
import torch
from hypothesis import HealthCheck, settings

import posx
import posx.cli
from tests.helpers import STARTED, tiny

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    max_examples=60,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has a folder of its own, trusts no plug-in, and draws the same random numbers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    monkeypatch.setenv("COLUMNS", "80")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    while STARTED:
        STARTED.pop().kill()


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@dataclass
class Reply:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return loads(self.out)


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, and checks its exit code."""

    def run(*arguments, expect=0):
        capfd.readouterr()
        reply = Reply(posx.cli.run(list(map(str, arguments))), *capfd.readouterr())
        assert reply.code == expect, reply.err
        assert "Traceback" not in reply.err
        return reply

    return run


@pytest.fixture(scope="session")
def swept_once(tmp_path_factory):
    out = tmp_path_factory.mktemp("swept") / "results"
    grid = {"encoding": ["rope", "alibi"], "task": ["copy", "recall"], "seed": [0, 1]}
    posx.sweep(tiny(grid=grid), out=out, device="cpu", workers=1)
    return out


@pytest.fixture
def swept(swept_once, tmp_path):
    """./results, with eight tiny runs in it."""
    return shutil.copytree(swept_once, tmp_path / "results")
