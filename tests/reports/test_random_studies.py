"""Random studies, in which the test itself knows what each score was measured on.

Every score is a different number, so a mean or a difference gives away which scores went into it.
"""

import json
import random
import re
from collections import defaultdict
from functools import cache
from itertools import product
from statistics import fmean
from typing import NamedTuple

import pytest

from posx.config import identity
from posx.config.identity import PLAIN, Variant
from posx.config.sections import ReportSettings
from posx.errors import InputError
from posx.reports.build import select
from posx.reports.labels import what_differs
from posx.reports.render import latex, markdown
from posx.reports.rows import variant_columns
from posx.reports.runs import merge
from posx.store import migrate
from tests.reports.made_up import document_of, edited, fine_tuned, made_up_rows, merged, training_of

pytestmark = pytest.mark.filterwarnings("ignore::posx.errors.PosxWarning")

VARIANTS = [PLAIN, Variant("yarn"), Variant(task={"unique": True}), Variant("yarn", seed=1)]
LENGTHS = [64, 128, 256]


class Model(NamedTuple):
    task: tuple  # vocabulary and version
    encoding: str
    lr: float
    precision: str


class Truth(NamedTuple):
    model: Model
    seed: int
    box: int  # each box trains its own weights
    variant: Variant
    length: int
    current: bool


@cache
def template(vocab, encoding, lr, seed):
    overrides = {"task.vocab": vocab, "encoding": encoding, "train.lr": lr, "seed": seed}
    return made_up_rows([1], overrides)[0]


def random_study(rng):
    """Shuffled rows, and the truth about each by its score."""
    tasks = rng.sample([(64, "a"), (64, "b"), (32, "a")], 2)
    every = list(product(tasks, ["rope", "t5"], [0.01, 0.02], ["float32", "bf16"]))
    rows = []
    truths = {}
    for model, seed, box in product(map(Model._make, rng.sample(every, 9)), range(3), range(2)):
        if rng.random() < 0.3:
            continue
        vocab, version = model.task
        checksums = rng.random() < 0.5
        row = template(vocab, model.encoding, model.lr, seed)
        run = {
            "run": row.run + version,
            "code": json.dumps({**json.loads(row.code), "task": version * 64}),
            "precision": model.precision,
            "validation_loss": rng.random(),
            "weights": f"{rng.random()}" if checksums else None,
        }
        for variant, length in product(VARIANTS, LENGTHS):
            if rng.random() < 0.7:
                score, current = rng.uniform(0.87, 1), rng.random() < 0.9
                truths[score] = Truth(model, seed, box, variant, length, current)
                own = {"length": length, "exact_match": score, "score_revision": 1 + current}
                rows.append(row.model_copy(update={**run, **own, **variant_columns(variant)}))
    rng.shuffle(rows)
    return rows, truths


@pytest.fixture(params=range(10))
def study(request, monkeypatch):
    monkeypatch.setattr(migrate, "CORRECTIONS", [migrate.Correction(2, "", lambda *_: True)])
    return random_study(random.Random(request.param))


def test_tables_pairings_and_reach_take_like_with_like(study):
    rows, truths = study
    cells = [c for c in document_of(rows, baseline="rope").summary() if c["score"] == "exact_match"]
    meanings, tasks, boxes, lines = (defaultdict(set) for _ in range(4))
    by_place = {(cell["task"], cell["label"], cell["length"]): cell for cell in cells}
    assert len(by_place) == len(cells)
    for cell in cells:
        assert cell["mean"] == pytest.approx(fmean(cell["by_seed"].values()))
        for seed, score in cell["by_seed"].items():
            truth = truths[score]
            assert truth.current and (truth.seed, truth.length) == (seed, cell["length"])
            meanings[cell["task"], cell["label"]].add((truth.model, truth.variant))
            lines[truth.model, truth.variant].add((cell["task"], cell["label"]))
            tasks[cell["task"]].add(truth.model.task)
            boxes[truth.model, seed].add(truth.box)
    for found in (meanings, lines, tasks, boxes):
        assert {len(values) for values in found.values()} == {1}

    shown = {score for cell in cells for score in cell["by_seed"].values()}
    assert shown >= {s for s, t in truths.items() if t.current and t.box in boxes[t.model, t.seed]}

    for cell in (cell for cell in cells if "baseline" in cell):
        ours = cell["by_seed"]
        theirs = by_place[cell["task"], cell["baseline"], cell["length"]]["by_seed"]
        a, b = (truths[next(iter(scores.values()))] for scores in (ours, theirs))
        assert (a.variant.task, a.variant.seed) == (b.variant.task, b.variant.seed)
        assert (b.model.encoding, b.variant.extend) == ("rope", None)
        alike = a.model._replace(encoding="rope") == b.model
        assert alike == (cell["other_settings"] is None)
        assert alike or (a.model._replace(encoding="rope"), b.variant) not in lines
        gaps = [ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()]
        assert cell["difference_mean"] == pytest.approx(fmean(gaps))

    for cell in cells:
        line = [by_place[p] for n in LENGTHS if (p := (cell["task"], cell["label"], n)) in by_place]
        seeds = {seed for other in line for seed in other["by_seed"]}
        reach = None
        for other in (other for other in line if other["by_seed"].keys() == seeds):
            if other["mean"] < 0.9:
                break
            reach = other["length"]
        assert cell["reach"] == reach


