"""The real Makefile, with a mock nvidia-smi and a mock pip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.publish import PUBLISHED, config_of
from tests.helpers import ROOT

PLAIN = "install --quiet torch==2.13.0"
CU126 = f"{PLAIN} --index-url https://download.pytorch.org/whl/cu126"
POSX = f"{PLAIN} --editable ."
PYTHON = f"""#!/bin/sh
case "$1 $2 $3" in
  "-m pip list") test -e pip.log && echo '[{{"name": "torch"}}, {{"name": "nvidia-cublas"}},
                                           {{"name": "numpy"}}]' || echo '[]' ;;
  "-m pip "*) shift 2; echo "$@" >>pip.log; test ! -e offline ;;
  "-m "*) echo "ran $@" ;;
  *) exec "{sys.executable}" "$@" ;;
esac
"""


def script(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(0o755)


def gpus(driver, *capabilities):
    rows = [f"Card {c}, GPU-{n}abc, {driver}.10.01, {c}" for n, c in enumerate(capabilities)]
    answer = "".join(f"echo '{row}'\n" for row in rows) or "exit 9"
    if driver < 510:  # it has no compute_cap field
        answer = f"case $1 in *compute_cap) exit 2;; esac; echo 'Card, GPU-0abc, {driver}.10'"
    script("bin/nvidia-smi", f"#!/bin/sh\n{answer}\n")


def run(command, succeeds=True):
    """Returns the output, and the pip commands that were run."""
    log = Path("pip.log")
    before = len(log.read_text()) if log.exists() else 0
    environment = {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment)
    assert (done.returncode == 0) == succeeds, done.stderr
    return done.stdout + done.stderr, log.read_text()[before:].splitlines() if log.exists() else []


@pytest.fixture(autouse=True)
def checkout():
    shutil.copytree(ROOT / "scripts", "scripts")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, name)
    script(".venv/bin/python", PYTHON)
    gpus(580)


@pytest.mark.parametrize(
    ("driver", "capabilities", "command"),
    [
        (580, [], PLAIN),
        (580, [9.0], PLAIN),
        (590, [7.5, 12.0], PLAIN),
        (575, [9.0], CU126),
        (525, [8.9], CU126),
        (580, [7.0], CU126),
        (580, [8.0, 6.1], CU126),
    ],
)
def test_torch_suits_the_driver_and_every_gpu(driver, capabilities, command):
    gpus(driver, *capabilities)
    output, calls = run("make install")
    assert calls == [command, POSX] and f"-m pip {command}\n" in output
    assert run("make install")[1] == []


@pytest.mark.parametrize(
    ("driver", "capabilities", "ending"),
    [
        (470, [7.0], "whl/cpu"),
        (535, [3.7], "whl/cpu"),
        (570, [12.0], "torch==2.11.0 --index-url https://download.pytorch.org/whl/cu128"),
        (580, [7.0, 10.0], PLAIN),
    ],
)
def test_a_box_that_no_build_suits_gets_a_command_that_works(driver, capabilities, ending):
    gpus(driver, *capabilities)
    output, calls = run("make sweep", succeeds=False)
    assert calls == []
    (advice,) = [line for line in output.splitlines() if "export" in line]
    assert run(advice)[1][0].endswith(ending)


def test_a_new_version_or_build_is_installed():
    run("make install")
    assert run("make install TORCH=torch==2.11.0")[1][0] == "install --quiet torch==2.11.0"
    assert run("make install")[1] == [PLAIN, POSX]
    removal = "uninstall --quiet --yes torch nvidia-cublas"
    gpus(550, 8.0)
    assert run("make install")[1] == [removal, CU126, POSX]
    gpus(550)  # a login node
    assert run("make install")[1] == []
    gpus(580, 8.0)
    assert run("make install")[1] == [removal, PLAIN, POSX]


def test_a_build_that_the_user_names_is_not_questioned():
    gpus(470, 3.7)
    assert run("make install TORCH=./torch.whl")[1][0] == "install --quiet ./torch.whl"


def test_a_failed_install_gives_its_command_and_is_tried_again():
    gpus(550, 8.0)
    Path("offline").touch()
    assert f"must succeed:\n\n    .venv/bin/python -m pip {CU126}" in run("make install", False)[0]
    Path("offline").unlink()
    assert run("make install")[1][-2:] == [CU126, POSX]


def test_the_gpu_tests_need_only_the_plain_install_and_no_venv_needs_none():
    output, calls = run("make test-gpu VENV= PYTHON=.venv/bin/python ARGS=--help")
    assert "ran -m scripts.check_gpu --help" in output and calls == []
    assert run("make test-gpu")[1] == [PLAIN, POSX]


def test_each_published_part_is_made_from_its_own_config():
    shutil.copytree(ROOT / "configs", "configs")
    Path("results").symlink_to(ROOT / "results")
    commands = run("make -n publish VENV=")[0]
    for folder in PUBLISHED.iterdir():
        assert f"--config {config_of(folder.name).relative_to(ROOT)} " in commands
        assert f"scripts.publish {folder.name} " in commands
