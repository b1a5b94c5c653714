"""Configs as people write them give the same run as a clean one."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import posx
from posx.config.load import preset_files
from posx.config.pretrained import ModelCard
from posx.config.resolve import restore
from posx.config.sections import EvalSettings, ModelSettings, TrainSettings, minutes_in
from posx.errors import PosxWarning
from posx.jobs.plan import plan
from posx.store.folders import Results
from posx.study import load_study
from tests.helpers import ROOT, write_config

CLEAN = "encoding: alibi  # café\ntrain:\n  steps: 10000\n  lr: 0.001\neval:\n  lengths: [512]\n"
AS_DICT = {"encoding": "alibi", "train": {"steps": 10000, "lr": 0.001}, "eval": {"lengths": [512]}}


def cells(text, *overrides):
    Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_study("c.yaml", overrides).cells


@pytest.mark.parametrize(
    "content",
    [
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
        ),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\t\n").replace("  #", "\t#") + "\t# indented with a tab\n",
        CLEAN.replace(" ", "\u00a0"),
        f"---\n{CLEAN}...\n",
        f"---\n{CLEAN}---\n",
        f"{CLEAN}model:\ngrid:\nlabel:\n",
        CLEAN.replace("alibi", "ALiBi"),
        CLEAN.replace("alibi", "{name: 'alibi'}"),
        *(
            CLEAN.replace("10000", x)
            for x in ("1e4", "1.0e4", "10_000", '"10000"', "010000", "1E+4")
        ),
        *(CLEAN.replace("0.001", x) for x in ("1e-3", "'1e-3'", ".001")),
        *(CLEAN.replace("[512]", x) for x in ("512", "8x", "0.5K", '"512, 64"', "[512, 64, 512]")),
        CLEAN.replace("train:\n", "x-base: &base {steps: 5, lr: 0.001}\ntrain:\n  <<: *base\n"),
        CLEAN.replace("train:\n", "train:\n  <<: [{lr: 0.001}, {lr: 5}]\n").replace(
            "  lr: 0.001\n", ""
        ),
        json.dumps(AS_DICT, indent="\t"),
        json.dumps(AS_DICT, separators=(",", ":")),
    ],
)
def test_an_ordinary_file_gives_the_same_run(content):
    assert [cell.to_dict() for cell in cells(content)] == [load_study(AS_DICT).cells[0].to_dict()]


@pytest.mark.parametrize("label", ["β→∞", "€5", "½°", "ÄÖÜ", "café", "日本語", "“x”"])
@pytest.mark.parametrize("charset", ["utf-8", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_label_survives_each_character_set(label, charset):
    content = f"encoding: rope\nlabel: {label}\n".encode(charset, "replace")
    assert cells(content)[0].label == label.encode(charset, "replace").decode(charset)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [("lr", "1e-3", 0.001), ("steps", "1.0e4", 10000), ("steps", "010", 10)],
)
def test_numbers_in_a_file_and_in_set(key, text, expected):
    for (cell,) in (cells(f"train: {{{key}: {text}}}"), cells("seed: 0", f"train.{key}={text}")):
        assert getattr(cell.train, key) == expected


@pytest.mark.parametrize(
    "label", ["1e-3", "010", "no", "1:30", "2026-01-01", "true", "None", "é😀"]
)
def test_a_label_stays_text(label):
    assert cells(f"label: {label}")[0].label == label
    assert cells("seed: 0", f"label={label}")[0].label == label
    assert cells(json.dumps({"label": label}))[0].label == label


def test_a_config_is_found_here_then_in_configs_then_among_the_presets(cli):
    def dry_run(name):
        return cli("sweep", "--dry-run", "--config", name)

    assert "configs/rope.yaml" in dry_run("rope.yaml").err
    write_config({"seed": 1}, "configs/rope.yaml")
    assert "-s1-" in dry_run("rope.yaml").out
    write_config({"seed": 2}, "rope.yaml")
    assert "-s2-" in dry_run("rope.yaml").out
    assert "-s3-" in dry_run(write_config({"seed": 3}, "my folder/a b.yml")).out


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("preset", preset_files(), ids=lambda path: path.name)
def test_presets_are_valid_and_survive_being_stored(preset):
    sizes = {"parameters": 9, "vocab_size": 9, "layers": 1, "width": 8, "heads": 1, "length": 2048}
    card = ModelCard(name="any", hash="0" * 64, rope=True, **sizes)
    for cell in load_study(preset, find_model=lambda name: card).cells:
        again = restore(json.loads(json.dumps(cell.to_dict())), {}, cell.code)
        assert (again.name, again.encoding.label) == (cell.name, cell.encoding.label)


def test_a_grid_is_a_product_and_equal_cells_run_once():
    grid = "grid:\n  encoding: [rope, RoPE, {name: rope, base: 1e4}, t5]\n  seed: [0, 1, '1']\n"
    assert len(cells(grid)) == 12 and len(plan(cells(grid), Results(Path()))) == 4


def test_cells_that_differ_only_in_scoring_share_a_run():
    (job,) = plan(
        cells("grid: [{eval.lengths: [[128]]}, {eval.lengths: [[256]]}]"), Results(Path())
    )
    assert [request.length for request in job.requests] == [64, 128, 256]


def test_overrides_on_a_grid():
    text = "train: {steps: 7}\ngrid:\n  encoding.base: [50, 60]\n  encoding: [rope]\n  seed: [0, 1]"

    def found(*overrides):
        return [(c.encoding.label, c.seed, c.train.steps) for c in cells(text, *overrides)]

    assert found("seed=5") == [("rope(base=50)", 5, 7), ("rope(base=60)", 5, 7)]
    assert found("seed=[3, 4]", "encoding.base=9") == [("rope(base=9)", s, 7) for s in (3, 4)]
    assert found("seed=3,4") == found("seed=[3,4]")
    assert found("seed=0", "encoding={base: 9}") == [("rope(base=9)", 0, 7)]
    assert [steps for *_, steps in found("seed=0", "grid.train.steps=[1, 2]")] == [1, 2, 1, 2]


def test_naming_another_encoding_drops_the_old_ones_options():
    assert cells("encoding: {name: rope, base: 5}", "encoding=alibi")[0].encoding.label == "alibi"
    text = "encoding: {name: rope, base: 5}\ngrid: {encoding: [{name: t5}]}"
    assert cells(text)[0].encoding.label == "t5"


def test_a_section_in_a_grid_keeps_the_files_other_keys():
    found = cells("train: {steps: 7}\ngrid: {train: [{lr: 1}, {lr: 2, clip: 3}]}")
    assert [(c.train.steps, c.train.lr, c.train.clip) for c in found] == [(7, 1, 1), (7, 2, 3)]


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("4h", 240), ("1:30:00", 90), ("2-00:00:30", 2881)]
)
def test_slurm_times(text, minutes):
    assert minutes_in(text) == minutes


def test_the_docs_list_every_key():
    page = (ROOT / "docs" / "configs.md").read_text()
    for section, kind in {
        "model": ModelSettings,
        "train": TrainSettings,
        "eval": EvalSettings,
    }.items():
        assert [key for key in kind.model_fields if f"`{section}.{key}`" not in page] == []


KEYS = st.sampled_from(
    "encoding task seed label model train eval grid slurm name base lengths steps lr length "
    "heads width extend pairs time <<".split()
)
SCALARS = st.sampled_from(
    [None, True, 0, -1, 3, 64, 1e300, 0.5, "", "rope", "t5", "recall", "2k", "nan", "x.py", "a,b"]
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)
)


def loads_or_explains(content, *overrides):
    try:
        found = cells(content, *overrides)
    except posx.PosxError as error:
        assert str(error).startswith(("c.yaml", "--set")) and error.exit_code == 2
    else:
        assert all(restore(cell.to_dict(), {}, cell.code).name == cell.name for cell in found)


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_structure_loads_or_is_explained(data):
    loads_or_explains(json.dumps(data))


@given(st.binary(max_size=40) | st.text("encodig: rp[]{},&*!|>'\"%@-\t\n1\\u", max_size=40))
def test_any_bytes_load_or_are_explained(content):
    loads_or_explains(content)


@given(st.lists(KEYS, min_size=1, max_size=3), VALUES)
def test_any_override_applies_or_is_explained(path, value):
    loads_or_explains("encoding: rope", f"{'.'.join(path)}={json.dumps(value)}")


@given(
    st.integers(1, 10**9), st.floats(1e-9, 10), st.sampled_from(["{}", "{:_}", "'{}'", "{:.12e}"])
)
def test_an_override_equals_the_same_line_in_the_file(steps, lr, spelling):
    spelled = spelling.format(steps)
    (in_file,) = cells(f"train:\n  steps: {spelled}\n  lr: {lr!r}")
    (by_flag,) = cells("train: {steps: 1}", f"train.steps={spelled}", f"train.lr={lr!r}")
    assert (in_file.train.steps, in_file.train.lr, in_file.name) == (steps, lr, by_flag.name)


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (["train.steps=10", "train={steps: 20}"], [20]),
        (["train={steps: 20}", "train.steps=10"], [10]),
        (["train.steps=10", "train={lr: 1}"], [10]),
        (["train.steps=10", "grid.train.steps=[1, 2]"], [1, 2]),
    ],
)
def test_the_last_override_wins(overrides, steps):
    assert [cell.train.steps for cell in cells("seed: 0", *overrides)] == steps


def test_options_that_a_grid_drops_are_named_and_the_runs_keep_their_names():
    grid = "grid:\n  encoding: [rope, alibi]\n  task: [copy, reverse]\n"
    with pytest.warns(PosxWarning) as caught:
        dropped = cells(f"encoding: {{log_scale: true}}\ntask: {{vocab: 8}}\n{grid}")
    assert [str(warning.message).split(" does not")[0] for warning in caught] == [
        "c.yaml:1: encoding.log_scale",
        "c.yaml:2: task.vocab",
    ]
    assert [cell.name for cell in dropped] == [cell.name for cell in cells(grid)]
    advised = cells(f"{grid}  encoding.log_scale: [true]\n", "task.vocab=8")
    assert {(c.encoding.options.log_scale, c.task.options.vocab) for c in advised} == {(True, 8)}


@pytest.mark.filterwarnings("error")
def test_a_preset_can_take_another_encoding_without_a_warning():
    assert load_study("rope.yaml", ["encoding=sinusoidal"]).cells[0].encoding.label == "sinusoidal"


@pytest.mark.parametrize(
    ("text", "message"),
    [],
)
def test_a_key_that_does_nothing_is_named(text, message):
    with pytest.warns(PosxWarning, match=message):
        cells(text)


def test_a_letter_late_in_a_long_file_is_read():
    assert cells("# padding\n" * 25_000 + "label: β")[0].label == "β"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train: {optimizer: adamw, muon_ratio: 3}", "muon_ratio: this does nothing"),
        ("grid: {train: {optimizer: [muon, adamw], muon_ratio: [1, 3]}}", "does nothing"),
        ("train: {start_length: 16, growth_share: 0}", "start_length: this does nothing"),
        ("train: {growth_power: 2, growth_share: 0}", "growth_power: this does nothing"),
        ("{task: text, train: {stop_at: 0.9}}", "stop_at: this does nothing"),
        ("grid: {label: [a, b]}", "the same run as 'a'"),
        ("grid: {slurm.time: [5, 9]}", "can't vary over a grid"),
    ],
)
def test_a_value_that_would_change_nothing_is_refused(text, expected):
    with pytest.raises(posx.PosxError, match=expected):
        cells(text)


def test_a_value_that_a_grid_shares_need_suit_only_some_of_its_runs():
    assert len(cells("{train: {muon_ratio: 3}, grid: {train.optimizer: [muon, adamw]}}")) == 2
