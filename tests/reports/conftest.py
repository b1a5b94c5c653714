from pathlib import Path

import pytest

from posx.reports.rows import to_csv
from tests.reports.made_up import made_up_rows


@pytest.fixture
def add_run():
    """Adds a run with made-up scores at lengths 64, 128, ... to ./results/results.csv."""
    rows = []

    def add(*arguments, **columns):
        rows.extend(made_up_rows(*arguments, **columns))
        Path("results").mkdir(exist_ok=True)
        Path("results/results.csv").write_text(to_csv(rows), encoding="utf-8")

    return add
