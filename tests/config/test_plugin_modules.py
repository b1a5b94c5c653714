"""A plug-in is its file and the user's modules that it imports."""

import importlib.metadata
import json
import sys
from hashlib import sha256
from pathlib import Path

import pandas as pd
import pytest

import posx
from posx.config.plugins import Plugin
from tests.helpers import tiny

PLUGIN = """
import posx
{}
class Mine(posx.Encoding):
    def score(self, block):
        return -self.slope() * block.distance
    def slope(self):
        {}
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def slope(path):
    return posx.build_encoding(path, 8, 2, 1, 8).slope()


@pytest.mark.parametrize(
    ("top", "body", "modules"),
    [
        ("import a", "return a.X", {"a.py": "X = 1"}),
        ("from a import X", "return X", {"a.py": "from b import *", "b.py": "import a\nX = 1"}),
        ("", "import a; return a.f()", {"a.py": "def f():\n import b\n return b.X", "b.py": "X=1"}),
        ("from . import a", "return a.X", {"a.py": "from .b import X", "b.py": "X = 1"}),
        ("import lib.deep.a", "return lib.deep.a.X", {"lib/deep/a.py": "X = 1"}),
        (
            "import lib.deep as d",
            "return d.X",
            {
                "lib/__init__.py": "",
                "lib/deep/__init__.py": "from ..a import X",
                "lib/a.py": "X = 1",
            },
        ),
        (
            "from lib import *",
            "return a.X",
            {"lib/__init__.py": "__all__=['a']", "lib/a.py": "X=1"},
        ),
    ],
)
def test_modules_import_with_no_set_up_and_two_versions_stay_apart(top, body, modules):
    Path("src").mkdir()
    files = {"mine.py": PLUGIN.format(top, body), "unused.py": "", **modules}
    write({f"src/{name}": text for name, text in files.items()})
    first = Plugin.read(Path("src/mine.py"))
    assert first.modules == modules
    old = first.load(posx.Encoding)
    write({f"src/{name}": text.replace("1", "2") for name, text in modules.items()})
    assert Plugin.read(Path("src/mine.py")).sha256 != first.sha256
    assert (slope("src/mine.py"), old.slope(None)) == (2, 1)
    assert not {"a", "b", "lib"} & sys.modules.keys()


def test_a_file_alone_keeps_its_hash_whatever_lies_beside_it():
    source = PLUGIN.format("import copy, yaml, tqdm", "return 1")
    write({"tqdm.py": source, "copy.py": "1 / 0", "yaml/notes.py": ""})
    plugin = Plugin.read(Path("tqdm.py"))
    assert plugin.sha256 == sha256(source.encode()).hexdigest()
    assert plugin.packages["yaml"] == importlib.metadata.version("PyYAML")


def test_a_plugin_inside_a_package_imports_that_package():
    source = PLUGIN.format("from project.common import X", "return X")
    write({"project/__init__.py": "", "project/common.py": "X = 3", "project/mine.py": source})
    assert slope("project/mine.py") == 3


def test_a_module_elsewhere_on_the_path_is_stored_too(monkeypatch):
    write({"mine.py": PLUGIN.format("import far", "return far.X"), "other/far.py": "X = 4"})
    monkeypatch.syspath_prepend("other")
    assert Plugin.read(Path("mine.py")).modules == {"far.py": "X = 4"}


@pytest.mark.parametrize(
    ("top", "message"),
    [
        ("import sys; sys.path.append('other'); import far", "put its source beside"),
        ("import importlib; importlib.import_module('far')", "uses import_module"),
        ("exec(open('other/far.py').read())", "uses exec"),
        ("from __main__ import X", "can't store"),
        ("import broken", r"broken\.py:2: SyntaxError"),
        ("import lib.missing", r"mine\.py:3: ModuleNotFoundError: No module named 'lib\.missing'"),
    ],
)
def test_what_cannot_be_stored_or_loaded_is_refused(monkeypatch, top, message):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write({"mine.py": PLUGIN.format(top, "return 1"), "other/far.py": ""})
    write({"broken.py": "\ndef (", "lib/__init__.py": ""})
    with pytest.raises(posx.PosxError, match=message):
        slope("mine.py")


def test_a_run_keeps_its_modules_and_workers_get_them(cli, monkeypatch):
    write(
        {
            "src/mine.py": PLUGIN.format("import yaml", "from lib import a; return a.X"),
            "src/task.py": "import posx\nfrom lib.b import Base\nclass Mine(Base): pass",
            "src/method.py": "import posx, lib.a\nclass M(posx.Encoding):\n"
            " def embed(self, x, p): return x * lib.a.X",
            "src/lib/a.py": "X = 0.5",
            "src/lib/b.py": "from posx import Copy as Base",
        }
    )
    config = tiny(encoding="./src/mine.py", task="./src/task.py")
    rows = posx.sweep(config, extend="./src/method.py", workers=1, device="cpu")
    assert set(rows.status) == {"ok"} and len(set(rows.variant)) == 2
    run = Path("results/runs", rows.run[0])
    stored = {path.relative_to(run).parts[0] for path in run.rglob("lib/*.py")}
    assert stored == {"encoding", "task", "extend"}
    for file in (run / "run.json", next(run.glob("scores/*"))):
        packages = json.loads(file.read_text())["packages"]
        assert packages == {"yaml": importlib.metadata.version("PyYAML")}

    write({"src/lib/a.py": "X = 9"})
    monkeypatch.syspath_prepend("src")
    assert posx.load_run(run).model.encoding.slope() == 0.5
    assert posx.sweep(config, dry_run=True).run[0] != run.name
    assert posx.train(run / "config.yaml").run[0] == run.name

    write({run / "encoding/lib/a.py": "X = 9"})
    assert "trained with other code" in cli("eval", "--trust-code", expect=1).err
    assert "--trust-code" in cli("train", "--config", run / "config.yaml", expect=2).err


def stored_as_importing(module, packages):
    """A run whose stored file imports a module that it lacks."""
    write({"mine.py": PLUGIN.format("", "return 1")})
    run = Path(posx.train(tiny(encoding="./mine.py")).path[0])
    source = PLUGIN.format("", f"import {module}; return 1")
    (run / "encoding/mine.py").write_text(source)
    record = json.loads((run / "run.json").read_text())
    record["code"]["encoding"] = sha256(source.encode()).hexdigest()
    (run / "run.json").write_text(json.dumps({**record, "packages": packages}))
    for file in run.glob("scores/*"):
        file.write_text(json.dumps({**json.loads(file.read_text()), "packages": None}))


def reported(cli):
    cli("report", "--tables-only")
    return set(pd.read_csv("results/results.csv").status)


def test_an_old_run_whose_module_was_not_stored_reports_and_gets_no_new_score(cli, monkeypatch):
    stored_as_importing("helper", {})
    write({"other/helper.py": ""})
    monkeypatch.syspath_prepend("other")
    assert reported(cli) == {"ok"}
    assert "imports helper, which was not stored" in cli("eval", "--trust-code", expect=2).err
    assert reported(cli) == {"outdated"}


def test_a_package_that_is_gone_is_named(cli):
    stored_as_importing("gone", {"gone": "1.2"})
    err = cli("eval", "--trust-code", expect=1).err
    assert "gone, which is not installed" in err and "1.2" in err and "damaged" not in err
