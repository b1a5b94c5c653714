import bz2
import gzip
import hashlib
import io
import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch.nn.functional as F

import posx
from posx.errors import InputError
from posx.jobs.plan import Job
from posx.store.data import check_unchanged
from posx.study import load_study
from posx.tasks.corpus import open_corpus
from posx.tasks.streams import SPLITS, Stream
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


LINES = [f"{line} “é” 中" for line in prose(3000).split("t ")]
CLEAN = "".join(f"{line}\n" for line in LINES)


def json_lines(values, field="text"):
    return "".join(json.dumps({"id": n, field: value}) + "\n" for n, value in enumerate(values))


def parquet(values, field="text"):
    file = io.BytesIO()
    pa.parquet.write_table(pa.table({"id": range(len(values)), field: values}), file)
    return file.getvalue()


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def whole(corpus, split):
    return corpus.window(split, 0, len(corpus.span(split)))


SAME_TEXT = {
    "clean.txt": CLEAN,
    "windows.txt": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "notepad.TXT": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "big-endian.txt": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "a.txt.gz": gzip.compress(CLEAN.encode()),
    "a.bz2": bz2.compress(CLEAN.encode()),
    "a.txt.xz": lzma.compress(CLEAN.encode()),
    "a.jsonl": json_lines(LINES),
    "powershell.jsonl": (json_lines([*LINES, None]) + " \n").encode("utf-16"),
    "one-record.ndjson": json_lines([CLEAN]),
    "c4.json.gz": gzip.compress(json_lines(LINES).encode()),
    "pile.jsonl.zst": pa.compress(json_lines(LINES).encode(), "zstd", asbytes=True),
    "a.parquet": parquet(CLEAN.splitlines(keepends=True)),
}


@pytest.mark.parametrize("name", SAME_TEXT)
def test_each_form_of_a_text_gives_its_bytes_and_the_released_fingerprint(name):
    corpus = open_corpus(save(name, SAME_TEXT[name]))
    assert b"".join(whole(corpus, split) for split in SPLITS) == CLEAN.encode()
    of_file = hashlib.sha256(CLEAN.encode()).hexdigest()
    assert corpus.fingerprint == hashlib.sha256(of_file.encode()).hexdigest()


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", json_lines), ("a.parquet", parquet)])
def test_the_field_can_be_named(name, form):
    save(name, form(LINES, "content"))
    with pytest.raises(InputError, match=r"no field 'text'.*task\.field.*id, content"):
        load_study(text(name))
    named = load_study(text(name, field="content")).cells[0]
    assert named.data == open_corpus(save("clean.txt", CLEAN)).fingerprint


IDS = np.random.default_rng(0).zipf(1.2, 5000) % 50_257
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
NOT_TEXT = {
    "pointer.txt": (POINTER, "Git LFS pointer"),
    "pointer.parquet": (POINTER, "Git LFS pointer"),
    "pointer.jsonl.gz": (POINTER, "Git LFS pointer"),
    "ids.bin": (IDS.astype("<u2").tobytes(), "not text in UTF-8"),
    "small-ids.bin": ((IDS % 65).astype("<u2").tobytes(), "zero bytes"),
    "ids.txt": (" ".join(map(str, IDS)), "only numbers"),
    "listed-ids.txt": (str(IDS.tolist()), "only numbers"),
    "ids.jsonl": (json_lines([IDS.tolist()]), "is list, not text"),
    "random.txt": (np.random.default_rng(0).bytes(9000), "not text in UTF-8"),
    "unmarked.txt": (prose(9000).encode("utf-16-le"), "no byte-order mark"),
    "latin-1.txt": ((prose(9000) + "café!").encode("latin-1"), r"caf.xe9.*save it as UTF-8"),
    "records.txt": (json_lines(LINES), r"end its name in \.jsonl"),
    "array.json": (json.dumps([{"text": CLEAN}]), "array.json:1 is not a whole JSON object"),
    "cut.jsonl": (json_lines(LINES[:3])[:-9], "cut.jsonl:3 is not a whole JSON object"),
    "cut.txt.gz": (gzip.compress(CLEAN.encode())[:-99], "can't read .*cut.txt.gz"),
    "cut.txt.zst": (SAME_TEXT["pile.jsonl.zst"][:-99], "cut.txt.zst"),
    "cut.parquet": (parquet(LINES)[:-99], "can't read .*cut.parquet"),
    "a.tar.gz": (gzip.compress(CLEAN.encode()), "unpack it"),
    "a.csv": ("id,text\n" + CLEAN, "is a table"),
}


