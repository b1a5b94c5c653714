import pytest
import torch

from posx.config.plugins import Plugin
from posx.encodings.base import Encoding
from posx.errors import InputError
from posx.model.pretrained.attention import WithEncoding, own_encoding
from posx.model.pretrained.files import describe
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


def under(model, method, length=LONG):
    return WithEncoding(model, own_encoding(model, LENGTH, ()).extended(method, length))


def scaled(**rope):
    return {"rope_parameters": {"rope_theta": 10000.0, **rope}}


def plug_in(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    return Plugin.read(tmp_path / "mine.py").load(Encoding)


@pytest.fixture
def tokens():
    with torch.no_grad():
        yield torch.randint(600, (2, LONG))


@pytest.mark.parametrize("family", ROPE_FAMILIES)
@pytest.mark.parametrize("rope", [{"rope_type": "linear", "factor": 4.0}, YARN])
def test_linear_and_yarn_match_those_of_transformers(saved, tokens, family, rope):
    model, theirs = opened(saved(family)), opened(saved(family, "scaled", **scaled(**rope)))
    plain, ours = model(tokens, last=9), under(model, rope["rope_type"])(tokens, last=9)
    close(ours, theirs(tokens, last=9), 1e-3)
    assert (ours - plain).abs().max() > 0.1
    assert torch.equal(model(tokens, last=9), plain)


def test_ntk_is_a_larger_base_and_window_is_a_sliding_window(saved, tokens):
    model = opened(saved("mistral", sliding_window=None))
    base = scaled(rope_type="default", rope_theta=10000 * 4 ** (8 / 6))
    rebased = opened(saved("mistral", "ntk", sliding_window=None, **base))
    sliding = opened(saved("mistral", "window", sliding_window=LENGTH))
    close(under(model, "ntk")(tokens), rebased(tokens), 1e-3)
    close(under(model, "window")(tokens), sliding(tokens), 1e-3)


@pytest.mark.parametrize("rope", [{"rope_type": "default"}, LLAMA_3, YARN])
@pytest.mark.parametrize("method", ["rerope", "grouped.py"])
def test_methods_that_move_positions_match_transformers_at_those_positions(
    saved, tokens, tmp_path, method, rope
):
    """With one layer, the last token's logits follow from its own distance to each key."""
    model, order = opened(saved(num_hidden_layers=1, **scaled(**rope))), torch.arange(LONG + 1)
    if method == "rerope":
        positions = order.clamp(min=LONG - LENGTH // 2)
    else:
        method, positions = plug_in(tmp_path, documented("plugins.md", method)), order // 4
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
        ("gemma2", {"head_dim": 8}, "caps its logits"),
        ("llama", scaled(rope_type="dynamic", factor=2.0), "changes with the input's length"),
    ],
)
def test_methods_are_refused_where_posx_does_not_reproduce_the_model(
    saved, tokens, family, changes, why
):
    model = opened(saved(family, **changes))
    short = model(tokens[:, :100])
    with pytest.raises(InputError, match=f"{why}.*drop eval.extend"):
        under(model, "yarn")
    model(tokens)
    assert torch.equal(model(tokens[:, :100]), short)  # whatever came before


def test_the_check_passes_in_bf16(saved, tokens):
    folder = saved(initializer_range=0.1)
    exact = under(opened(folder), "yarn")(tokens)
    close(under(opened(folder, torch.bfloat16), "yarn")(tokens), exact, 0.1)
