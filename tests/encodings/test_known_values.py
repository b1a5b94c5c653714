"""Faults that other libraries have shipped, each with the value worked out from the formula."""

import math

import pytest
import torch

import posx
from posx.encodings.t5 import bucket
from posx.model.attention.reference import logits_of, open_block
from tests.helpers import close, encoding_of


def rotate(encoding, vector, position, dtype=torch.float32):
    x = torch.tensor(vector, dtype=dtype).view(1, 1, 1, -1)
    return open_block(x, x, encoding.plans[0], positions=torch.tensor([position])).q.flatten()


def vector_at(encoding, position, dtype=torch.float32):
    x = torch.zeros(1, 1, encoding.sizes.width, dtype=dtype)
    return encoding.embed(x, torch.tensor([position])).flatten()


@pytest.mark.parametrize(
    ("position", "cosine", "sine"), [(256, -0.039791, -0.999208), (257, 0.819306, -0.573357)]
)
def test_half_precision_does_not_round_positions(position, cosine, sine):
    rope, waves = (encoding_of(name, width=2, heads=1) for name in ("rope", "sinusoidal"))
    with torch.autocast("cpu", torch.bfloat16):
        close(rotate(rope, [1, 0], position), [cosine, sine], 1e-2)
        close(vector_at(waves, position), [sine, cosine], 1e-2)
    close(rotate(rope.bfloat16(), [1, 0], position, torch.bfloat16), [cosine, sine], 1e-2)
    close(vector_at(waves.bfloat16(), position, torch.bfloat16), [sine, cosine], 1e-2)


def test_angles_stay_exact_at_far_positions():
    close(rotate(encoding_of("rope", width=2, heads=1), [1, 0], 2049), [0.776572, 0.630028])
    far = rotate(encoding_of("rope", width=4, heads=1), [0, 0, 1, 0], 1_000_003)
    close(far[2:], [math.cos(10_000.03), math.sin(10_000.03)])


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("interleaved", [-1.142640, 1.922076, 2.959851, 4.029800]),
        ("half", [-1.984111, 1.959901, 2.462378, 4.019800]),
    ],
)
def test_rope_layouts(layout, expected):
    rope = encoding_of({"name": "rope", "layout": layout}, width=4, heads=1)
    close(rotate(rope, [1, 2, 3, 4], 1), expected)


def test_rope_caches_neither_offset_nor_base():
    rope = encoding_of("rope", width=4, heads=1)
    other = encoding_of({"name": "rope", "base": 100}, width=4, heads=1)
    close(rotate(rope, [1, 0, 1, 0], 0), [1, 0, 1, 0])
    close(rotate(rope, [1, 0, 1, 0], 5), [0.283662, -0.958924, math.cos(0.05), math.sin(0.05)])
    close(rotate(other, [1, 0, 1, 0], 5), [0.283662, -0.958924, math.cos(0.5), math.sin(0.5)])


def test_a_long_input_leaves_later_short_ones_alone():
    ntk = encoding_of("rope", train_length=8).extended("ntk", 32)
    short, long = torch.randn(3, 1, 2, 8, 8), torch.randn(3, 1, 2, 32, 8)
    first = posx.attend(*short, ntk)
    posx.attend(*long, ntk)
    assert torch.equal(posx.attend(*short, ntk), first)


def test_yarn_scales_logits_once_and_ramps_frequencies():
    rope = encoding_of("rope", width=16, heads=1, train_length=64)
    x, cpu = torch.randn(1, 1, 5, 16), torch.device("cpu")
    plain, yarn, unstretched = (
        logits_of(open_block(x, x, encoding.plans[0]), encoding.plans[0])[0, 0]
        for encoding in (rope, rope.extended("yarn", 256), rope.extended("yarn", 64))
    )
    close(yarn.diagonal() / plain.diagonal(), [1.296477] * 5)
    close(unstretched, plain)
    ratios = rope.extended("yarn", 256).rates_and_gain(cpu)[0] / rope.rates_and_gain(cpu)[0]
    close(ratios, [1, 0.75, 0.5, 0.25, 0.25, 0.25, 0.25, 0.25])


def test_alibi_scales_its_slopes():
    slopes = encoding_of({"name": "alibi", "slope_scale": 4}).slopes(torch.device("cpu"))
    close(slopes, [4 / 16, 4 / 256])


def test_alibi_slopes_where_heads_is_no_power_of_two():
    slopes = encoding_of("alibi", width=12, heads=6).slopes(torch.device("cpu"))
    close(slopes, [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8])


