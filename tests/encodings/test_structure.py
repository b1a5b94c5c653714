"""Positions that follow separators, against their definitions written as plain loops."""

import math

import pytest
import torch

import posx
from posx.encodings.base import Sizes
from posx.encodings.coupled import Coupled
from posx.encodings.plan import layer_plans
from posx.encodings.positions import coordinates
from posx.encodings.rope_2d import RoPE2D
from posx.errors import InputError
from posx.model.attention.reference import open_block
from posx.model.build import new_model
from posx.study import load_study
from posx.training.batches import VALIDATION, held_out_batch
from tests.helpers import close, tiny
from tests.training.test_stack import assert_stacked_matches_alone

HEADS, HEAD_WIDTH, LAYER, SEPARATORS = 2, 8, 1, (1, 2)
# Long segments; short, empty and uneven ones with no separator first; and none at all.
TOKENS = torch.tensor(
    [
        [int(digit) for digit in row]
        for row in ("15555555525555555525555555", "55252255552555555555121552", "5" * 26)
    ]
)


def places(tokens, separators=SEPARATORS):
    found, column, segment, previous = [], -1, 0, 0
    for token in tokens:
        if token in separators and found:
            column, segment, previous = 0, segment + 1, column
        else:
            column += 1
        found.append((column, segment, previous))
    return found


def built(kind, **options):
    sizes = Sizes(HEADS * HEAD_WIDTH, HEADS, 2, 32, 31, 31, SEPARATORS)
    encoding = kind(kind.Options(**options), sizes)
    for parameter in encoding.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return encoding


def random_heads(tokens=TOKENS):
    return torch.randn(3, len(tokens), HEADS, tokens.shape[1], HEAD_WIDTH)


def coupled_bias(encoding, tokens):
    """[H, T, T]"""
    radius, band = encoding.options.radius, encoding.options.band
    tables, where = (encoding.aligned[LAYER], encoding.mirrored[LAYER]), places(tokens)
    bias = torch.full((HEADS, len(tokens), len(tokens)), -math.inf)
    for i, (c_i, s_i, n_i) in enumerate(where):
        for j, (c_j, s_j, _) in enumerate(where[: i + 1]):
            offsets = c_j - c_i, c_j - (n_i - c_i)
            if band and (s_i - s_j > 2 or min(map(abs, offsets)) > radius):
                continue
            total = sum(
                table[:, min(s_i - s_j, 2), offset + radius if abs(offset) <= radius else -1]
                for table, offset in zip(tables, offsets, strict=True)
            )
            bias[:, i, j] = 8 * total * (1 if band else math.log(i + 2) / 3)
    return bias


def test_coordinates_of_a_sum():
    column, segment, previous = coordinates(torch.tensor([[1, 7, 5, 3, 6, 2, 4]]), (1, 2, 3))
    assert column.tolist() == [[0, 1, 2, 0, 1, 0, 1]]
    assert segment.tolist() == [[0, 0, 0, 1, 1, 2, 2]]
    assert previous.tolist() == [[0, 0, 0, 2, 2, 1, 1]]


@pytest.mark.parametrize("separators", [SEPARATORS, (), (5,)])
def test_coordinates_match_a_loop_also_in_a_stack(separators):
    expected = torch.tensor([places(row, separators) for row in TOKENS.tolist()])
    assert torch.equal(torch.stack(coordinates(TOKENS, separators), -1), expected)
    stacked = torch.func.vmap(lambda tokens: coordinates(tokens, separators))(TOKENS[:, None])
    assert torch.equal(torch.stack(stacked, -1)[:, 0], expected)


@pytest.mark.parametrize("options", [{}, {"band": False}, {"radius": 0}, {"radius": 3}], ids=str)
@torch.no_grad()
def test_coupled_matches_a_loop(options):
    encoding, (q, k, v) = built(Coupled, **options), random_heads()
    bias = torch.stack([coupled_bias(encoding, row) for row in TOKENS.tolist()])
    expected = (q @ k.mT / math.sqrt(HEAD_WIDTH) + bias).softmax(-1) @ v
    close(posx.attend(q, k, v, encoding, LAYER, tokens=TOKENS), expected)
    last = posx.attend(q[:, :, -7:], k, v, encoding, LAYER, tokens=TOKENS, block_size=3)
    close(last, expected[:, :, -7:])


