"""One set of weights for each run, and one row for each of its variants and lengths."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

from posx.config.identity import PLAIN, Variant
from posx.errors import warn
from posx.reports.data.rows import Row, merit, verdict, with_verdict


def merge(rows: Iterable[Row]) -> list[Row]:
    """Where nothing else decides between two rows, the earlier wins."""
    by_run: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        by_run[row.run_key].append(row)
    started = {run for run, precision in by_run if precision}
    merged = []
    for (run, precision), own in sorted(by_run.items()):
        # A run that one source never started has no precision, and gives way to any that did.
        if precision or run not in started or any(row.has_weights for row in own):
            kept = _best_rows(_one_training(own))
            # Each source judged the run by its own test, and only one of those is kept.
            merged += with_verdict(kept, verdict(kept))
    return merged


def same_weights(one: Row, other: Row) -> bool:
    """Training gives other weights under the same name on another CPU or number of threads."""
    if one.weights and other.weights:
        return one.weights == other.weights
    # Rows of format 1 have no checksum.
    return one.provenance == other.provenance and _same_number(
        one.validation_loss, other.validation_loss
    )


def _same_number(one: float | None, other: float | None) -> bool:
    """Also if either is the other as a spreadsheet rounds it."""
    if one is None or other is None or one == other:
        return one == other
    last_digit = max(int(Decimal(repr(value)).as_tuple().exponent) for value in (one, other))
    # Spreadsheets also cut, without rounding, after 15 digits.
    return abs(one - other) <= max(0.501 * 10.0**last_digit, 1e-14 * abs(one))


def _one_training(rows: list[Row]) -> list[Row]:
    """The rows of one of the trainings that share this name."""
    trainings: list[list[Row]] = []
    for row in rows:
        if row.has_weights or row.status == "diverged":
            found = next((t for t in trainings if _belongs(row, t)), None)
            if found is None:
                trainings.append(found := [])
            found.append(row)
    if len(trainings) < 2:
        return trainings[0] if trainings else rows
    chosen = max(trainings, key=_completeness)
    warn(
        f"{rows[0].run} was trained {len(trainings)} times, to different weights; only the "
        f"scores of one are used ({chosen[0].provenance or 'the first'})"
    )
    return chosen


def _belongs(row: Row, training: list[Row]) -> bool:
    known = next((other for other in training if other.weights), training[0])
    return row.has_weights == known.has_weights and same_weights(row, known)


def _completeness(rows: list[Row]) -> tuple[bool, bool]:
    """Never by score, and a divergence counts as a result: a merge must not pick the luckier."""
    has_result = any(row.was_scored or row.status == "diverged" for row in rows)
    return has_result, not any(row.corrections for row in _best_rows(rows))


def _best_rows(rows: list[Row]) -> list[Row]:
    best: dict[tuple[Variant, int], Row] = {}
    for row in rows:
        held = best.setdefault((row.scored_as, row.length), row)
        if held is row:
            continue
        if merit(row) > merit(held):
            best[row.scored_as, row.length] = row
        elif merit(row) == merit(held) and not all(
            _same_number(getattr(row, key), getattr(held, key)) for key in row.metrics.split()
        ):
            warn(f"{row.run} has other scores in a later source; the first source's are used")
    return sorted(best.values(), key=lambda row: (row.scored_as != PLAIN, row.variant, row.length))