def test_alibi_bias_is_unscaled_and_favours_near_keys():
    zeros, one_hot = torch.zeros(1, 8, 3, 3), torch.eye(3).expand(1, 8, 3, 3)
    out = posx.attend(zeros, zeros, one_hot, encoding_of("alibi", width=24, heads=8))
    close(out[0, 0, 2], [0.186324, 0.307196, 0.506480])


def test_alibi_subtracts_integers_first():
    alibi = encoding_of("alibi", width=16, heads=8).bfloat16()
    x = torch.zeros(1, 8, 1024, 2, dtype=torch.bfloat16)
    close(
        alibi.score(open_block(x[:, :, -1:], x, alibi.plans[0]))[0, 0, 0, -4:], [-1.5, -1, -0.5, 0]
    )


def test_t5_buckets():
    distances = [0, 1, 15, 16, 19, 32, 64, 112, 113, 10000]
    assert [bucket(r, 32, 128) for r in distances] == [0, 1, 15, 16, 17, 21, 26, 30, 31, 31]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["t5", "shaw", "fire"])
@pytest.mark.parametrize("length", [4, 5, 32, 64, 1000])
def test_derived_defaults_are_reached_in_training(name, length):
    options = encoding_of(name, train_length=length).options.model_dump()
    assert all(options.get(key, 0) < length for key in ("max_distance", "clip", "threshold"))


def test_shaw_clips_distances_and_adds_values():
    shaw = encoding_of({"name": "shaw", "clip": 2}, width=1, heads=1, layers=1)
    shaw.key_table.data = torch.tensor([0.0, 1, 2]).view(1, 3, 1)
    shaw.value_table.data = torch.tensor([30.0, 20, 10]).view(1, 3, 1)
    zeros = torch.zeros(1, 1, 5, 1)
    close(shaw.score(open_block(zeros + 1, zeros, shaw.plans[0]))[0, 0, 4], [2, 2, 2, 1, 0])
    close(posx.attend(zeros, zeros, zeros, shaw)[0, 0, 4], [16])


def test_odd_widths():
    expected = [0.841471, 0.540302, 0.025116, 0.999685, 0.000631]
    close(vector_at(encoding_of("sinusoidal", width=5, heads=1), 1), expected)
    with pytest.raises(posx.PosxError, match="rotates pairs"):
        encoding_of("rope", width=10, heads=2)


def test_binary_adds_the_bits():
    close(vector_at(encoding_of("binary", width=70, heads=1), 13), [1, 0, 1, 1] + [0] * 66)


def test_learned_rows_past_the_table_are_seeded_like_the_first_and_not_trained():
    small = encoding_of("learned", width=64, train_length=32, randomised=False)
    large = encoding_of("learned", width=64, train_length=500, randomised=False)
    rows = small.embed(torch.zeros(1, 500, 64), torch.arange(500))[0]
    assert torch.equal(rows, large.table)
    assert torch.equal(small.embed(torch.zeros(1, 33, 64), torch.arange(33))[0], rows[:33])
    assert sum(p.numel() for p in small.parameters()) == 32 * 64
    unit = rows.detach() / small.options.init_std
    assert abs(unit.mean()) < 0.03 and abs(unit.std() - 1) < 0.03
    assert (unit.corrcoef() - torch.eye(500)).abs().max() < 0.7


def test_learned_extensions():
    learned = encoding_of("learned", width=2, heads=1, train_length=4)
    learned.table.data = torch.tensor([[0.0, 0], [1, 10], [2, 40], [3, 90]])
    x, positions = torch.zeros(1, 7, 2), torch.arange(7)
    clamped, stretched = (learned.extended(how, 7) for how in ("clamp", "interpolate"))
    close(clamped.embed(x, positions)[0, :, 1], [0, 10, 40, 90, 90, 90, 90])
    close(stretched.embed(x, positions)[0, :, 1], [0, 5, 10, 25, 40, 65, 90])
    close(learned.extended("interpolate", 4).embed(x[:, :4], positions[:4])[0], learned.table)
    assert type(learned) is posx.Learned


def test_fox_keeps_its_precision_at_32768_tokens():
    fox, length = encoding_of("fox"), 32_768
    inputs, k = torch.randn(1, length, 16), torch.zeros(1, 2, length, 8)
    bias = fox.score(open_block(k[:, :, -1:], k, fox.plans[0], inputs=inputs))[0, :, 0, -3]
    close(bias, torch.sigmoid(fox.gates[0](inputs[0, -2:])).log().sum(0))
