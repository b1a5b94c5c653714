"""The three kinds of `posx show`. Each writes its figures, and returns what it measured."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F

from posx.reports.plots import style  # first, since it starts matplotlib

# isort: split
from posx import devices
from posx.config.components import names_an_encoding
from posx.config.load import OverrideSource, load_parts, override_eval, read_length, read_overrides
from posx.config.parse import Node
from posx.config.resolve import Config, check_unchanged
from posx.diagnostics import order
from posx.diagnostics.failure import answers, diagnosis, plots
from posx.diagnostics.plots import (
    adds_vectors,
    encoding_figure,
    not_drawn,
    position_vectors,
    shift_figure,
    shift_matrix,
)
from posx.diagnostics.random_inputs import reads_tokens
from posx.encodings import ENCODINGS
from posx.encodings.positions import longest_input
from posx.encodings.sinusoidal import Sinusoidal
from posx.errors import InputError
from posx.model.build import new_encoding, new_model
from posx.reports.data.sources import folder_verdict
from posx.reports.text import file_stem
from posx.store.folders import Results
from posx.store.runs import TinyRun, open_run, stored_config
from posx.tasks.base import UNSCORED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A mix needs parts, and untrained CoPE is the same as no encoding.
_NOT_SHUFFLED = ("nope", "mix", "cope")
_EXAMPLE_TOKENS = 64
_EXAMPLES_SEARCHED = 8


def show(
    subject: str,
    out: Path,
    *,
    length: int | str | None,
    width: int | None,
    positions: Sequence[int | str] | None,
    shift: int | None,
    overrides: OverrideSource,
    device: str,
    trust_code: bool,
) -> dict[str, Any]:
    """`subject` is an encoding, a run, or the word `order`."""
    results, folder = Results(out), out / "show"
    results.check_usable()
    if names_an_encoding(subject):
        parts = {"encoding": Node(subject, "posx show")}
        if width:  # with the usual four heads where that leaves each an even width
            parts["model"] = Node.of({"width": width, "heads": 1 if width % 8 else 4}, "--width")
        config = load_parts(parts, overrides)
        return show_encoding(
            config, _length(length or "2x", config), _pair(positions), shift, folder
        )
    changes = read_overrides(overrides)  # of which a run takes only where its data now is
    if width or positions or shift is not None or any(key != "task.path" for key, _ in changes):
        raise InputError(
            f"--width, --positions, --shift and --set are for encodings, not {subject}"
        )
    if subject == "order":
        return show_order(folder)
    stored = results.find(subject, also=[*ENCODINGS, "order"])
    as_trained = stored_config(stored, trust_code)
    if as_trained.pretrained:
        raise InputError(
            f"posx show looks inside posx's own models, and {as_trained.encoding_label} is "
            "pretrained; for where it fails, use `posx eval --find-break`"
        )
    config = override_eval(as_trained, changes)
    if config.eval.task != as_trained.eval.task:
        raise InputError("--set task.path: posx show needs the data that the run was trained on")
    usual = min(8 * config.longest_trained, config.build_task().max_length)
    tokens = _length(length or min(usual, longest_input(config.encoding.options)), config)
    override_eval(config, [("eval.lengths", Node(tokens, f"--length {length}"))])  # to check it
    check_unchanged(config, tokens)
    run = cast(TinyRun, open_run(stored, config, devices.choose_device(device)))
    return show_run(run, folder_verdict(stored), tokens, folder)


def _length(given: int | str, config: Config) -> int:
    if (length := read_length(given, config.longest_trained)) < 2:
        raise InputError(f"--length {given}: use 2 or more")
    return length


def _pair(positions: Sequence[int | str] | None) -> list[int]:
    if positions is None:
        return []
    words = [str(position) for position in positions]
    if len(words) != 2 or not all(word.isdecimal() and len(word) < 10 for word in words):
        raise InputError(f"--positions {','.join(words)}: give two whole numbers, such as 0,1")
    return [int(word) for word in words]


@style.styled
def show_encoding(
    config: Config, length: int, positions: list[int], shift: int | None, folder: Path
) -> dict[str, Any]:
    encoding, name = new_encoding(config.encoding, config.sizes, config.seed), config.encoding.label
    width = config.model.width
    if positions and not adds_vectors(encoding):
        raise InputError(f"--positions: {name} adds no vector to a position; try sinusoidal")
    if shift is not None and (not isinstance(encoding, Sinusoidal) or width % 2):
        raise InputError("--shift: this is a property of sinusoidal, at an even --width")
    title = f"{name}, width {width}{', before training' if encoding.learned else ''}"
    drawn = {name: encoding_figure(encoding, config, title, length, config.sizes.max_distance)}
    notes = not_drawn(encoding)
    if not (drawn[name] or notes):
        notes = [f"{name} changes nothing, so there is no picture. Try `posx show order`."]
    found: dict[str, Any] = {"encoding": name, "notes": notes}
    if positions:
        vectors = position_vectors(encoding, torch.tensor(positions))
        similarity = F.cosine_similarity(vectors[0], vectors[1], dim=0).item()
        found |= {"positions": positions, "vectors": vectors.tolist(), "similarity": similarity}
    if shift is not None:
        matrix, starts = shift_matrix(width, encoding.options.base, shift), torch.arange(length)
        before, after = (position_vectors(encoding, starts + step) for step in (0, shift))
        error = (before @ matrix.T - after).abs().max().item()
        found |= {"shift": shift, "length": length, "shift_error": error}
        drawn[f"{name}-shift-{shift}"] = shift_figure(matrix, before, after, shift)
    return {**found, "files": _save(drawn, folder)}


@style.styled
def show_order(folder: Path) -> dict[str, Any]:
    cases = {"no encoding, no mask": ("nope", False)}
    for name, kind in ENCODINGS.items():
        if name not in _NOT_SHUFFLED:
            how = "recurrent" if kind.has_hook("replace_attention") else "no mask"
            cases[f"{name}, {how}"] = name, False
    cases |= {"no encoding, causal mask": ("nope", True)}
    trials = [
        order.shuffle_trial(title, new_model(load_parts({"encoding": Node(name, "")})), causal)
        for title, (name, causal) in cases.items()
    ]
    return {
        "sentence": order.SENTENCE,
        "shuffled": order.SHUFFLED,
        "changes": {trial.title: trial.change for trial in trials},
        "files": _save({"order": order.order_figure([*trials[:2], trials[-1]])}, folder),
    }


@style.styled
def show_run(run: TinyRun, solved: bool | None, length: int, folder: Path) -> dict[str, Any]:
    config, trained = run.config, run.config.longest_trained
    title = f"{config.label or config.encoding.label} on {config.task.label}, seed {config.seed}"
    found, met = diagnosis.diagnose(run, length, solved), diagnosis.met_in_training(run)
    maps = {size: diagnosis.attention_maps(run, size) for size in (trained, length)}
    example, encoding = _example(run, length), run.model.encoding.cpu()
    notes = not_drawn(encoding)
    if reads_tokens(encoding, config.build_task()):
        notes.append("It takes positions from the tokens, and no probe can move those.")
    drawn = {
        f"diagnosis-{length}": plots.diagnosis_figure(found, met, title),
        f"attention-{length}": plots.attention_figure(maps, title, trained),
        f"encoding-{length}": encoding_figure(
            encoding, config, f"{title}, trained", length, met.distance
        ),
    }
    measured = [rung for rung in found.ladder if rung.answers.finite and encoding.attends]
    return {
        "run": run.name,
        "train_length": trained,
        "length": length,
        "metric": answers.metric_of(run).key,
        "probes": {name: probe.score for name, probe in found.probes.items()},
        "not_applicable": {name: p.why_not for name, p in found.probes.items() if p.why_not},
        "verdict": found.verdict.text,
        "cause": found.verdict.kind,
        "entropy": {r.length: r.entropy.nanmean().item() for r in measured},
        "drift": None
        if found.drift is None
        else found.drift.nan_to_num(0, 0, 0).abs().max().item(),
        "notes": notes,
        "example": example,
        "files": _save(drawn, folder / file_stem(run.name)),
    }


def _example(run: TinyRun, length: int) -> dict[str, Any]:
    """The first example that has an error, from a little before that error."""
    task = run.config.build_task()
    for index in range(_EXAMPLES_SEARCHED):
        batch = answers.examples(run, length, 1, first=index)
        given = answers.answer(run, batch).tokens[0].tolist()
        pairs = zip(batch.targets[0].tolist(), given, strict=True)
        scored = [
            {"position": position, "expected": task.token_name(target), "got": task.token_name(got)}
            for position, (target, got) in enumerate(pairs, length - batch.targets.shape[1])
            if target != UNSCORED
        ]
        if wrong := [i for i, token in enumerate(scored) if token["expected"] != token["got"]]:
            break
    start = max(0, wrong[0] - 8) if wrong else 0
    shown = scored[start : start + _EXAMPLE_TOKENS]
    return {"index": index, "scored": len(scored), "errors": len(wrong), "tokens": shown}


def _save(drawn: dict[str, "Figure | None"], folder: Path) -> list[str]:
    stems = {folder / file_stem(name): figure for name, figure in drawn.items() if figure}
    for stem, figure in stems.items():
        style.save(figure, stem)
    return [f"{stem}.png" for stem in stems]
