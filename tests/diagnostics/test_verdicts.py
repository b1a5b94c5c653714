"""`posx show` on trained runs whose cause of failure is known."""

from pathlib import Path

import posx
from posx.diagnostics.failure import diagnosis
from tests.helpers import python, tiny


def trained(encoding, length, steps, task="copy", recipe=2):
    config = {"recipe": recipe, "encoding": encoding, "task": task}
    return posx.train(config, {"train": {"length": length, "steps": steps}}, device="cpu").path[0]


def diagnosed(path, length):
    return diagnosis.diagnose(posx.load_run(path), length)


def test_a_learned_table_fails_on_positions(cli):
    found = cli("show", trained("learned", 8, 200), "--length", 24, "--json").json
    assert found["cause"] == "positions" and "positions that it never saw" in found["verdict"]
    assert found["drift"] > 0.01 and found["example"]["errors"] > 0
    assert all(
        0 <= found["probes"][name] <= 1 for name in ("short", "shifted", "stretched", "long")
    )
    assert [Path(path).read_bytes()[:4] for path in found["files"]] == [b"\x89PNG"] * 3


def test_rope_fails_on_distances_since_capping_them_with_all_keys_kept_mends_it():
    found = diagnosed(trained("rope", 64, 800, recipe=1), 256)
    assert found.verdict.kind == "distances"
    assert found.probes["long"].score < 0.2 < 0.8 < found.probes["capped"].score
    assert found.probes["shifted"].why_not == "it changes no logit"


def test_an_encoding_that_reads_no_positions_can_only_fail_on_keys():
    task = {"name": "recall", "pairs": 2, "queries": 6}
    found = diagnosed(trained({"name": "conv", "kernel": 2}, 12, 200, task), 1024)
    for name in ("shifted", "stretched", "capped"):
        assert found.probes[name].why_not == "it changes no logit"
    assert found.verdict.kind == "keys" and found.probes["thinned"].score > 0.9


def test_no_cause_is_named_by_elimination():
    # Its convolution spans a whole training example, so it counts, which no probe tests.
    found = diagnosed(trained("conv", 12, 200), 128)
    assert found.probes["long"].score < 0.3 and found.verdict.text.startswith("Can't tell")


def test_a_stretched_answer_is_as_far_back_as_a_long_examples(monkeypatch):
    gaps, moved = [], diagnosis.answers.moved
    monkeypatch.setattr(
        diagnosis.answers,
        "moved",
        lambda batch, shift, start=0: gaps.append((shift, start)) or moved(batch, shift, start),
    )
    found = diagnosed(posx.train(tiny()).path[0], 100)
    (gap,) = [shift for shift, start in gaps if start]
    # On copy, an answer stands L/2 - 1 tokens back.
    assert (28 // 2 - 1) + gap == 100 // 2 - 1 and found.verdict.kind == "not_learned"


def test_a_notebooks_backend_does_not_stop_it():
    python(
        "import os, posx\n"
        "os.environ['MPLBACKEND'] = 'module://matplotlib_inline.backend_inline'\n"
        "posx.show('alibi')"
    )
    assert Path("results/show/alibi.png").exists()
