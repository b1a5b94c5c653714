"""Measuring why a trained run fails past its training length, in memory linear in length."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from posx.diagnostics import answers, inspection
from posx.diagnostics.answers import NO_SOURCE, Answers, Progress
from posx.diagnostics.probes import Probe, room_past_training, run_probes
from posx.diagnostics.verdict import Verdict, judge
from posx.store.runs import Run
from posx.training.batches import Batch

_TOKENS_PER_LENGTH = 16_384
_SOURCES_PER_EXAMPLE = 128
_SHIFTS = 17


@dataclass(frozen=True)
class AtLength:
    """The model on test examples of one length, with nothing changed."""

    batch: Batch
    answers: Answers
    distances: np.ndarray  # back to the answer, for a sample of scored tokens, if the task says
    marks_at_distance: np.ndarray
    entropy: Tensor  # [layers, H], in nats, at scored tokens

    @property
    def length(self) -> int:
        return self.batch.tokens.shape[1]

    @property
    def positions(self) -> np.ndarray:
        """Of the scored tokens, pooled over examples."""
        return self.length - self.batch.targets.shape[1] + self.answers.scored.nonzero()[1]

    @property
    def marks(self) -> np.ndarray:
        return self.answers.marks[self.answers.scored]


@dataclass(frozen=True)
class Diagnosis:
    ladder: list[AtLength]  # from the training length to the one examined
    shifts: list[int]
    drift: Tensor  # [shifts, layers, H]: the change in the previous token's score, when shifted
    probes: dict[str, Probe]
    verdict: Verdict


@torch.inference_mode()
def diagnose(run: Run, length: int) -> Diagnosis:
    trained = run.config.longest_trained
    rungs = dict.fromkeys(round(trained * (length / trained) ** (rung / 5)) for rung in range(6))
    same = length if run.config.build_task().fixed_targets else None  # examples at every rung
    ladder = [_measure(run, n, max(2, _TOKENS_PER_LENGTH // (same or n))) for n in rungs]
    shifts = answers.spread(np.arange(room_past_training(run, length) + 1), _SHIFTS)
    few = answers.examples(run, trained, 8)
    scores = torch.stack([inspection.neighbour_score(run, answers.moved(few, s)) for s in shifts])
    # A head that can't see the previous token has no score there to drift.
    drift = (scores - scores[0]).masked_fill(scores == scores[0], 0)
    probes = run_probes(run, ladder[-1].batch, ladder[-1].answers, ladder[-1].distances)
    return Diagnosis(ladder, shifts, drift, probes, judge(probes, length, trained))


def _measure(run: Run, length: int, count: int) -> AtLength:
    Progress(f"Scoring at length {length:,}", length)
    batch = answers.examples(run, length, count)
    found, blocks = inspection.observe(run, batch)
    entropy = torch.stack([inspection.entropy_at(run, block, found.scored) for block in blocks])
    sources = answers.sources(run, batch, _SOURCES_PER_EXAMPLE)
    sampled = sources[:, -batch.targets.shape[1] :] != NO_SOURCE
    return AtLength(batch, found, answers.answer_distances(sources), found.marks[sampled], entropy)
