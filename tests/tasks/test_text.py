import json
import math
import shutil
import tracemalloc
import warnings
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import posx
from posx.study import load_study
from posx.tasks.corpus import open_corpus
from posx.tasks.streams import SPLITS, Stream
from posx.training.batches import held_out_batch
from tests.helpers import ROOT, tiny, write_config

WORDS = "the quick brown fox jumps over a lazy dog and then the dog bites that fox".split()


@pytest.fixture
def corpus():
    words = np.random.default_rng(0).choice(WORDS, 8000)
    Path("words.txt").write_text(" ".join(words))
    return Path("words.txt")


def text(path="words.txt", **changes):
    return tiny(recipe=2, task={"name": "text", "path": str(path), "scored": 8}, **changes)


def test_the_splits_never_overlap_even_in_context():
    Path("abc").write_bytes(b"a" * 9000 + b"b" * 500 + b"c" * 500)
    task = load_study(text("abc")).cells[0].build_task()
    for split, letter in zip(SPLITS, b"abc", strict=True):
        assert set(np.unique(task.generate(499, Stream(split, count=200)))) == {letter}


def test_every_length_scores_the_same_bytes_of_the_real_text(corpus):
    config = load_study(text()).cells[0]
    batches = [held_out_batch(config, config.build_task(), n, ("test", 0), 50) for n in (28, 300)]
    assert torch.equal(batches[0].targets, batches[1].targets[:, -28:])
    assert torch.equal(batches[1].tokens[:, 1:], batches[1].targets[:, :-1])
    held_out = corpus.read_bytes()[corpus.stat().st_size * 95 // 100 :]
    assert all(bytes(row) in 2 * held_out for row in batches[1].tokens.tolist())


def test_bits_the_bigram_and_the_gain_are_those_of_a_plain_loop(corpus):
    run = posx.load_run(posx.train(text(steps=20)).path[0])
    row = posx.evaluate(lengths=40).iloc[1]
    batch = held_out_batch(run.config, run.config.build_task(), 40, ("test", 0), 8)

    def loss(context):
        with torch.no_grad():
            logits = run.model(batch.tokens[:, -context:])[:, -8:]
        return F.cross_entropy(logits.mT, batch.targets[:, -8:]).item()

    seen = corpus.read_bytes()[: corpus.stat().st_size * 90 // 100]
    pairs, firsts = Counter(pairwise(seen)), Counter(seen[:-1])
    scored = zip(
        *(x[:, -8:].flatten().tolist() for x in (batch.tokens, batch.targets)), strict=True
    )
    bigram = np.mean([-math.log2((pairs[a, b] + 0.1) / (firsts[a] + 25.6)) for a, b in scored])
    assert row.bits_per_byte == pytest.approx(loss(40) / math.log(2), 1e-4)
    assert row.baseline_bits == pytest.approx(bigram) and not row.solved
    assert row.context_gain == pytest.approx(loss(28) - loss(40), abs=1e-5)


@pytest.mark.slow
def test_a_run_that_learns_is_reported_and_diagnosed_where_lower_is_better(cli, corpus):
    config = text(steps=150, grid={"encoding": ["sinusoidal", "alibi"], "seed": [0, 1]})
    config |= {"model": {"width": 32, "heads": 2}, "eval": {"lengths": [112], "every": 100}}
    config["train"] |= {"batch_size": 16, "warmup_steps": 5}
    reply = cli("sweep", "--config", write_config(config))
    assert "bits per byte" in reply.err and "bigram" in reply.out and "words.txt" in reply.out
    cells = (
        posx.report(baseline="sinusoidal", figures=False).query("length == 112").set_index("label")
    )
    assert list(cells.solved) == [2, 2] and list(cells.reach) == [28, 112]
    assert list(cells.context) == ["lost", "survived"] and cells.difference_mean["alibi"] < 0
    assert {"loss_by_position", "bits_per_byte_by_step"} <= {
        n.split("-")[-1] for n in posx.figures()
    }
    found = posx.show("sinusoidal-text-s0", length=112)
    assert (found["metric"], found["cause"]) == ("bits_per_byte", "positions")
    assert posx.evaluate("sinusoidal-text-s0", find_break=True).fails_at[0] < 112
    assert posx.load_run("alibi-text-s0").predict("the qui", 3)["answer"] == "ck "


@pytest.mark.slow
def test_the_content_is_in_the_name_and_the_path_is_not(cli, corpus):
    name = posx.train(text()).run[0]
    Path("moved/.git").mkdir(parents=True)
    Path("moved/.git/index").write_text("hidden")
    Path("moved/loop").symlink_to(".")
    shutil.copy(corpus, "moved/twin.txt")
    shutil.move(corpus, "moved/renamed.txt")
    assert "--set task.path=NEW" in cli("eval", "--lengths", 50, expect=1).err
    assert posx.load_run(name).name == name
    cli("eval", "--lengths", 50, "--set", "task.path=moved")
    assert (
        cli("train", "--config", write_config(text("../moved"), "sub/c.yaml"), "--json").json[
            "name"
        ]
        == name
    )
    Path("moved/more.txt").write_text("an edit")
    assert (
        f"{name} was trained on other data than moved" in cli("eval", "--lengths", 60, expect=1).err
    )
    assert posx.train(text("moved")).run[0] != name
    assert posx.report(figures=False).task.nunique() == 2


def test_an_edit_during_a_run_is_caught(corpus):
    task = load_study(text()).cells[0].build_task()
    task.generate(28, Stream("train"))
    corpus.write_text("short now")
    with pytest.raises(posx.PosxError, match="changed while"):
        task.generate(28, Stream("train"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("none.txt", None, "No such file"),
        ("empty.txt", b"", "holds no text"),
        ("short.txt", b"x" * 500, "room for 24 tokens, not 40"),
        ("enwik8.zip", b"PK" * 999, "unpack it"),
    ],
)
def test_a_bad_corpus_gets_a_clear_error(cli, name, content, message):
    if content is not None:
        Path(name).write_bytes(content)
    assert message in cli("train", "--config", write_config(text(name)), expect=2).err
    assert not Path("results").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["large.txt", "large.jsonl"])
def test_40_megabytes_are_not_held_in_memory(name):
    record = "a" * 9999 + "\n" if name.endswith("txt") else json.dumps({"text": "a" * 9999}) + "\n"
    with Path(name).open("w") as file:
        file.writelines(record for _ in range(4000))
    tracemalloc.start()
    corpus = open_corpus(name)
    assert corpus.size == 4 * 10**7 and corpus.window("test", 500, 100) == b"a" * 100
    assert corpus.bigram_losses[97, 97] < 1e-3 and not corpus.in_training({b"b" * 64})
    assert tracemalloc.get_traced_memory()[1] < 10**7
    tracemalloc.stop()


def test_the_default_corpus_is_named_and_stores_no_path():
    row = posx.train(tiny(task={"name": "text", "scored": 8}))
    assert row.data[0].startswith("Python 3.") and '"path": null' in row.settings[0]


@pytest.mark.slow
def test_a_plugin_gets_the_split_the_fingerprint_and_its_own_metric(cli):
    Path("digits.txt").write_text("0123456789" * 9 + "55555" + "77777")
    Path("digits.py").write_text(
        "from pathlib import Path\nimport numpy as np, posx\n"
        "class Digits(posx.Task):\n"
        "    class Options(posx.Options):\n"
        "        path: str = 'digits.txt'\n"
        "    vocab_size, min_length, report_metrics = 10, 2, ('loss',)\n"
        "    def data_fingerprint(self): return Path(self.options.path).read_text()\n"
        "    def chance(self, length): return 0.1\n"
        "    def generate(self, length, random):\n"
        "        part = {'train': slice(90), 'validation': slice(90, 95), 'test': slice(95, 100)}\n"
        "        digits = np.array(list(self.data_fingerprint()[part[random.split]]), int)\n"
        "        drawn = digits[random.integers(len(digits), length + 1)]\n"
        "        return drawn[:, :-1], drawn[:, 1:]\n"
    )
    assert set(posx.sample("digits.py", 9)[0]["tokens"]) == {7}
    row = posx.sweep(tiny(task="digits.py"), workers=1).iloc[0]
    assert row.baseline_loss == pytest.approx(math.log(10)) and row.solved == (
        row.loss < math.log(10)
    )
    assert set(posx.report(figures=False).score) == {"loss"}
    Path("digits.txt").write_text("1" * 100)
    assert "other data" in cli("eval", "--all", "--lengths", 50, expect=1).err


@pytest.mark.parametrize(
    ("right", "wrong", "outdated"),
    [
        ("corpus.txt", "corpus.txt", False),
        ("corpus.txt", "corpus.jsonl", True),
        ("73e393c0)", "73e393c0); about 40% of its test text also occurs in training", True),
    ],
)
def test_a_released_score_is_outdated_unless_its_corpus_was_plain(right, wrong, outdated):
    (stored,) = (ROOT / "tests/data/release-0.2.0/study/results/runs").glob("alibi-text-*")
    record = shutil.copytree(stored, Path("results/runs", stored.name)) / "run.json"
    record.write_text(record.read_text().replace(right, wrong))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        posx.report(figures=False)
    assert list(pd.read_csv("results/results.csv").outdated.notna()) == [outdated] * 2
