"""A pretrained model as a run, through the commands."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import posx
from posx import devices
from posx.model.generate import decode_greedily
from posx.model.pretrained.tokens import symbol_tokens
from posx.study import load_study
from posx.tasks.streams import Stream
from posx.tasks.text import Text
from posx.training.cost import scoring_bytes
from tests.helpers import documented, python, tiny, write_config
from tests.pretrained.conftest import FAMILIES, TEXT

pytestmark = pytest.mark.slow
CORPUS = {"name": "text", "path": "corpus.txt"}


@pytest.fixture(autouse=True)
def corpus(isolated):
    Path("corpus.txt").write_text(TEXT)


def config(folder, task=CORPUS, **more):
    evaluation = {"lengths": ["2x"], "examples": 3, **more.pop("eval", {})}
    return {"model": {"pretrained": str(folder)}, "task": task, "eval": evaluation, **more}


def bits_by_transformers(name, task, length, examples):
    """From the whole test text, tokenized at once, and the loss that the model itself returns."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = task.corpus.window("test", 0, len(task.corpus.span("test"))).decode("ascii")
    ids = 2 * tokenizer(text, add_special_tokens=False)["input_ids"]  # it wraps around
    edges = torch.tensor([len(tokenizer.decode([token])) for token in ids]).cumsum(0) - len(text)
    nats = size = 0
    for end in task.ends(Stream("test", 0, count=examples)):
        first, stop = (int((edges <= edge).sum()) for edge in (end - task.options.scored, end))
        bos = tokenizer("")["input_ids"]
        window = torch.tensor([bos + ids[stop - length - 1 + len(bos) : stop]])
        labels = window.masked_fill(torch.arange(length + 1) <= length - (stop - first), -100)
        with torch.no_grad():
            loss = model(window[:, :-1], labels=labels[:, :-1], shift_labels=labels[:, 1:]).loss
        nats += loss.item() * (stop - first)
        size += len(tokenizer.decode(ids[first:stop]))
    return nats / size / math.log(2)


@pytest.mark.parametrize("family", FAMILIES)
def test_bits_per_byte_are_those_of_transformers_own_loss(saved, family):
    folder, task = saved(family), Text(Text.Options(path="corpus.txt", scored=32))
    (row,) = posx.train(config(folder, eval={"lengths": None}), device="cpu").itertuples()
    assert (row.label, row.train_length, row.steps) == (f"tiny-{family}", 64, 0)
    assert row.bits_per_byte == pytest.approx(bits_by_transformers(folder, task, 64, 3), rel=1e-5)


@pytest.mark.network
def test_the_preset_on_pythia_agrees_with_transformers_and_yarn_mends_it():
    changes = {"task": CORPUS, "eval.examples": 1}
    Path("corpus.txt").write_text(TEXT * 8)  # so that 4,096 tokens fit in the test part
    table = posx.sweep("pretrained.yaml", {**changes, "eval.extend": "yarn"}, device="cpu")
    bits = table.set_index(["variant", "length"]).bits_per_byte
    task = Text(Text.Options(path="corpus.txt", scored=512))
    task.trained_on = []  # as for any pretrained model
    theirs = bits_by_transformers("EleutherAI/pythia-70m", task, 2048, 1)
    assert bits["plain", 2048] == pytest.approx(theirs, rel=1e-3)
    assert bits["yarn", 2048] == pytest.approx(theirs, rel=1e-2)
    assert bits["yarn", 4096] < 1.25 * theirs and bits["plain", 4096] > 1.5 * theirs


def test_recall_is_scored_among_its_own_symbols_as_a_plain_loop_would(saved, cli):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = saved("qwen2")
    (row,) = posx.train(config(folder, "recall", eval={"examples": 40}), device="cpu").itertuples()
    model = AutoModelForCausalLM.from_pretrained(folder)
    symbols, hits = torch.tensor(symbol_tokens(AutoTokenizer.from_pretrained(folder), 66)), []
    for example in cli("sample", "--task", "recall", "--length", 64, "--count", 40, "--json").json:
        logits = model(symbols[example["tokens"]][None]).logits[0, -8:, symbols]
        hits += (logits.argmax(-1) == torch.tensor(example["targets"][-8:])).tolist()
    assert 0 < row.token_accuracy == sum(hits) / len(hits)


