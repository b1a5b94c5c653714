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


def kerple(encoding, head, i, j, q, k, x):
    a, b = encoding.log_a[head].exp().item(), encoding.log_b[head].exp().item()
    return q @ k / 2 - a * math.log(1 + b * (i - j))


def windowed(encoding, head, i, j, q, k, x):
    return (
        q @ k / 2 * encoding.log_scale[LAYER, head] * math.log(1 + min(i + 1, 5))
        if i - j < 5
        else -math.inf
    )


def turned(q, k, distance):
    """RoPE's product, from the distance alone."""
    total = 0
    for pair in range(HEAD_WIDTH // 2):
        angle, (a, b), (c, d) = distance / 100**pair, q[2 * pair :][:2], k[2 * pair :][:2]
        total += (a * c + b * d) * math.cos(angle) + (a * d - b * c) * math.sin(angle)
    return total / 2


def mixed(encoding, head, i, j, q, k, x):
    bias = fox(encoding.parts[2], head, i, j, 0 * q, k, x) - (i - j) / 4 ** (head + 1)
    return turned(q, k, i - j) + bias if i - j < 9 else -math.inf


MIXED = [{"name": "rope", "window": 9}, "alibi", "fox", {"name": "t5", "layers": 0, "window": 2}]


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
        ("kerple", kerple),
        ({"name": "nope", "window": 5, "fixed_log_scale": 0.7}, windowed),
        ({"name": "alibi", "layers": [0], "window": 3, "entmax": True}, plain),
        ({"name": "mix", "parts": MIXED}, mixed),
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


@torch.no_grad()
def test_rerope_is_rope_at_a_capped_distance():
    rerope = encoding_of("rope", WIDTH, HEADS, train_length=12).extended("rerope", LENGTH)
    q, k, v = torch.randn(3, HEADS, LENGTH, HEAD_WIDTH)
    actual = posx.attend(q[None, :, 4:], k[None], v[None], rerope, block_size=5)[0]
    for head in range(HEADS):
        for i in range(4, LENGTH):
            logits = [turned(q[head, i], k[head, j], min(i - j, 6)) for j in range(i + 1)]
            close(actual[head, i - 4], torch.tensor(logits).softmax(0) @ v[head, : i + 1])


@torch.no_grad()
def test_stick_breaking_hands_out_what_is_left():
    encoding = encoding_of("stick_breaking", WIDTH, HEADS)
    q, k, v = torch.randn(3, HEADS, LENGTH, HEAD_WIDTH)
    actual = posx.attend(q[None], k[None], v[None], encoding, LAYER, block_size=8)[0]
    for head in range(HEADS):
        for i in range(LENGTH):
            left, out = 1, 0
            for j in reversed(range(i)):
                taken = left * torch.sigmoid(q[head, i] @ k[head, j] / 2)
                left, out = left - taken, out + taken * v[head, j]
            close(actual[head, i], out + left * encoding.remainder[LAYER, head, 0])


@pytest.mark.parametrize(("length", "queries"), [(5, 5), (64, 64), (330, 140)])
@torch.no_grad()
def test_path_reflects_a_query_by_each_token_back_to_the_key(length, queries):
    path, x = encoding_of("path", WIDTH, HEADS), torch.randn(length, WIDTH)
    q, k, v = torch.randn(3, HEADS, length, HEAD_WIDTH)
    projected = (x @ path.down[LAYER] @ path.up[LAYER]).T[None]
    convolved = torch.conv1d(projected, path.taps[LAYER].T[:, None], padding=2, groups=WIDTH)
    w = torch.nn.functional.silu(convolved[0].T[:length]).view(length, HEADS, -1)
    w, b = w / w.norm(dim=-1, keepdim=True), 2 * torch.sigmoid(x @ path.gate[LAYER])
    given = q[None, :, -queries:], k[None], v[None]
    actual = posx.attend(*given, path, LAYER, inputs=x[None], block_size=50)[0]
    for i in range(length - queries, length, 7):
        moved, logits = q[:, i], []
        for j in reversed(range(i + 1)):
            logits.insert(0, (k[:, j] * moved).sum(-1) / 2)
            moved = moved - b[j, :, None] * w[j] * (w[j] * moved).sum(-1, keepdim=True)
        weights = torch.stack(logits, dim=-1).softmax(-1)
        close(actual[:, i - length], (weights[..., None] * v[:, : i + 1]).sum(1), 1e-4)


def test_sinusoidal_matches_the_formula():
    x, positions = torch.randn(2, 4, WIDTH), torch.tensor([0, 1, 77, 65_535])
    expected = x + torch.stack([sinusoid(int(position)) for position in positions])
    close(encoding_of("sinusoidal").embed(x, positions), expected)


def test_learned_adds_the_row_of_each_position():
    learned, x = encoding_of("learned"), torch.randn(2, 3, WIDTH)
    positions = [[0, 5, 31], [2, 3, 4]]
    rows = torch.stack([torch.stack([learned.table[p] for p in example]) for example in positions])
    close(learned.embed(x, torch.tensor(positions)), x + rows)
