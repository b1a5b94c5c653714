"""The sentences around the tables, and the set-up that ends a report."""

import math
import re
from collections import Counter, defaultdict
from itertools import groupby

from posx.config.identity import PLAIN, spell
from posx.errors import counted
from posx.reports.labels import distinguishing_keys
from posx.reports.runs import Run
from posx.reports.selection import Choice, unequal_search
from posx.reports.series import Panel, Series
from posx.reports.settings import (
    ENCODING_KEYS,
    FINE_TUNING_KEYS,
    differing_keys,
    is_under,
)
from posx.reports.text import plain
from posx.tasks.metrics import EXACT_MATCH, METRICS, Metric

UNSOLVED = "†"
INTERVAL = "95% confidence interval"
INTRODUCTION = (
    "Each row of a table is a position encoding, or a model under a test-time method. The rows "
    "are compared on inputs that are longer than those they were trained on."
)
_SCALING = re.compile(r"(linear|ntk|yarn|llama3)(?!.*\bfactor=)(\(.*\))?")  # with no factor
_ENOUGH_NEEDLES = 0.5
_IN_LABELS = ("encoding.name", "task", "code", *FINE_TUNING_KEYS)


def star(panels: list[Panel]) -> str:
    if any(panel.origin == "configured for" for panel in panels):
        return "* is the length that the model was trained at, or that its config gives."
    return "* is the training length."


def marks(panels: list[Panel]) -> list[str]:
    """The least that a reader of these tables needs."""
    members = [series for panel in panels for series in panel.series]
    lines = [star(panels)]
    if any(series.unsolved_seeds for series in members):
        lines.append(f"{UNSOLVED} flags a row with a seed that did not learn the task.")
    if any(len(series.seeds) > 1 for series in members):
        lines.append(f"Entries give the mean over seeds and its {INTERVAL}.")
    if any(row.context_gain is not None for panel in panels for row in panel.rows):
        lines.append(
            'Every length is scored on the same targets. A longer context is "used" if it clearly '
            'beats one cut to the training length, "lost" if it is worse by over 0.1 bits, and '
            'otherwise "survived".'
        )
    return lines


def legend(panels: list[Panel], baseline: str | None) -> list[str]:
    """How to read all of the tables."""
    members = [series for panel in panels for series in panel.series]
    shown = [METRICS[key] for key in dict.fromkeys(k for panel in panels for k in panel.metrics)]
    trained = [series for series in members if not series.run.card]
    counts = {len(series.runs) for series in trained}
    lines = marks(panels)
    if counts - {1} and any(metric.bounds == (0, 1) for metric in shown):
        lines.append(
            "For exact match and accuracy, the interval allows for an outcome that the seeds "
            "missed, and for the number of test examples."
        )
    if counts - {1} and any(metric.bounds != (0, 1) for metric in shown):
        lines.append("For a loss, it is Student's, from the spread of the seeds alone.")
    if 1 in counts:
        lines.append("One seed shows no spread, so it gets no interval.")
    if deciding := dict.fromkeys(series.run.first.metric for series in trained):
        rule = ", or its ".join(f"{metric.title} is {_learned(metric)}" for metric in deciding)
        lines.append(f"A seed is solved if, at the training length, its {rule}.")
    levels = {_kept(metric): metric for metric in shown or [EXACT_MATCH]}
    each = ", or ".join(f"{_kept(metric)} for {metric.title}" for metric in shown)
    lines.append(
        "Reach is the longest length, of those that all of a row's seeds were scored at, up to "
        f"which the mean stays {next(iter(levels)) if len(levels) == 1 else each}; "
        "≥ means that it was the longest."
    )
    if len(trained) < len(members) and any(metric.learned_at for metric in shown):
        lines.append("A pretrained model must keep that share of its score at the training length.")
    if any(series.variant != PLAIN for series in members):
        lines.append(
            "What follows + was changed for scoring only, and has no part in being solved."
        )
    if any(panel.pairings(baseline) for panel in panels):
        lines.append(
            '"can\'t tell": the interval of a difference includes 0, or there is one seed. '
            "It comes with what would probably tell, if the difference is real."
        )
    return lines


