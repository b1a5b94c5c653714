"""The three kinds of `posx show`. Each writes its figures, and returns what it measured."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from posx.reports.plots import style  # first, since it starts matplotlib

# isort: split
from posx import devices
from posx.config.components import names_an_encoding
from posx.config.evaluation import read_length
from posx.config.load import OverrideSource, read_overrides
from posx.config.parse import Node
from posx.config.run_config import Config
from posx.diagnostics import encoding_plots, run_plots
from posx.diagnostics.claims import require_sound
from posx.diagnostics.diagnosis import diagnose
from posx.diagnostics.encoding_plots import encoding_figure, not_drawn, position_vectors
from posx.diagnostics.measure import attention_maps
from posx.diagnostics.subject import reads_tokens, same_draws
from posx.encodings import ENCODINGS
from posx.encodings.base import hooks_of
from posx.encodings.plan import layer_plans
from posx.encodings.sinusoidal import Sinusoidal
from posx.encodings.waves import frequencies
from posx.errors import InputError
from posx.model.attention.reference import attend_plainly, open_block
from posx.model.build import new_encoding, new_model
from posx.reports.sources import folder_verdict
from posx.reports.text import file_stem
from posx.store.data import check_unchanged
from posx.store.folders import Results
from posx.store.outputs import write
from posx.store.runs import TinyRun, open_run, stored_config
from posx.study import load_parts, override_eval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SENTENCE = "the dog bit a man today"
_SHUFFLED = "today the man bit a dog"
# A mix needs parts, and untrained CoPE is the same as no encoding.
_NOT_SHUFFLED = ("nope", "mix", "cope")


@torch.no_grad()
@style.styled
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
    results = Results(out)
    folder = out / "show"
    results.check_usable()
    if names_an_encoding(subject):
        parts = {"encoding": Node(subject, "posx show")}
        if width:  # with the usual four heads where that leaves each an even width
            parts["model"] = Node.of({"width": width, "heads": 1 if width % 8 else 4}, "--width")
        config = load_parts(parts, overrides)
        tokens = _length(length or "2x", config)
        return show_encoding(config, tokens, _pair(positions), shift, folder)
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
    tokens = _length(length or min(usual, config.longest_input), config)
    override_eval(config, [("eval.lengths", Node(tokens, f"--length {length}"))])  # to check it
    check_unchanged(config, tokens)
    require_sound(config, [config.plain_request(tokens)])
    run = cast(TinyRun, open_run(stored, config, devices.choose_device(device)))
    return show_run(run, folder_verdict(stored), tokens, folder)


def _length(given: int | str, config: Config) -> int:
    length = read_length(given, config.longest_trained)
    if length < 2:
        raise InputError(f"--length {given}: use 2 or more")
    return length


def _pair(positions: Sequence[int | str] | None) -> list[int]:
    if positions is None:
        return []
    words = [str(position) for position in positions]
    if len(words) != 2 or not all(word.isdecimal() and len(word) < 10 for word in words):
        raise InputError(f"--positions {','.join(words)}: give two whole numbers, such as 0,1")
    return [int(word) for word in words]


def show_encoding(
    config: Config, length: int, positions: list[int], shift: int | None, folder: Path
) -> dict[str, Any]:
    encoding = new_encoding(config.encoding, config.sizes, config.seed)
    name = config.encoding.label
    width = config.model.width
    if positions and not encoding_plots.adds_vectors(encoding):
        raise InputError(f"--positions: {name} adds no vector to a position; try sinusoidal")
    if shift is not None and (not isinstance(encoding, Sinusoidal) or width % 2):
        raise InputError("--shift: this is a property of sinusoidal, at an even --width")
    title = f"{name}, width {width}{', before training' if encoding.learned else ''}"
    figures = {name: encoding_figure(encoding, config, title, length)}
    notes = not_drawn(encoding)
    if not (figures[name] or notes):
        notes = [f"{name} changes nothing, so there is no picture. Try `posx show order`."]
    found: dict[str, Any] = {"encoding": name, "notes": notes}
    if positions:
        vectors = position_vectors(encoding, torch.tensor(positions))
        similarity = F.cosine_similarity(vectors[0], vectors[1], dim=0).item()
        found |= {"positions": positions, "vectors": vectors.tolist(), "similarity": similarity}
    if shift is not None:
        matrix = _shift_matrix(width, encoding.options.base, shift)
        before = position_vectors(encoding, torch.arange(length))
        after = position_vectors(encoding, torch.arange(length) + shift)
        error = (before @ matrix.T - after).abs().max().item()
        found |= {"shift": shift, "length": length, "shift_error": error}
        figures[f"{name}-shift-{shift}"] = encoding_plots.shift_figure(matrix, before, after, shift)
    return {**found, "files": _save(figures, folder)}


def _shift_matrix(width: int, base: float, shift: int) -> Tensor:
    """[D, D]: rotates each (sine, cosine) pair by the angle that `shift` steps add."""
    angles = shift * frequencies(width, base, torch.device("cpu")).double()
    rotations = torch.stack([angles.cos(), angles.sin(), -angles.sin(), angles.cos()], dim=1)
    return torch.block_diag(*rotations.view(-1, 2, 2)).float()


def show_order(folder: Path) -> dict[str, Any]:
    """The lecture demonstration: attention sees a set, so position has to be put in."""
    words = _SENTENCE.split()
    order = [words.index(word) for word in _SHUFFLED.split()]
    outputs = {"no encoding, no mask": _shuffle("nope", order, causal=False)}
    for name in ENCODINGS:
        if name not in _NOT_SHUFFLED:
            how = "recurrent" if "advance_state" in hooks_of(ENCODINGS[name]) else "no mask"
            outputs[f"{name}, {how}"] = _shuffle(name, order, causal=False)
    outputs["no encoding, causal mask"] = _shuffle("nope", order, causal=True)
    cases = list(outputs)
    drawn = {case: outputs[case] for case in (cases[0], cases[1], cases[-1])}
    return {
        "sentence": _SENTENCE,
        "shuffled": _SHUFFLED,
        "changes": {case: (a - b).abs().max().item() for case, (a, b) in outputs.items()},
        "files": _save({"order": encoding_plots.order_figure(drawn, words, order)}, folder),
    }


@same_draws()
def _shuffle(name: str, order: list[int], causal: bool) -> tuple[Tensor, Tensor]:
    """Each word's output [T, D] from one layer, in the sentence and in this other order."""
    model = new_model(load_parts({"encoding": Node(name, "")}))
    plan = layer_plans(model.encoding)[0]
    vectors = torch.randn(1, len(order), model.encoding.sizes.width)
    no_separators = torch.full((1, len(order)), model.embedding.num_embeddings - 1)

    def outputs(x: Tensor) -> Tensor:
        x = model.encoding.embed(x, torch.arange(len(order)))
        q, k, v, inputs = model.layers[0].project(x, model.encoding)
        q = 6 * q  # untrained attention is so even that all words' outputs would look alike
        block = open_block(q, k, plan, inputs=inputs, v=v, tokens=no_separators)
        return attend_plainly(block, v, plan, causal)[0].transpose(0, 1).flatten(1)

    return outputs(vectors), outputs(vectors[:, order])[torch.tensor(order).argsort()]


