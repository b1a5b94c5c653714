import pytest
import torch

from posx.config.methods import method_named
from posx.config.plugins import Plugin
from posx.errors import InputError
from posx.model.pretrained.files import describe
from posx.model.pretrained.methods import UnderMethod
from posx.model.pretrained.model import PretrainedModel
from posx.tasks.text import Text
from tests.helpers import close, documented
from tests.pretrained.conftest import LENGTH, ROPE_FAMILIES

pytestmark = pytest.mark.slow
LONG = 4 * LENGTH
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": LENGTH}


def opened(folder, dtype=torch.float32):
    return PretrainedModel(describe(folder), Text(Text.Options()), dtype)


def under(model, method, length=LONG, trained=LENGTH):
    chosen = method_named(method) if isinstance(method, str) else method_named("mine", method)
    return UnderMethod(model, chosen, length, trained)


def scaled(**rope):
    return {"rope_parameters": {"rope_theta": 10000.0, **rope}}


def plug_in(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    return Plugin.read(tmp_path / "mine.py")


@pytest.fixture
def tokens():
    with torch.no_grad():
        yield torch.randint(600, (2, LONG))


@pytest.mark.parametrize("family", [*ROPE_FAMILIES, "falcon", "stablelm"])
@pytest.mark.parametrize("rope", [{"rope_type": "linear", "factor": 4.0}, YARN])
def test_linear_and_yarn_match_those_of_transformers(saved, tokens, family, rope):
    model, theirs = opened(saved(family)), opened(saved(family, "scaled", **scaled(**rope)))
    plain, ours = model(tokens, last=9), under(model, rope["rope_type"])(tokens, last=9)
    close(ours, theirs(tokens, last=9), 1e-3)
    assert (ours - plain).abs().max() > 0.1
    assert torch.equal(model(tokens, last=9), plain)


@pytest.mark.parametrize(
    ("method", "rope"),
    [
        ("dynamic(factor=3)", {"rope_type": "dynamic", "factor": 3.0}),
        ("llama3(factor=4)", {**LLAMA_3, "original_max_position_embeddings": LENGTH}),
        ("yarn(factor=8)", {**YARN, "factor": 8.0}),
    ],
)
@pytest.mark.parametrize("length", [LONG, LENGTH // 2])
def test_scalings_match_transformers_on_long_and_short_inputs(saved, tokens, method, rope, length):
    model, theirs = opened(saved("qwen3")), opened(saved("qwen3", "scaled", **scaled(**rope)))
    tokens = tokens[:, :length]
    close(under(model, method, length)(tokens), theirs(tokens), 1e-3)


@pytest.mark.parametrize(
    ("own", "trained"),
    [
        (YARN, LENGTH),
        (YARN, LONG),
        ({"rope_type": "linear", "factor": 2.0}, LENGTH),
        ({"rope_type": "dynamic", "factor": 2.0}, LENGTH),
    ],
)
def test_a_scaling_replaces_one_that_was_added_to_the_config(saved, tokens, own, trained):
    model = opened(saved(max_position_embeddings=trained, **scaled(**own)))
    theirs = opened(saved(name="theirs", **scaled(**YARN)))
    plain = model(tokens[:, :100])
    close(under(model, "yarn", trained=trained)(tokens), theirs(tokens), 1e-3)
    model(tokens)
    assert torch.equal(model(tokens[:, :100]), plain)  # whatever came before


def test_yarn_keeps_every_slow_pair_of_llama_3_1_within_its_trained_angle(saved):
    rope = {**LLAMA_3, "factor": 8.0, "original_max_position_embeddings": 8192, "rope_theta": 5e5}
    sizes = {"head_dim": 128, "max_position_embeddings": 2**17}
    model = opened(saved(rope_parameters=rope, **sizes))
    trained = model.network.model.rotary_emb.inv_freq.double() * 2**17
    rates, _ = under(model, "yarn", 2**19, 2**17).encoding.rates_and_gain(torch.device("cpu"))
    reached = rates * 2**19 / trained
    assert (trained[40:] < 2 * torch.pi).all()
    close(reached[40:], torch.ones(24).double(), 1e-5)
    assert reached[trained > 64 * torch.pi].min() > 3.999


def test_ntk_is_a_larger_base_and_window_is_a_sliding_window(saved, tokens):
    model = opened(saved("mistral", sliding_window=None))
    base = scaled(rope_type="default", rope_theta=10000 * 4 ** (8 / 6))
    rebased = opened(saved("mistral", "ntk", sliding_window=None, **base))
    sliding = opened(saved("mistral", "window", sliding_window=LENGTH))
    close(under(model, "ntk")(tokens), rebased(tokens), 1e-3)
    close(under(model, "window")(tokens), sliding(tokens), 1e-3)


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, LLAMA_3, YARN])
@pytest.mark.parametrize("method", ["rerope", "jet_long(near=1)", "grouped.py"])
def test_methods_that_move_positions_match_transformers_at_those_positions(
    saved, tokens, tmp_path, method, rope
):
    """With one layer, the last token's logits follow from its own distance to each key."""
    model, order = opened(saved(num_hidden_layers=1, **scaled(**rope))), torch.arange(LONG + 1)
    positions = order.clamp(min=LONG - LENGTH // 2) if method == "rerope" else order // 4
    if method == "grouped.py":
        method = plug_in(tmp_path, documented("plugins.md", method))
    ids = model.ids(tokens)
    given = {"position_ids": positions[None], "attention_mask": torch.ones_like(ids)}
    close(under(model, method)(tokens, last=1), model.logits(ids, 1, **given), 1e-3)


HOOKS = """
import posx

class Hooks(posx.Encoding):
    def embed_tokens(self, x, positions, tokens):
        return 2 * x

    def before_sublayer(self, x, layer, sublayer):
        return 3 * x if (layer, sublayer) == (1, "feed_forward") else x

    def score(self, block):
        assert block.inputs.shape[:2] == block.tokens.shape == (2, 257)
"""


def test_a_method_can_use_the_hooks_outside_attention(saved, tokens, tmp_path):
    model = opened(saved())
    ours = under(model, plug_in(tmp_path, HOOKS))(tokens)
    model.network.model.embed_tokens.weight *= 2
    model.network.model.layers[1].post_attention_layernorm.weight *= 3
    close(ours, model(tokens), 1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "why"),
    [
        ("smollm3", {"no_rope_layers": [1, 0]}, "log-probabilities differ"),
        ("cohere", {}, "log-probabilities differ"),  # its pairs are interleaved
        ("gemma2", {}, "caps its logits"),
        ("gemma3_text", {}, "each kind of layer has a RoPE of its own"),
        ("llama4_text", {}, "layers of the kind chunked_attention"),
        ("gptj", {}, "each layer has its own table"),
    ],
)
def test_methods_are_refused_where_posx_does_not_reproduce_the_model(
    saved, tokens, family, changes, why
):
    model = opened(saved(family, **changes))
    assert model.card.rope
    short = model(tokens[:, :100])
    with pytest.raises(InputError, match=f"{why}.*drop eval.extend"):
        under(model, "yarn")
    model(tokens)
    assert torch.equal(model(tokens[:, :100]), short)  # whatever came before


def test_the_check_passes_in_bf16(saved, tokens):
    folder = saved(initializer_range=0.1)
    exact = under(opened(folder), "yarn")(tokens)
    close(under(opened(folder, torch.bfloat16), "yarn")(tokens), exact, 0.1)