def caveats(panel: Panel) -> list[str]:
    """What goes under every table of these rows, since any of them may be read alone."""
    lines = [f"Data: {row.data.rstrip('.')}." for row in panel.rows if row.data]
    if any(series.run.card for series in panel.series):
        task = panel.run.stored["task"]
        lines.append("Lengths count a pretrained model's own tokens.")
        if panel.run.first.data and "path" in task and task["path"] is None:
            lines.append("The model has probably seen this text in pretraining.")
    lines += encoding_notes(panel.series) + needle_notes(panel)
    methods = dict.fromkeys(series.variant.extend or "" for series in panel.series)
    if following := [method for method in methods if _SCALING.fullmatch(method)]:
        lines.append(
            f"{listed(following)}: the factor follows the test length, so this does not show "
            "what a fixed factor costs on short inputs."
        )
    lines += [_fine_tuning(series) for series in panel.series if series.run.parent]
    return [*dict.fromkeys(lines), *panel.remarks]


def listed(names: list[str]) -> str:
    """`a, b and c`"""
    comma = "; " if any(", " in name for name in names) else ", "
    return " and ".join(filter(None, [comma.join(names[:-1]), names[-1]]))


def needle_notes(panel: Panel) -> list[str]:
    """With a flag on each model that misses most needles even at its own length."""
    if not any(row.by_depth for row in panel.rows):
        return []
    lines = ["Exact match is the share of needles found."]
    for series in panel.series:
        share = series.means(EXACT_MATCH.key).get(panel.train_length)
        if not series.variant.extend and share is not None and share < _ENOUGH_NEEDLES:
            lines.append(
                f"{series.label} finds only {share:.0%} of them at its own length, so its misses "
                "at other lengths say little about length."
            )
    return lines


def encoding_notes(members: list[Series]) -> list[str]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for series in members:
        for note in filter(None, dict.fromkeys(row.note for row in series.rows)):
            names[note][series.name.name] = None
    return [f"{' and '.join(own)}: {note.rstrip('.')}." for note, own in names.items()]


def _fine_tuning(series: Series) -> str:
    parent = series.run.parent or {}
    own = series.run.training
    steps = series.cost["steps"] or own["train.steps"]  # either run may have stopped early
    return plain(
        f"Fine-tuning from {series.name.parent_text()} is {steps:,.0f} steps at length "
        f"{own['train.length']}, after at most {parent['steps']:,} at length {parent['length']}; "
        f"seed {series.run.seed} starts from the run {parent['run']}."
    )


def under_table(panel: Panel, brief: bool = False) -> list[str]:
    """What goes under a table of scores."""
    lines = _test_sizes(panel, brief)
    if panel.shared_seed:
        lines.append(f"All are from eval.seed={panel.shared_seed}.")
    return lines + caveats(panel)


def other_settings(series: Series, baseline: Series) -> str | None:
    """`train.lr=0.01 against train.lr=0.02`, if more than the encoding sets the two apart."""
    ours = series.run
    theirs = baseline.run
    if bool(ours.card) != bool(theirs.card):
        return "only one of them is a pretrained model"
    found = distinguishing_keys([ours.settings, theirs.settings], ENCODING_KEYS)
    keys = dict.fromkeys(key for own in found for key in own)
    return f"{ours.spell(keys)} against {theirs.spell(keys)}" if keys else None


def search(choices: list[Choice]) -> list[str]:
    """How `--best` chose the rows of one table."""
    if not choices:
        return []
    seeds = ", ".join(map(str, sorted({seed for choice in choices for seed in choice.seeds})))
    how = f"{choices[0].key} was chosen by validation loss"
    if seeds:
        how += f" on seeds {seeds}"
    return ["; ".join(filter(None, [how, unequal_search(choices)])) + "."]