@torch.no_grad()
def test_a_long_input_never_asks_for_the_dense_bias(monkeypatch):
    tokens = torch.tensor([[1, *[5] * 50, 2, *[5] * 45, 2, *[5] * 60, 2, 5, 2, 5]])
    encoding, (q, k, v) = built(Coupled), random_heads(tokens)
    bias = coupled_bias(encoding, tokens[0].tolist())
    monkeypatch.setattr(Coupled, "score", lambda *_: pytest.fail("quadratic"))
    expected = (q @ k.mT / math.sqrt(HEAD_WIDTH) + bias).softmax(-1) @ v
    close(posx.attend(q, k, v, encoding, LAYER, tokens=tokens), expected)


@pytest.mark.parametrize("radius", [0, 2, 5])
@pytest.mark.parametrize("share", [0.01, 0.1, 0.5])  # of separators among the tokens
def test_sparse_score_names_each_visible_key_once_with_its_bias(radius, share):
    tokens = torch.where(torch.rand(4, 90) < share, 2, 5)
    encoding, (q, k, _) = built(Coupled, radius=radius), random_heads(tokens)
    block = open_block(q[:, :, 10:], k, layer_plans(encoding)[LAYER], tokens=tokens)
    keys, bias = encoding.sparse_score(block)
    assert keys.shape[-1] == 6 * (2 * radius + 1)
    # Weights add up, so a key that is named twice shows.
    named = torch.zeros(4, HEADS, 80, 90).scatter_add(3, keys[:, None].expand_as(bias), bias.exp())
    defined = encoding.score(block).exp().tril(10)
    close(named, defined)
    for table in encoding.parameters():
        sparse, dense = (
            torch.autograd.grad(x.sum(), table, retain_graph=True)[0] for x in (named, defined)
        )
        close(sparse, dense, 1e-3)


@pytest.mark.parametrize("base", [100, 7])
def test_rope_2d_matches_a_loop(base):
    encoding, (q, k, v) = built(RoPE2D, base=base), random_heads()
    rotations = torch.zeros(*TOKENS.shape, HEAD_WIDTH, HEAD_WIDTH)
    for example, tokens in enumerate(TOKENS.tolist()):
        for i, (column, segment, _) in enumerate(places(tokens)):
            slow = base**-0.5
            for pair, angle in enumerate([column, column * slow, segment, segment * slow]):
                cos, sin = math.cos(angle), math.sin(angle)
                rotations[example, i, pair::4, pair::4] = torch.tensor([[cos, -sin], [sin, cos]])
    rotated = (torch.einsum("btij,bhtj->bhti", rotations, x) for x in (q, k))
    expected = torch.nn.functional.scaled_dot_product_attention(*rotated, v, is_causal=True)
    close(posx.attend(q, k, v, encoding, tokens=TOKENS), expected)
    close(posx.attend(q[:, :, -7:], k, v, encoding, tokens=TOKENS), expected[:, :, -7:])


@pytest.mark.parametrize(
    "changes",
    [
        {"task": "addition"},
        {"task": "mqar", "model.sink": True},
        {"encoding": {"name": "coupled", "window": 90, "log_scale": True}},
        {"encoding": {"name": "mix", "parts": ["rope_2d", "coupled"]}},
        {"encoding": {"name": "mix", "parts": ["alibi", "coupled"]}},
    ],
    ids=str,
)
@torch.no_grad()
def test_a_model_gives_the_same_on_named_keys_on_all_keys_and_from_a_cache(changes, monkeypatch):
    (config,) = load_study(tiny(recipe=2, encoding="coupled"), changes).cells
    model, cache = new_model(config).eval(), posx.Cache()
    for parameter in model.encoding.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    tokens = held_out_batch(config, config.build_task(), 150, VALIDATION, 2).tokens
    whole = model(tokens)
    decoded = [model(part, cache=cache) for part in tokens.split([70, 1, 74, 1, 4], dim=1)]
    monkeypatch.setattr(Coupled, "sparse_score", lambda *_: None)
    dense = model(tokens)
    close(whole, dense, 1e-4)
    close(torch.cat(decoded, dim=1), dense, 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")  # vmap warns when it falls back to a loop
def test_a_stack_trains_on_named_keys_as_each_run_does_alone():
    long = {"train.length": 140, "train.min_length": 135, "train.start_length": 135}
    assert_stacked_matches_alone({"encoding": "coupled", "eval.lengths": [140], **long})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoding": {"name": "coupled", "randomized": 99}}, "reads no position ids"),
        ({"encoding": {"name": "rope_2d", "random_offset": 99}}, "changes nothing"),
        ({"encoding": "coupled", "task": "flipflop"}, "coupled is given no separators"),
        ({"encoding": "rope_2d", "task": "flipflop"}, "rope_2d is given no separators"),
        ({"encoding": "rope_2d", "model.width": 12}, "a multiple of 4"),
    ],
)
def test_what_could_not_apply_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        load_study(tiny(recipe=2), changes)
