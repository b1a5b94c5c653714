"""Each formula written again as a plain loop over queries and keys."""

import math

import pytest
import torch

import posx
from tests.helpers import close, encoding_of

HEADS, LENGTH, HEAD_WIDTH, WIDTH, LAYER = 4, 21, 4, 16, 1


def sinusoid(position, width=WIDTH):
    waves = [math.sin, math.cos] * width
    return torch.tensor([waves[c](position / 10000 ** (c // 2 * 2 / width)) for c in range(width)])


def plain(encoding, head, i, j, q, k, x):
    return q @ k / 2


def shaw(encoding, head, i, j, q, k, x):
    return q @ (k + encoding.key_table[LAYER, min(i - j, 3)]) / 2


def xl(encoding, head, i, j, q, k, x):
    u, v, w = encoding.u[LAYER, head, 0], encoding.v[LAYER, head, 0], encoding.w[LAYER, head]
    return ((q + u) @ k + (q + v) @ (w @ sinusoid(i - j))) / 2


def hard_alibi(encoding, head, i, j, q, k, x):
    return -math.inf if head < 2 and i - j > head else q @ k / 2


def fire(encoding, head, i, j, q, k, x):
    c, threshold = encoding.log_c[LAYER].exp(), encoding.log_threshold[LAYER].exp()
    share = math.log(1 + c * (i - j)) / math.log(1 + c * max(threshold, i))
    first, _, second = encoding.mlps[LAYER]
    return q @ k / 2 + second.weight[head] @ (first.weight[:, 0] * share + first.bias).relu()


def fox(encoding, head, i, j, q, k, x):
    w, b = encoding.gates[LAYER].weight[head], encoding.gates[LAYER].bias[head]
    return q @ k / 2 + sum(torch.sigmoid(w @ x[t] + b).log() for t in range(j + 1, i + 1))


def scaled_alibi(encoding, head, i, j, q, k, x):
    gain = encoding.log_scale[LAYER, head] * math.log(1 + (i + 1))
    return q @ k / 2 * gain - (i - j) / 4 ** (head + 1)


@pytest.mark.parametrize(
    ("spec", "logit"),
    [
        ("nope", plain),
        ({"name": "shaw", "clip": 3}, shaw),
        ("xl", xl),
        ("hard_alibi", hard_alibi),
        ("fire", fire),
        ("fox", fox),
        ({"name": "alibi", "log_scale": True}, scaled_alibi),
    ],
)
@torch.no_grad()
def test_attention_matches_a_double_loop(spec, logit):
    encoding = encoding_of(spec, WIDTH, HEADS)
    q, k, v = torch.randn(3, HEADS, LENGTH, HEAD_WIDTH)
    x, expected = torch.randn(LENGTH, WIDTH), torch.zeros_like(v)
    for head in range(HEADS):
        for i in range(LENGTH):
            logits = [logit(encoding, head, i, j, q[head, i], k[head, j], x) for j in range(i + 1)]
            for j, weight in enumerate(torch.tensor(logits).softmax(0)):
                extra = encoding.value_table[LAYER, min(i - j, 3)] if logit is shaw else 0
                expected[head, i] += weight * (v[head, j] + extra)
    actual = posx.attend(q[None], k[None], v[None], encoding, LAYER, inputs=x[None], block_size=8)
    close(actual[0], expected)


def test_sinusoidal_matches_the_formula():
    x, positions = torch.randn(2, 4, WIDTH), torch.tensor([0, 1, 77, 65_535])
    expected = x + torch.stack([sinusoid(int(position)) for position in positions])
    close(encoding_of("sinusoidal").embed(x, positions), expected)


def test_learned_adds_the_row_of_each_position():
    learned, x = encoding_of("learned"), torch.randn(2, 3, WIDTH)
    positions = [[0, 5, 31], [2, 3, 4]]
    rows = torch.stack([torch.stack([learned.table[p] for p in example]) for example in positions])
    close(learned.embed(x, torch.tensor(positions)), x + rows)