def show_run(run: TinyRun, solved: bool | None, length: int, folder: Path) -> dict[str, Any]:
    config = run.config
    trained = config.longest_trained
    title = f"{config.label or config.encoding.label} on {config.task.label}, seed {config.seed}"
    found = diagnose(run, length, solved)
    maps = {size: attention_maps(run, size) for size in (trained, length)}
    encoding = run.model.encoding.cpu()
    notes = not_drawn(encoding)
    if reads_tokens(encoding, config.build_task()):
        notes.append("It takes positions from the tokens, and no probe can move those.")
    figures = {
        f"diagnosis-{length}": run_plots.diagnosis_figure(found, title),
        f"attention-{length}": run_plots.attention_figure(maps, title, trained),
        f"encoding-{length}": encoding_figure(encoding, config, f"{title}, trained", length),
    }
    measured = [at for at in found.lengths if at.answers.finite and at.entropy]
    return {
        "run": run.name,
        "train_length": trained,
        "length": length,
        "metric": found.lengths[0].answers.metric.key,
        "probes": {name: probe.score for name, probe in found.probes.items()},
        "not_applicable": {name: p.why_not for name, p in found.probes.items() if p.why_not},
        "verdict": found.verdict,
        "cause": found.cause,
        "entropy": {at.length: torch.cat([*at.entropy.values()]).mean().item() for at in measured},
        "notes": notes,
        "files": _save(figures, folder / file_stem(run.name)),
    }


def _save(figures: dict[str, "Figure | None"], folder: Path) -> list[str]:
    contents = {
        f"{file_stem(name)}.{kind}": content
        for name, figure in figures.items()
        if figure
        for kind, content in style.export(figure).items()
    }
    paths = write(folder, contents) if contents else []
    return [str(path) for path in paths if path.suffix == ".png"]
