import json
from pathlib import Path

import pytest

from posx.config.requests import PLAIN
from posx.config.revisions import score_revision
from posx.config.study import load_study
from posx.reports.rows import Row, to_csv, variant_columns


@pytest.fixture
def add_run():
    """Adds a run with made-up scores at lengths 64, 128, ... to ./results/results.csv."""
    rows = []

    def add(scores, overrides=(), variant=PLAIN, **columns):
        config = load_study({}, dict(overrides)).cells[0]
        for index, score in enumerate(scores):
            fields = {
                "run": config.name,
                "task": config.task.name,
                "task_label": config.task.label,
                "encoding": config.encoding.name,
                "label": config.label or config.encoding.label,
                **variant_columns(variant),
                "seed": config.seed,
                "train_length": 64,
                "length": 64 << index,
                "examples": 256,
                "status": "diverged" if score is None else "ok",
                "token_accuracy": score,
                "exact_match": score,
                "chance": 1 / 64,
                "exact_chance": 0,
                "solved": (scores[0] or 0) >= 0.9,
                "precision": "float32",
                "score_revision": score_revision(),
                "code": json.dumps(config.code),
                "settings": json.dumps(config.to_dict()),
            }
            rows.append(Row(**{**fields, **columns}))
        Path("results").mkdir(exist_ok=True)
        Path("results/results.csv").write_text(to_csv(rows), encoding="utf-8")

    return add