@pytest.mark.parametrize("name", NOT_TEXT)
def test_what_is_not_text_is_refused_even_among_text(name):
    content, message = NOT_TEXT[name]
    save(f"{folder(book=prose(9000))}/{name}", content)
    with pytest.raises(InputError, match=message):
        load_study(text("data"))


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("wiki.train.raw", "wiki.val.raw", "wiki.Test.raw"),
        ("training/test_1.txt", "dev/a.txt", "my eval/a.txt"),
        ("data/train-00000-of-00001.txt", "data/validation1.txt", "data/testing_0.txt"),
        ("contest.txt", "dev", "evaluation (1).txt"),
    ],
)
def test_files_named_as_splits_are_the_splits(names):
    save("test/README.md", "A card.")
    for name, letter in zip(names, "abc", strict=True):
        save(f"test/{name}", letter * 100)
    for options in ({}, {"validation": names[1]}):
        corpus = open_corpus("test", **options)
        assert [whole(corpus, split) for split in SPLITS] == [b"a" * 100, b"b" * 100, b"c" * 100]


def test_a_test_file_is_not_trained_on_when_another_takes_its_place():
    corpus = open_corpus(folder(a="a" * 100, b="b" * 100, test="c" * 100), test="b.txt")
    assert [whole(corpus, split) for split in SPLITS] == [b"a" * 95, b"a" * 5, b"b" * 100]


@pytest.mark.parametrize(
    ("name", "message"), [("train_test", "both train and test"), ("dev", "files of its own")]
)
def test_names_that_leave_the_training_files_unclear_are_refused(name, message):
    with pytest.raises(InputError, match=message):
        open_corpus(folder(**{name: "abc", "test": "def"}))


def letters(size, seed):
    return "".join(np.random.default_rng(seed).choice(list("abcdefghijklmnopqrstuvwxyz"), size))


OLD = letters(20_000, 0)
# Of each 400 bytes, the first 80 are training text. The rest are new, and in capitals.
PARTLY_OLD = "".join(OLD[n * 201 :][:80] + letters(320, n).upper() for n in range(1, 40))


def scored_texts(task, split="test", count=300, first=0):
    targets = task.generate(28, Stream(split, 0, count=count, first=first))[1]
    return [bytes(row).decode() for row in targets[:, -8:].tolist()]


@pytest.mark.parametrize("split", ["validation", "test"])
def test_only_the_examples_that_repeat_training_text_are_drawn_again(split):
    task = load_study(text(folder(train=OLD, **{split: PARTLY_OLD}))).cells[0].build_task()
    ends = Stream(split, 0, count=300).integers(len(PARTLY_OLD), 1)[:, 0]
    scored = scored_texts(task, split)
    assert all(own.isupper() for own in scored) and len(set(scored)) > 280
    for end, own in zip(ends, scored, strict=True):
        if 110 < end % 400 < 380:
            assert own == PARTLY_OLD[end - 8 : end]
    assert scored_texts(task, split, count=9, first=250) == scored[250:259]


def test_text_that_is_mostly_repeats_is_refused():
    with pytest.raises(InputError, match=r"task\.path: 100% of the .* repeats the training text"):
        load_study(text(save("twice.txt", OLD * 2)))
    config = text(save("own.txt", OLD))
    save("copy.txt", OLD[:15_000])
    with pytest.raises(InputError, match=r"copy\.txt repeats the training text of own\.txt"):
        load_study(config, ["eval.task={path: copy.txt}"])


def test_a_second_corpus_is_compared_with_the_one_that_was_trained_on():
    other = str(Path(save("other.txt", PARTLY_OLD.upper() * 19 + PARTLY_OLD)).resolve())
    config = load_study(text(save("own.txt", OLD)), [f"eval.task={{path: {other}}}"]).cells[0]
    assert all(own.isupper() for own in scored_texts(config.build_task(config.eval.task[0])))


def test_what_a_parent_trained_on_is_not_scored_either():
    save("first.txt", OLD)
    path = folder(train=letters(9000, 99), test=PARTLY_OLD)
    grid = [
        {"label": "first", "task.path": "first.txt"},
        {"label": "second", "train.init_from": "first"},
        {"train.init_from": "second"},
        {"seed": 1},
    ]
    _, *children, unrelated = load_study({**text(path), "grid": grid}).cells
    for child in children:
        assert all(own.isupper() for own in scored_texts(child.build_task()))
    assert not all(own.isupper() for own in scored_texts(unrelated.build_task()))
    save("first.txt", OLD[::-1])
    with pytest.raises(posx.PosxError, match=r"first\.txt"):
        check_unchanged(children[0], 28)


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
        ({"test": "."}, "files of its own"),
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
        cli("report", out, "--where", "seed=0", "--tables-only")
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
    sources = posx.evaluate(lengths=28, overrides=["task.path=other.txt"])
    assert {row.variant: row.data.split()[0] for row in sources.itertuples()} == {
        "plain": "own.txt",
        label: "other.txt",
    }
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
