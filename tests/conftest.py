import os
import shutil
import signal
from dataclasses import dataclass
from json import loads

import pytest
import torch
from hypothesis import HealthCheck, settings

import posx
import posx.cli
from tests.helpers import ROOT, STARTED, tiny

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    max_examples=60,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

# Under `nohup make test &` these are ignored, and the processes that tests start would inherit
# that. They don't inherit a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

# A test is slow if it runs a whole command, starts a process, or is in one of these files, whose
# tests mostly train or draw.
SLOW_FIXTURES = {"cli", "swept", "browser"}
SLOW_NAMES = {"python", "start", "subprocess"}
SLOW_PATHS = (
    "tests/diagnostics/",
    "tests/jobs/",
    "tests/model/test_cuda_branches.py",
    "tests/reports/test_random_studies.py",
    "tests/test_check_gpu.py",
    "tests/test_makefile.py",
    "tests/test_published.py",
    "tests/training/",
)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if (
            SLOW_FIXTURES.intersection(item.fixturenames)
            or SLOW_NAMES.intersection(item.function.__code__.co_names)
            or item.path.relative_to(ROOT).as_posix().startswith(SLOW_PATHS)
        ):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)  # before a fixture starts the program
def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if not shutil.which(program := mark.args[0]):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {program}")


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