def test_a_sweep_of_tiny_and_pretrained_models_works_with_every_command(saved, cli):
    Path("grouped.py").write_text(documented("plugins.md", "grouped.py"))
    models = [str(saved(family)) for family in ("llama", "gpt_neox")]
    grid = [
        {"model.pretrained": models, "task": [CORPUS, "recall"], "seed": [0, 1]},
        {"task": "recall", "train.steps": 2},
    ]
    methods = {"lengths": "2x", "examples": 3, "extend": ["yarn", "./grouped.py"]}
    write_config({"recipe": 2, "eval": methods, "grid": grid})
    sweep = ("sweep", "--config", "config.yaml", "--device", "cpu", "--workers", 1)
    planned = cli(*sweep, "--dry-run", "--json")
    assert len(planned.json) == 5 and "seed does nothing" in planned.err
    rows = [row for row in cli(*sweep, "--json").json if row["encoding"] == "pretrained"]
    assert len(rows) == 4 * 3 * 2 and {row["solved"] for row in rows} == {None}
    assert len(list(Path("results").rglob("*.safetensors"))) == 1
    bits = {
        (row["variant"][:4], row["length"]): row["bits_per_byte"]
        for row in rows
        if (row["label"], row["task"]) == ("tiny-llama", "text")
    }
    assert bits["grou", 64] == pytest.approx(bits["plai", 64], rel=1e-5)
    assert len({bits[variant, 128] for variant in ("plai", "yarn", "grou")}) == 3

    assert {state["state"] for state in cli(*sweep, "--dry-run", "--json").json} == {"done"}
    shown = cli("report", "--config", "config.yaml", "--where", "encoding=pretrained").out
    assert "tiny-llama + yarn" in shown and "configured for 64" in shown and "solved" not in shown
    cli("report")
    assert "tiny-gpt_neox" in Path("results/report.html").read_text()
    cli("rm", "--where", "label=tiny-llama", "--yes")
    assert len(cli("runs", "--json").json) == 3 and Path(models[0], "model.safetensors").exists()


def test_a_moved_model_is_the_same_run(saved, cli):
    path = posx.train(config(saved()), device="cpu").path[0]
    shutil.move("tiny-llama", "moved")
    assert "--set model.pretrained=NEW" in cli("eval", expect=1).err
    assert len(cli("eval", "--set", "model.pretrained=moved", "--json").json) == 2
    assert posx.train(config("moved"), device="cpu").path[0] == path
    assert posx.train(Path(path, "config.yaml"), device="cpu").path[0] == path


def test_find_break_and_predict(saved, cli):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run = posx.load_run(posx.train(config(folder := saved()), device="cpu").path[0])
    (found,) = cli("eval", "--find-break", "--json").json
    assert 64 <= found["holds_at"] <= 512 and found["holds_score"] <= found["level"]
    model, tokenizer = (k.from_pretrained(folder) for k in (AutoModelForCausalLM, AutoTokenizer))
    ids = torch.tensor([tokenizer("def parse(")["input_ids"]])
    theirs = model.generate(ids, max_new_tokens=5, do_sample=False)[0, -5:]
    assert run.predict("def parse(", 5)["answer"] == tokenizer.decode(theirs)
    path = posx.train(config(folder, "copy"), device="cpu").path[0]
    assert cli("predict", path, "7 3 5", "--json").json["expected"] == "7 3 5"


def test_the_training_length_and_the_precision_can_be_set(saved):
    given = config(saved(initializer_range=0.05), {**CORPUS, "scored": 16}, train={"length": 32})
    exact = posx.train(given, device="cpu").iloc[0]
    rounded = posx.train(given, {"train.precision": "bf16"}, device="cpu").iloc[0]
    assert (exact.length, exact.precision, rounded.precision) == (32, "float32", "bf16")
    assert 0 < abs(exact.bits_per_byte - rounded.bits_per_byte) < 0.05


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ("encoding=alibi", "encoding: a pretrained model has its own"),
        ("train.steps=10", "train.steps: posx scores a pretrained model as it is"),
        ("train.init_from=base", "train.init_from: posx scores a pretrained model as it is"),
        ("model.width=64", "model.width: posx scores"),
        ("eval.every=5", "eval.every: posx scores"),
        ("eval.lengths=2x", "has a table of 64 positions"),
        ("train.length=65", "has a table of 64 positions"),
        ("model.pretrained=./absent", "absent is no folder"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(saved, cli, change, advice):
    write_config({"model": {"pretrained": str(saved("gpt2"))}, "task": "recall"})
    assert advice in cli("sweep", "--config", "config.yaml", "--set", change, expect=2).err
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("family", "length", "measured"), [("mistral", 16_384, 1368e6), ("gemma2", 4096, 679e6)]
)
def test_the_memory_estimate_counts_masks_and_eager_scores(saved, family, length, measured):
    (run,) = load_study(config(saved(family), "copy", eval={"lengths": length})).cells
    assert measured < scoring_bytes(run, run.score_requests())["eval.lengths"] < 2 * measured


