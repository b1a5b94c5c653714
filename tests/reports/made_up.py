"""Rows and run folders with made-up scores, so that tests of reports train nothing."""

import json
import warnings
from pathlib import Path

from rich.console import Console

import posx
from posx.config.identity import PLAIN, short_hash
from posx.errors import PosxWarning
from posx.reports.document import Document
from posx.reports.render import terminal
from posx.reports.rows import Row, variant_columns
from posx.reports.runs import Run, merge, rows_of
from posx.reports.statistics import Difference
from posx.store.folders import Results
from posx.store.migrate import score_revision
from posx.store.records import FORMAT_VERSION, RunRecord, Score, Trained
from posx.study import load_study

DATA = Path(__file__).with_name("data")  # written by release 0.1.0


def made_up_rows(scores, overrides=(), variant=PLAIN, **columns):
    """At lengths 64, 128, ... A score of None is a run that diverged."""
    config = load_study({"recipe": 1}, dict(overrides)).cells[0]
    shared = {
        "run": config.name,
        "task": config.task.name,
        "task_label": config.task.label,
        "encoding": config.encoding.name,
        "label": config.label or config.encoding.label,
        **variant_columns(variant),
        "seed": config.seed,
        "train_length": config.train.length,
        "examples": 256,
        "chance": 1 / 64,
        "exact_chance": 0,
        "solved": (scores[0] or 0) >= 0.9,
        "precision": "float32",
        "score_revision": score_revision(),
        "code": json.dumps(config.code),
        "settings": json.dumps(config.to_dict()),
    }
    rows = []
    for index, score in enumerate(scores):
        own = {"length": 64 << index, "status": "diverged" if score is None else "ok"}
        rows.append(
            Row(**{**shared, **own, "token_accuracy": score, "exact_match": score, **columns})
        )
    return rows


def training_of(row):
    return Run([row]).training


def document_of(rows, **options):
    return Document(merge(rows), **options)


def paired(ours, theirs, examples, *metric):
    return Difference(dict(enumerate(zip(ours, theirs, strict=True))), examples, *metric)


def merged(rows):
    return rows_of(merge(rows))


def edited(row, sections, **columns):
    """With these parts of its settings replaced."""
    settings = json.dumps({**json.loads(row.settings), **sections})
    return row.model_copy(update={"settings": settings, **columns})


def seeds(scores, overrides=(), count=3, **columns):
    first = made_up_rows(scores, overrides, **columns)
    return [
        edited(row, {"seed": seed}, seed=seed, run=row.run.replace("-s0-", f"-s{seed}-"))
        for seed in range(count)
        for row in first
    ]


def printed(document, width=200, **options):
    console = Console(width=width)
    with console.capture() as captured:
        terminal.show(document, console, **options)
    return captured.get()


def fine_tuned(rows, parents, length, extend=None):
    """As if each row's run had started from the parent of its seed."""
    by_seed = {row.seed: row for row in parents}
    children = []
    for row in rows:
        parent = by_seed[row.seed]
        stored = {"run": parent.run, "encoding": parent.encoding, "seed": parent.seed}
        stored |= {
            "family": short_hash(training_of(parent)),
            "length": parent.train_length,
            "steps": 4500,
        }
        train = {**json.loads(row.settings)["train"], "length": length, "extend": extend}
        columns = {
            "run": f"{row.run}-{short_hash([parent.run, length, extend])}",
            "train_length": length,
        }
        children.append(edited(row, {"train": {**train, "init_from": stored}}, **columns))
    return children


def made_up_folder(scores, overrides=(), out="results", weights="aa", examples=None):
    """A run's folder, with a score at each of the lengths 64, 128, ..."""
    config = load_study({"recipe": 1}, dict(overrides)).cells[0]
    folder = Results(Path(out)).run(config.name)
    (folder.path / "scores").mkdir(parents=True)
    record = RunRecord(
        format_version=FORMAT_VERSION,
        name=config.name,
        settings=config.to_dict(),
        code=config.code,
        encoding_label=config.encoding.label,
        task_label=config.task.label,
        trained=Trained(steps=1, seconds=1, validation_loss=0.5, weights=weights),
    )
    (folder.path / "run.json").write_text(record.model_dump_json())
    for index, value in enumerate(scores):
        request = config.plain_request(64 << index)
        score = Score(
            run=config.name,
            request=request,
            examples=examples[index] if examples else request.most_examples,
            status="ok",
            token_accuracy=value,
            exact_match=value,
            chance=1 / 64,
            exact_chance=0,
            device="cpu",
            revision=score_revision(),
        )
        folder.score_path(request).write_text(score.model_dump_json())
    return folder


def cells(*sources, length=128, **options):
    """The exact match of each row of the tables, by label."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PosxWarning)  # tests read those from the command line
        found = posx.report(*sources, figures=False, **options)
    return found.query(f"score == 'exact_match' and length == {length}").set_index("label")


def markdown(cli, *arguments):
    return cli("report", *arguments, "--format", "md", "--tables-only").out
