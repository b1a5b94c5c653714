import shutil
from pathlib import Path

import numpy as np
import pytest
import torch.nn.functional as F

import posx
from posx.errors import InputError
from posx.jobs.plan import Job
from posx.store.data import check_unchanged
from posx.study import load_study
from posx.tasks.corpus import open_corpus
from posx.tasks.streams import SPLITS
from posx.training.batches import held_out_batch
from tests.helpers import jobs_in, tiny, write_config


def prose(size, seed=0, letters="etaoinshrdlu"):
    random = np.random.default_rng(seed)
    words = ["".join(random.choice(list(letters), random.integers(2, 8))) for _ in range(500)]
    return " ".join(random.choice(words, size // 3))[:size]


def text(path, **options):
    return tiny(recipe=2, task={"name": "text", "path": path, "scored": 8, **options})


def folder(**files):
    Path("data").mkdir()
    for name, content in files.items():
        Path("data", f"{name}.txt").write_text(content)
    return "data"


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ({"validation": "b.txt", "test": "c.txt"}, {"train": 2000, "validation": 300, "test": 400}),
        ({"test": "c.txt"}, {"train": 2185, "validation": 115, "test": 400}),
        ({"validation": "b.txt"}, {"train": 2280, "validation": 300, "test": 120}),
    ],
)
def test_named_splits_hold_their_own_files_and_no_others(named, expected):
    path = folder(a="a" * 2000, b="b" * 300, c="c" * 400)
    corpus = open_corpus(path, **named)
    assert {split: len(corpus.span(split)) for split in SPLITS} == expected
    for split, name in named.items():
        letter = name[0].encode()
        holders = [s for s in SPLITS if letter in corpus.window(s, 0, expected[s])]
        assert holders == [split] and set(corpus.window(split, 7, expected[split])) == set(letter)


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"test": "none.txt"}, "task.test: .*none.txt holds no text"),
        ({"test": "b.txt", "validation": "b.txt"}, "files of their own"),
        ({"test": "."}, "files of their own"),
    ],
)
def test_a_bad_split_is_refused(named, message):
    with pytest.raises(InputError, match=message):
        load_study(text(folder(a=prose(9000), b=prose(900, 1)), **named))


@pytest.mark.slow
@pytest.mark.parametrize("out", ["results", "."])
def test_results_are_no_part_of_the_corpus(cli, out):
    Path("book.txt").write_text(prose(9000))
    config = write_config(text("."))
    for _ in range(2):
        cli("sweep", "--config", config, "--out", out, "--workers", 1, "--tables-only")
    assert len(list(Path(out).glob("runs/*/run.json"))) == 1


@pytest.mark.slow
def test_other_text_is_scored_in_rows_of_its_own_and_known_by_content(cli):
    Path("own.txt").write_text(prose(9000))
    Path("other.txt").write_text(prose(9000, letters="xyz"))
    run = posx.load_run(posx.train(text("own.txt")).path[0])

    def losses(path):
        rows = cli("eval", "--lengths", 28, "--set", f"task.path={path}", "--json").json
        return {row["variant"]: row["loss"] for row in rows}

    shutil.copy("own.txt", "moved.txt")
    own, first = losses("moved.txt"), losses("other.txt")
    (label,) = first.keys() - own.keys()
    assert list(own) == ["plain"] and label.startswith("path=other.txt@")
    task = load_study(text("other.txt")).cells[0].build_task()
    batch = held_out_batch(run.config, task, 28, ("test", 0), 8)
    expected = F.cross_entropy(run.model(batch.tokens)[:, -8:].mT, batch.targets[:, -8:]).item()
    assert first == {**own, label: pytest.approx(expected, 1e-4)}

    Path("other.txt").write_text(prose(9000, letters="XYZ"))
    edited = losses("other.txt")
    assert label not in edited and len(set(edited.values()) | set(first.values())) == 3


def test_other_text_in_a_config_reaches_a_worker_and_is_checked_there():
    path = folder(a=prose(9000), b=prose(900, 1))
    Path("other.txt").write_text(prose(9000, 2))
    config = text(path, test="b.txt")
    (job,) = jobs_in(config, ["eval.task={path: other.txt}"])
    job = Job.from_message(job.to_message())
    request = job.requests[-1]
    assert job.config.build_task(request.task).corpus.name == "other.txt"
    check_unchanged(job.config, request.length, request.task)
    Path("other.txt").write_text(prose(9001, 3))
    with pytest.raises(posx.PosxError, match="has changed"):
        check_unchanged(job.config, request.length, request.task)
    for bad in ("path", "test"):
        with pytest.raises(InputError, match=rf"eval.task.{bad}: .*none.txt"):
            load_study(config, [f"eval.task={{{bad}: none.txt}}"])