def confusable_study(rng):
    """Runs whose names, labels, parents and settings are drawn so as to collide."""
    rows = []
    names = {}
    for _ in range(10):
        encoding, lr = rng.choice(["rope", "t5"]), rng.choice([0.01, 0.02])
        row = template(rng.choice([64, 64, 64, 32]), encoding, lr, 0)
        stored, label = (
            json.loads(row.settings),
            rng.choice([None, None, "rope", "RoPE", "a", "a "]),
        )
        changes = {
            "label": label,
            "encoding": {**stored["encoding"], "window": (window := rng.choice([None, 8]))},
            "model": {**stored["model"], "gate": rng.random() < 0.3},
            "train": {**stored["train"], "min_length": rng.choice([4, 4, 9])},
        }
        name = label or encoding + (f"(window={window})" if window else "")
        row = edited(row, changes, label=name, train_seconds=1)
        if rows and rng.random() < 0.5:
            parent = rng.choice(rows)
            length = max(parent.train_length, rng.choice([64, 128]))
            (row,) = fine_tuned([row], [parent], length, rng.choice([None, "yarn", "linear"]))
        run = f"{encoding}-copy-s0-{identity.short_hash(training_of(row))}"
        if names.setdefault(run, row) is row:
            for variant in rng.sample(VARIANTS, 2):
                own = {"run": run, "exact_match": rng.random(), "length": row.train_length}
                rows.append(row.model_copy(update={**own, **variant_columns(variant)}))
    return rows


@pytest.mark.parametrize("seed", range(26))
def test_two_different_runs_never_read_alike_in_any_one_file(seed):
    rng = random.Random(seed)
    rows = confusable_study(rng)
    look = ReportSettings(names=rng.choice([{}, {"t5": "rope"}, {"copy(vocab=32)": "copy"}]))
    document = document_of(rows, baseline="t5", look=look)

    def assert_distinct(texts):
        read = [" ".join(text.split()).removesuffix(" †") for text in texts]
        assert len(set(read)) == len(read), sorted(read)

    tables = markdown.render(document).split("\n#")
    assert_distinct(table.partition("\n")[0] for table in tables)
    for table in tables:
        assert_distinct(re.findall(r"^\| (.*?) \|", table, re.M))
    for table in latex.table_files(document).values():
        assert_distinct(re.findall(r"^(\w.*?)(?: {\\textdagger})? &", table, re.M))
    cells = [cell for cell in document.summary() if cell["score"] == "exact_match"]
    assert len(cells) == len(rows)
    assert_distinct(f"{cell['task']} {cell['train_length']} {cell['label']}" for cell in cells)
    runs = list({row.run: row for row in rows}.values())
    differences = what_differs([(json.loads(row.settings), json.loads(row.code)) for row in runs])
    assert_distinct(f"{row.encoding} {text}" for row, text in zip(runs, differences, strict=True))


def test_best_compares_the_same_seeds_of_the_same_model(study):
    rows, truths = study
    rows = merged(rows)
    assert merged(rows + rows) == rows
    losses = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        model = truths[row.exact_match].model
        losses[model._replace(lr=None)][model.lr][row.seed] = row.validation_loss
    expected = set()
    for model, by_lr in losses.items():
        if not (seeds := set.intersection(*map(set, by_lr.values()))):
            with pytest.raises(InputError, match="share no seed"):
                select(merge(rows), ReportSettings(), {"best": "train.lr"})
            return
        means = {lr: fmean(by_seed[seed] for seed in seeds) for lr, by_seed in by_lr.items()}
        lowest = min(means, key=means.get)
        for lr in by_lr:
            gaps = [max(by_lr[lr][s], 0.05) - max(by_lr[lowest][s], 0.05) for s in seeds]
            if fmean(gaps) <= 0.01 or min(gaps) < -0.01:
                expected.add(model._replace(lr=lr))
    kept = select(merge(rows), ReportSettings(), {"best": "train.lr"}).rows
    assert kept == [row for row in rows if truths[row.exact_match].model in expected]
