"""Bad input gets one message with the place, the key and the fix, and leaves nothing behind."""

from pathlib import Path

import pytest

from tests.helpers import snapshot

BOMB = "x-0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 9)
)
HUNDRED = list(range(101))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 0\nencodng: rope", "c.yaml:2: encodng: unknown key; did you mean 'encoding'?"),
        ("train:\n  lr: 1\n  step: 5", "c.yaml:3: train.step: unknown key; did you mean 'steps'?"),
        ("seed: [0, 1]", "to run several, list them under `grid:`"),
        ("seeds: [0, 1]", "`grid: {seed: [0, 1]}`"),
        ("eval: {length: 512}", "did you mean 'lengths'?"),
        ("eval: {examples: many}", "eval.examples: expected a whole number"),
        ("encoding: yarn", "`eval: {extend: yarn}`"),
        ("encoding: {name: rope, rope_scaling: {factor: 2}}", "`eval: {extend: [linear, ntk"),
        ("encoding: {name: rope, rope_theta: 500}", "did you mean 'base'?"),
        ("rope_theta: 500", "`encoding: {name: rope, base: ...}`"),
        ("encoding: APE", "did you mean 'learned'?"),
        (
            "encoding: {name: shaw, clip: 1048576}\nmodel: {layers: 64, heads: 1}",
            "c.yaml:1: encoding: 8,592,",
        ),
        ("steps: 5", "did you mean 'train.steps'?"),
        ("train: {learning_rate: 5}", "did you mean 'train.lr'?"),
        ("train.steps: 5", "did you mean `train: {steps: ...}`?"),
        (
            "encoding: alibbi",
            "c.yaml:1: encoding: unknown encoding 'alibbi'; did you mean 'alibi'?",
        ),
        ("encoding:\n  name: rope\n  bse: 5", "c.yaml:3: encoding.bse: unknown key; did you mean"),
        ("task:", "c.yaml:1: task: this has no value; choose from copy"),
        ("encoding: no", "'nope'"),
        ("encoding: null", "'nope'"),
        ("encoding: [rope, t5]", "grid:"),
        ("encoding: ./absent.py", "c.yaml:1: encoding: can't read absent.py"),
        (
            "train:\n  lr: 1\n  clip: 1\n  steps: 2\n  lr: 2",
            "c.yaml:5: lr: repeated, on lines 2 and 5",
        ),
        ("train:\n\tsteps: 5", "c.yaml:2: YAML allows no tabs"),
        ("", "c.yaml:1: the file is empty"),
        ("# only a comment\n", "the file is empty"),
        ("- rope", "expected `key: value` lines"),
        ("seed: 1\n---\nseed: 2", "c.yaml:3: a second document"),
        ("train: {steps: 5", "not valid YAML"),
        ("seed: !!python/object/apply:int [1]", "remove the tag"),
        ("train: 5", "c.yaml:1: train: expected `key: value` pairs"),
        ("model:\n  heads: 5", "c.yaml:2: model.heads: 5 does not divide width 64; try 4"),
        ("model: {width: 12}", "RoPE rotates pairs"),
        (
            "model: {width: 2048}\nencoding: {name: conv, kernel: 999}",
            "c.yaml:2: encoding: 4,257,507,328 parameters",
        ),
        (
            "task: recall\ntrain:\n  length: 20",
            "c.yaml:3: train.length: 20 is too short for recall",
        ),
        ("task: {name: copy, unique: yes}\neval: {lengths: 2k}", "eval.lengths: 2048 is too long"),
        ("task: {name: recall, pairs: 50}", "task.pairs: 50 pairs need"),
        ("encoding: {name: rope, randomized: 100}\neval: {lengths: 2x}", "encoding.randomized"),
        ("encoding: {log_scale: true, fixed_log_scale: 0.2}", "choose this or log_scale"),
        ("encoding: {fixed_log_scale: true}", "encoding.fixed_log_scale: expected a number"),
        ("encoding: {name: rope, random_offset: 8}", "give 64 (train.length) or more"),
        *(
            (f"train: {{lr: {x}}}", "c.yaml:1: train.lr: expected a")
            for x in (".nan", "NaN", "inf", "1e999")
        ),
        *(
            (f"train: {{steps: {x}}}", "train.steps: expected a")
            for x in ("true", "1.5", "1:30", "")
        ),
        ("train: {steps: 0}", "train.steps: must be greater than or equal to 1"),
        ("eval: {lengths: [1,024]}", "did you mean 1024?"),
        ("eval: {extend: yarm}", "did you mean 'yarn'?"),
        ("slurm: {time: 1:30}", "c.yaml:1: slurm.time: can't tell how long '1:30' is"),
        ("grid:\n  seed: []", "c.yaml:2: grid: seed has no values"),
        ("grid:\n  model.heads:\n  - 4\n  - 7", "c.yaml:4: model.heads: 7 does not divide"),
        ("grid:\n  trian.lr: [1]", "c.yaml:2: trian: unknown key; did you mean 'train'?"),
        pytest.param("# " + "x" * 1_000_000, "at most 1,000,000 bytes", id="size"),
        pytest.param(BOMB, "more than 100,000 values", id="aliases"),
        ("train: &a {steps: *a}", "an alias contains itself"),
        pytest.param("seed: " + "[" * 5000, "nested more than 20 deep", id="depth"),
        pytest.param(
            f"grid: {{seed: {HUNDRED}, train.clip: {HUNDRED}}}", "10,201 cells", id="cells"
        ),
        ("eval: {lengths: 1e12}", "past the limit of 1,048,576 tokens"),
        ("model: {width: 65536}", "parameters, past the limit"),
    ],
)
def test_a_bad_config(cli, text, message):
    Path("c.yaml").write_text(text)
    before, reply = snapshot(), cli("sweep", "--config", "c.yaml", expect=2)
    assert message in reply.err
    assert reply.err.count("error: ") == 1 and reply.out == ""
    assert snapshot() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --config rop.yaml", "did you mean 'rope.yaml'?"),
        ("train --config sweep.yaml", "use `posx sweep`"),
        ("train --config rope.yaml --set train.steps", "write KEY=VALUE"),
        ("train --config rope.yaml --set train.stps=5", "--set train.stps=5: train.stps: unknown"),
        ("train --config rope.yaml --set encoding=no", "'nope'"),
        ("train --config rope.yaml --device gpu", "choose from auto, cpu"),
        ("train --config rope.yaml --device cuda:99", "--device cuda:99"),
        ("train --config rope.yaml --out file/x", "file is a file"),
        ("sweep --lengths 512,abc", "--lengths 512,abc: eval.lengths: 'abc' is no length"),
        ("sweep --partition main", "add --slurm"),
        ("eval", "posx train"),
        ("eval --all", "no runs"),
        ("eval absent", "no run 'absent'"),
        ("report", "no runs or results.csv"),
        ("report --format tex", "did you mean 'latex'?"),
        ("sample --task cpy", "did you mean 'copy'?"),
        ("sample --task recall --length 8", "--length 8: train.length: 8 is too short"),
        ("show ropee", "did you mean 'rope'?"),
        ("show rope --positions 0,1", "adds no vector"),
        ("show sinusoidal --positions 3", "two whole numbers"),
        ("check alibbi", "did you mean 'alibi'?"),
    ],
)
def test_a_bad_argument(cli, command, message):
    Path("file").touch()
    before = snapshot()
    assert message in cli(*command.split(), expect=2).err
    assert snapshot() == before
