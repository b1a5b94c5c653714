from statistics import fmean

import pytest

from posx.config.study import load_study
from posx.jobs.plan import plan
from tests.helpers import ROOT, SIX
from tests.published import (
    PAGES,
    PUBLISHED,
    config_of,
    document,
    filled,
    mean_over_strings,
    only_series,
    reports,
)

NAMES = sorted(path.name for path in PUBLISHED.iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_the_published_tables_are_those_of_the_rows(name):
    for path, text in reports(name).items():
        assert path.read_text("utf-8") == text


@pytest.mark.parametrize("name", NAMES)
def test_the_published_rows_are_all_that_the_committed_config_asks_for(name):
    rows = document(name).rows
    study = load_study(config_of(name))
    asked = {(job.name, r.variant, r.length): r for job in plan(study.cells) for r in job.requests}
    examples = {(row.run, row.scored_as, row.length): row.examples for row in rows}
    assert examples.keys() == asked.keys()
    for place, request in asked.items():
        assert request.examples in ("auto", examples[place])
        assert examples[place] <= request.most_examples


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_figures_in_the_docs_are_those_of_the_rows(page):
    assert "<!-- published: " in page.read_text("utf-8")
    assert filled(page) == page.read_text("utf-8")


def test_all_twelve_cells_are_solved_on_most_seeds():
    cells = [s for panel in document("main").panels for s in panel.series if s.encoding in SIX]
    assert len(cells) == 12
    assert all(2 * len(cell.solved_seeds) > len(cell.seeds) >= 3 for cell in cells)


def test_the_reproduction_reaches_its_target():
    series = only_series("reproduction")
    assert len(series.solved_seeds) == len(series.seeds) >= 3
    assert fmean(mean_over_strings(series, seed, 101, 150) for seed in series.seeds) >= 0.95


def test_the_record_keeps_its_rules_and_reaches_its_target():
    for config in load_study(ROOT / "configs" / "record.yaml").cells:
        assert config.train.length <= 64 and config.sizes.max_position < 64
        assert config.task.name == "copy" and not config.task.options.unique
        assert config.task.options.vocab <= 64
    series = only_series("record")
    scores = series.scores("exact_match", 2048).values()
    assert len(scores) == 3 and sum(score >= 0.9 for score in scores) >= 2
    assert max(row.train_seconds for row in series.rows) <= 15 * 60
