import json
import re
from pathlib import Path

import pytest
import torch

import posx
from posx.errors import InputError
from posx.model.pretrained.model import PretrainedModel
from posx.model.pretrained.tokens import TokenizedNeedle
from posx.study import load_study
from posx.tasks.needle import Needle
from posx.tasks.streams import Stream
from posx.training.batches import held_out_batch
from tests.helpers import tiny, write_config
from tests.pretrained.conftest import TEXT, tokenizer

FACT = r"\nThe secret access code of the (\w+ \w+) is (\d{5})\.\n"
NEEDLE = {"name": "needle", "path": "corpus.txt", "decoys": 2}


@pytest.fixture(autouse=True)
def corpus(isolated):
    Path("corpus.txt").write_text(TEXT)


def study(folder, **scoring):
    model = {"pretrained": str(folder)}
    return {"model": model, "task": NEEDLE, "eval": {"lengths": [512], "examples": 7, **scoring}}


def examples(config, length, count, first=0, bos=False):
    task = TokenizedNeedle(config.build_task(), tokenizer(bos))
    return held_out_batch(config, task, length, ("test", 0), count, first)


@pytest.mark.slow
def test_each_length_hides_the_same_facts_at_their_depths_in_real_text(saved):
    config = load_study(study(saved("gpt_neox", max_position_embeddings=256))).cells[0]
    spell = tokenizer(False).decode
    facts = {}
    for length in (300, 4000):
        batch = examples(config, length, 7)
        assert batch.tokens.shape == (7, length)
        assert torch.equal(examples(config, length, 2, first=4).tokens, batch.tokens[4:6])
        for row, (tokens, targets) in enumerate(zip(batch.tokens, batch.targets, strict=True)):
            answer = targets[targets >= 0]
            assert torch.equal(tokens[length - len(answer) + 1 :], answer[:-1])
            prompt = spell(tokens[: length - len(answer) + 1])
            body, place = re.fullmatch(r"(?s)(.*)\nThe secret .* of the (.*) is", prompt).groups()
            hidden = re.findall(FACT, body)
            assert len(dict(hidden)) == 3 and spell(answer) == f" {dict(hidden)[place]}"
            assert facts.setdefault(row, hidden) == hidden
            haystack = re.sub(FACT, "", body)
            assert haystack in TEXT[: len(TEXT) * 90 // 100] * 2
            before = re.sub(
                FACT, "", body[: body.index(f"\nThe secret access code of the {place}")]
            )
            depth = len(tokenizer(False).encode(before)) / len(tokenizer(False).encode(haystack))
            assert depth == pytest.approx([0.1, 0.5, 0.9][row % 3], abs=0.02)
    assert len({str(hidden) for hidden in facts.values()}) == 7


@pytest.mark.slow
def test_a_random_model_has_a_plain_loops_scores_and_is_flagged(saved, cli):
    from transformers import AutoModelForCausalLM

    folder = saved("llama", max_position_embeddings=256)
    reply = cli("sweep", "--config", write_config(study(folder, extend=["yarn"])), "--workers", 1)
    assert "finds only 0% of them at its own length" in " ".join(reply.out.split())
    rows = posx.evaluate().query("variant == 'plain'").set_index("length")
    config = load_study(study(folder)).cells[0]
    network = AutoModelForCausalLM.from_pretrained(folder)
    for length in (256, 512):
        batch = examples(config, length - 1, 7, bos=True)
        losses = []
        for tokens, targets in zip(batch.tokens.tolist(), batch.targets.tolist(), strict=True):
            answer = [token for token in targets if token >= 0]
            logits = network(torch.tensor([[0, *tokens]])).logits[0, -len(answer) :]
            losses += [
                -row.log_softmax(0)[at].item() for row, at in zip(logits, answer, strict=True)
            ]
        assert rows.loss[length] == pytest.approx(sum(losses) / len(losses), 1e-4)
    answer = posx.load_run(rows.run[256]).predict("The code is", 2)
    assert answer["prompt"] == "The code is" and len(answer["probabilities"]) == 2


@pytest.mark.slow
def test_a_model_that_looks_back_200_tokens_finds_the_needles_there(saved, monkeypatch):
    def copy_from_nearby(self, tokens, *, positions=None, last=None):
        """What followed the longest match of the text so far, among the last 200 tokens."""
        logits = torch.zeros(len(tokens), last, 608)
        for row, whole in enumerate(tokens.tolist()):
            for step in range(last):
                seen = "".join(map(chr, whole[-200 : len(whole) - last + step + 1]))
                ends = (
                    seen[:-1].rfind(seen[-size:]) + size
                    for size in range(20, 9, -1)
                    if seen[-size:] in seen[:-1]
                )
                logits[row, step, ord(seen[next(ends, 0)])] = 1
        return logits

    monkeypatch.setattr(PretrainedModel, "forward", copy_from_nearby)
    config = study(saved("gpt_neox", max_position_embeddings=200), lengths=[1000])
    posx.train({**config, "task": {**NEEDLE, "decoys": 0}})
    rows = posx.evaluate().set_index("length")
    assert list(rows.exact_match) == pytest.approx([1, 2 / 7])
    assert json.loads(rows.by_depth[1000]) == [[0.1, 0, 3], [0.5, 0, 2], [0.9, 2, 2]]
    report = Path("results/report.md").read_text()
    assert "share of needles found" in report and "finds only" not in report
    figures = posx.figures("results/results.csv")
    (figure,) = (figure for name, figure in figures.items() if name.endswith("by_depth"))
    assert figure.axes[0].images[0].get_array().tolist() == [[1, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"depths": [0.5, 50]}, r"task\.depths.*1"),
        ({"depths": "deep"}, r"task\.depths"),
        ({"depths": []}, r"task\.depths"),
        ({"decoys": -1}, r"task\.decoys"),
    ],
)
def test_a_bad_option_is_refused_before_the_model_is_looked_for(changes, message):
    with pytest.raises(InputError, match=message):
        load_study({"model": {"pretrained": "./missing"}, "task": {**NEEDLE, **changes}})


def test_depths_may_be_typed_in_any_order_or_alone():
    assert Needle.Options(depths="0.9, 0.1").depths == [0.1, 0.9]
    assert Needle.Options(depths="1").depths == [1]


def test_each_depth_needs_a_needle(saved):
    with pytest.raises(InputError, match="one needle for each"):
        load_study(study(saved(), examples=2))


def test_a_corpus_may_repeat_itself_since_the_model_never_trained_on_it(saved):
    Path("corpus.txt").write_text(TEXT * 2)
    config = {**study(saved()), "task": {"name": "text", "path": "corpus.txt"}}
    task = load_study(config).cells[0].build_task()
    drawn = Stream("test", 0, count=9).integers(len(task.corpus.span("test")), 1)
    assert task.ends(Stream("test", 0, count=9)) == list(drawn[:, 0])


def test_it_is_refused_without_a_pretrained_model(cli):
    for command in (
        ["train", "--config", write_config(tiny(task="needle"))],
        ["sample", "--task", "needle"],
    ):
        assert "model.pretrained" in cli(*command, expect=2).err