def troubles(panels: list[Panel]) -> list[str]:
    """Why scores are missing from the tables."""
    rows = sorted((row for panel in panels for row in panel.rows), key=lambda row: row.run)
    lines = [f"{row.run}: {row.status}: {row.reason}" for row in rows if row.status != "ok"]
    return [*dict.fromkeys(lines), *outdated(panels)]


def outdated(panels: list[Panel]) -> list[str]:
    """A line for each mended fault that stored scores still have."""
    found: dict[tuple[str, bool], Counter[str]] = defaultdict(Counter)
    for panel in panels:
        for series in panel.series:
            for fix in (fix for row in series.rows for fix in row.corrections):
                place = panel.task if fix.chance_only else f"{series.label} on {panel.task}"
                found[fix.fault, fix.chance_only][place] += 1
    lines = []
    for (fault, chance_only), places in found.items():
        count = counted(
            places.total(), "outdated chance level" if chance_only else "outdated score"
        )
        lines.append(
            f"{'; '.join(places)}: {count} left out, because {fault}. "
            "Score again with `posx eval` or `posx sweep`."
        )
    return lines


def _learned(metric: Metric) -> str:
    if metric.learned_at is not None:
        return f"{metric.learned_at} or more"
    if math.isfinite(metric.uniform):
        return "below the baseline's and a uniform guess's"
    return "below the baseline's"


def _kept(metric: Metric, start: object = "the training length") -> str:
    if metric.learned_at is None:
        return f"within {metric.margin} of its value at {start}"
    return f"at {_learned(metric)}"


def overview(panel: Panel, baseline: str | None) -> str:
    """The answer for one task, in its first score."""
    score = panel.metrics[0]
    parts = []
    if trained := [series for series in panel.trainings if not series.run.card]:
        learned = sum(bool(series.solved_seeds) and not series.unsolved_seeds for series in trained)
        parts.append(f"{learned} of {len(trained)} learned the task on every seed.")
    parts.append(furthest(panel, score))
    if not METRICS[score].higher_is_better:
        parts.append(_lowest_loss(panel, score))
    parts.append(_against_baseline(panel, score, baseline))
    return " ".join(filter(None, parts))


def furthest(panel: Panel, score: str) -> str:
    """Which rows reach furthest, and what that means."""
    metric = METRICS[score]
    start = panel.train_length
    reaches = {series: series.reach(score) or 0 for series in panel.series}
    reach = max(reaches.values())
    leading = [series for series in panel.series if reaches[series] == reach]
    kept = _kept(metric, start)
    if metric.learned_at and any(series.level(score) != metric for series in leading):
        kept = f"at {metric.learned_at:.0%} or more of its value at {start}"
    meaning = f"Reach is how far the mean {metric.title} stays {kept}"
    if not any(length > start for series in panel.series for length in series.counted):
        return f"{meaning}; no longer test has a score."
    if reach <= start:
        return f"No row reaches past {start} tokens. {meaning}."
    who = _named(leading) + (" reaches" if len(leading) == 1 else " reach")
    if len(panel.series) > 1:
        who += " furthest"
    else:
        who += f" {reach}"
    extent = f"{reach} tokens"
    if reach == panel.lengths[-1]:
        extent += ", the longest test"
    sentence = f"{who}: the mean {metric.title} stays {kept} up to {extent}."
    told = {row.note for series in leading for row in series.rows}
    noted = [series for series in panel.series if series.rows[0].note in told]
    return " ".join([sentence, *encoding_notes(noted)])


def _lowest_loss(panel: Panel, score: str) -> str:
    """Reach alone would rank a model that is evenly poor with one that is evenly good."""
    test = panel.tests[0]
    rivals = {series: series.means(score) for series in panel.series if series.variant.test == test}
    length = max((n for means in rivals.values() for n in means), default=0)
    means = {series: own[length] for series, own in rivals.items() if length in own}
    if not means:
        return ""
    lowest = min(means.values())
    best = _named([series for series, mean in means.items() if mean == lowest])
    level = panel.chance_line(score).get(length)
    beside = "" if level is None else f", against {level:.3f} for {panel.chance_name(score)}"
    return f"Lower is better, and at {length} the lowest mean is {lowest:.3f} ({best}){beside}."