def test_predict_reads_each_token_once_and_gives_what_full_passes_give(saved):
    run = posx.load_run(posx.train(config(saved(), "copy"), device="cpu").path[0])
    read = []
    embedding = run.model.network.get_input_embeddings()
    embedding.register_forward_hook(lambda _, ids, __: read.append(ids[0].shape[1]))
    answer, _ = decode_greedily(run.model, [7, 3, 5], 4)
    assert read == [4, 1, 1, 1]
    logits = run.model(torch.tensor([[7, 3, 5, *answer[:-1]]]), last=4)
    assert logits.argmax(-1).tolist() == [answer]


def test_the_walk_in_the_docs_runs_on_any_model(saved, cli):
    folder = saved("gpt_neox", max_position_embeddings=512)
    fewer = ("--set", "eval.examples=3", "--extend", "yarn(factor=4),jet_long", "--tables-only")
    shown = cli(
        "sweep", "--config", "pretrained.yaml", "--set", f"model.pretrained={folder}", *fewer
    )
    assert "needle, configured for 512" in shown.out and "512: bits per byte" in shown.out
    # Random weights find no needle, so no method is the best.
    assert "beats the plain model" in cli("export", "pretrained-needle", expect=2).err
    exec(
        documented("pretrained.md", "shipped.py").replace("EleutherAI/pythia-70m", str(folder)), {}
    )


def test_a_length_that_the_user_gives_is_called_the_training_length(saved, cli):
    posx.train(config(saved(), train={"length": 64}), device="cpu")
    assert "pretrained at 64" in cli("report", "--tables-only").out


def test_scores_from_before_the_input_was_mended_are_outdated(saved):
    run = Path(posx.train(config(saved()), device="cpu").path[0])
    (path,) = run.glob("scores/*.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "revision": 2}))
    posx.report(figures=False)
    assert "its tokenizer's input" in Path("results/results.csv").read_text()


def test_a_model_that_will_not_fit_is_refused(saved, cli, monkeypatch):
    write_config(config(saved()))
    monkeypatch.setattr(devices, "usable_memory", lambda device: 500_000_000)
    assert "the model's size" in cli("train", "--config", "config.yaml", expect=2).err


def test_methods_fine_tuning_and_show_say_that_they_do_not_apply(saved, cli):
    given = config(saved("gpt2"), "copy", eval={"lengths": None}, label="real")
    name = Path(posx.train(given, device="cpu").path[0]).name
    assert "does not apply to tiny-gpt2" in cli("eval", "--extend", "yarn,window").err
    assert "is pretrained" in cli("show", name, expect=2).err
    assert "doesn't take it" in cli("sample", "--set", "model.pretrained=a/b", expect=2).err
    with pytest.raises(ValueError, match="scores but can't train"):
        posx.train(tiny(), {"train.init_from": "real"})


def test_a_refused_method_keeps_the_plain_scores(saved, cli):
    posx.train(config(saved("cohere")), device="cpu")
    rows = cli("eval", "--extend", "yarn", "--json", expect=1).json
    assert [row["status"] for row in rows] == ["ok", "ok", "failed", "failed"]


def test_only_loading_a_model_imports_transformers(saved):
    posx.train(config(saved()), device="cpu")
    code = f"import posx, sys; posx.train({json.dumps(tiny())}); posx.report()"
    assert "False" in python(f"{code}; print('transformers' in sys.modules)")


def test_the_config_in_the_docs_is_planned(saved):
    given = yaml.safe_load(documented("pretrained.md", "real.yaml"))
    Path("grouped.py").write_text(documented("plugins.md", "grouped.py"))
    given["grid"]["model.pretrained"] = [str(saved(f)) for f in ("gpt_neox", "llama")]
    assert len(posx.sweep(given, dry_run=True)) == 4