def _against_baseline(panel: Panel, score: str, name: str | None) -> str:
    """At the longest length that tells any row from its baseline, since later all may fail."""
    pairs = {series: baseline for series, baseline in panel.pairings(name).items() if baseline}
    for length in reversed(panel.lengths):
        gaps = {series: series.minus(baseline, score, length) for series, baseline in pairs.items()}
        parts = []
        for verdict in ("better", "worse"):
            if found := [series for series, gap in gaps.items() if gap and gap.verdict == verdict]:
                parts.append(f"{verdict.capitalize()} than {name} at {length}: {_named(found)}.")
        if parts:
            return " ".join(parts)
    return f"No row is clearly better or worse than {name}." if pairs else ""


def _named(members: list[Series]) -> str:
    return listed([series.label + unsolved_flag(series) for series in members])


def unsolved_flag(series: Series) -> str:
    return f" {UNSOLVED}" if series.unsolved_seeds else ""


def _test_sizes(panel: Panel, brief: bool) -> list[str]:
    """Of the scores that the table shows. Neighbouring lengths that agree are named together."""
    sizes: dict[int, list[int]] = defaultdict(list)
    for series in panel.series:
        for length, by_seed in series.counted.items():
            sizes[length] += [row.examples for row in by_seed.values()]
    if brief and sizes:
        sizes = {0: [count for counts in sizes.values() for count in counts]}
    spans = {
        length: " to ".join(map(str, sorted({min(counts), max(counts)})))
        for length, counts in sorted(sizes.items())
    }
    parts = [(span, list(lengths)) for span, lengths in groupby(spans, key=spans.__getitem__)]
    if len(parts) < 2:
        return [f"{span} example{'' if span == '1' else 's'} at each length." for span, _ in parts]
    each = "; ".join(f"{span} at {', '.join(map(str, lengths))}" for span, lengths in parts)
    return [f"Examples at each length: {each}."]


def set_up(panels: list[Panel]) -> dict[str, str]:
    """Each setting once: for the whole report, or else for a table, or else for a row."""
    runs = [run for panel in panels for series in panel.series for run in series.runs]
    if not runs:
        return {}
    lines: dict[str, list[str]] = defaultdict(list)
    common = _shared(runs)
    for key in common:
        section, _, name = key.partition(".")
        value = spell(runs[0].settings[key])
        lines[section].append(f"{name}={value}" if name else value)
    tables_of: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for panel in panels:
        shared = _shared([series.run for series in panel.series])
        options = [key for key in panel.run.training if key.startswith("task.")]
        keys = [key for key in [*options, *shared] if key not in ["task.name", *common]]
        lines[panel.title].append(panel.run.spell(keys))
        for series in panel.trainings:
            keys = [key for key in _shared([series.run]) if key not in [*shared, *series.name.keys]]
            tables_of[series.name.text()][series.run.spell(keys)].append(panel.title)
    for label, versions in tables_of.items():
        for text, titles in versions.items():
            lines[f"{label} on {' and '.join(titles)}" if len(versions) > 1 else label].append(text)
    lines["seeds"] = [str(seed) for seed in sorted({run.seed for run in runs})]
    lines["trained with"] = ["; ".join(sorted({run.first.provenance or "" for run in runs} - {""}))]
    return {plain(name): plain(", ".join(parts)) for name, parts in lines.items() if any(parts)}


def _shared(runs: list[Run]) -> list[str]:
    """The keys of the settings that these runs share, and that a label or title does not give."""
    differing = differing_keys([run.settings for run in runs])
    return [
        key
        for key, value in runs[0].settings.items()
        if value is not None
        and key not in [*differing, "encoding"]
        and not is_under(key, _IN_LABELS)
    ]
