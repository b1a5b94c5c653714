"""posx.extend and posx.export, as a user of transformers meets them."""

import json
import shlex
from copy import deepcopy
from pathlib import Path

import pytest
import torch

import posx
from posx.errors import InputError
from posx.training.scoring import with_method
from tests.helpers import close, documented
from tests.pretrained.conftest import LENGTH, TEXT

pytestmark = pytest.mark.slow
LONG = 2 * LENGTH
MIXING = """
import posx

class Mixing(posx.Encoding):
    def embed_tokens(self, x, positions, tokens):
        return x + x.cumsum(1) / 50

    def before_sublayer(self, x, layer, sublayer):
        return x + x.cumsum(1) / 50

    def score(self, block):
        return (block.tokens[:, None, None, block.keys] % 3).float()
"""
METHODS = ["yarn(factor=4)", "rerope", "self_extend", "jet_long", "window(sinks=4)", "window"]


@pytest.fixture(autouse=True)
def files(isolated):
    Path("grouped.py").write_text(documented("plugins.md", "grouped.py"))
    Path("mixing.py").write_text(MIXING)
    Path("corpus.txt").write_text(TEXT)
    with torch.no_grad():
        yield


def loaded(folder, **overrides):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, **overrides)


def generated(model, ids, **more):
    settings = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    return model.generate(ids, attention_mask=(ids != 0).long(), **settings, **more)[:, -8:]


def by_full_passes(model, ids):
    for _ in range(8):
        best = model(ids, use_cache=False).logits[:, -1:].argmax(-1)
        ids = torch.cat([ids, best], dim=1)
    return ids[:, -8:]


@pytest.mark.parametrize("family", ["qwen2", "gpt_neox"])
@pytest.mark.parametrize("method", [*METHODS, "./grouped.py", "./mixing.py"])
def test_generate_gives_the_tokens_of_full_passes_with_padding_and_beams(saved, family, method):
    model = loaded(saved(family))
    ids = torch.randint(1, 600, (2, 100))
    plain = model(ids).logits
    posx.extend(model, method, LONG)
    assert (model(ids).logits - plain).abs().max() > 0.1
    ids[1, :39] = 0
    alone = [ids[:1], ids[1:, 39:]]
    expected = torch.cat([by_full_passes(model, row) for row in alone])
    assert torch.equal(generated(model, ids), expected)
    assert torch.equal(generated(model, alone[0]), expected[:1])
    beams = torch.cat([generated(model, row, num_beams=3, use_cache=False) for row in alone])
    assert torch.equal(generated(model, ids, num_beams=3), beams)


def test_an_extended_model_is_the_one_that_transformers_scales(saved):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}
    model, theirs = loaded(saved()), loaded("tiny-llama", rope_parameters=rope)
    posx.extend(model, "rerope", LONG)
    posx.extend(model, {"name": "linear"}, LONG)  # which takes its place
    ids = torch.randint(1, 600, (1, 30)).repeat(1, 3)
    expected = generated(theirs, ids)
    assert torch.equal(generated(deepcopy(model), ids), expected)
    assert torch.equal(generated(model, ids, prompt_lookup_num_tokens=3), expected)
    first = model(inputs_embeds=model.get_input_embeddings()(ids[:, :80]))
    rest = model(ids[:, 80:], cache=deepcopy(first.cache))
    close(rest.logits, theirs(ids).logits[:, 80:], 1e-3)


def test_what_would_give_another_result_is_refused(saved):
    plain, model = loaded(saved()), loaded("tiny-llama")
    posx.extend(model, "rerope", LONG)
    other = deepcopy(model)
    posx.extend(other, "rerope(near=3)", LONG)
    ids = torch.randint(1, 600, (1, 20))
    for call, advice in [
        (lambda: model(ids, cache=plain(ids).cache), "before the model was extended"),
        (lambda: model(ids, cache=deepcopy(other(ids).cache)), "other weights or settings"),
        (lambda: plain(ids, cache=model(ids).cache), "belongs to an extended model"),
        (lambda: model(ids, position_ids=torch.arange(20)[None] % 10), "drop position_ids"),
        (lambda: generated(model, ids, cache_implementation="static"), "default cache"),
        (lambda: posx.extend(model, "yarn(factor=[2,4])", LONG), "give one method"),
        (lambda: posx.extend(model, "clamp", LONG), "does not apply"),
        (lambda: posx.extend(model, "yarn", 0), "length"),
        (lambda: posx.extend("tiny-llama", "yarn", LONG), "expected a causal language model"),
    ]:
        with pytest.raises(InputError, match=advice):
            call()


def test_a_method_that_reads_later_tokens_is_refused(saved):
    Path("ahead.py").write_text(MIXING.replace("x.cumsum(1)", "x.roll(-1, 1)"))
    model = loaded(saved())
    with pytest.raises(posx.PosxError, match=r"ahead\.py would give wrong scores"):
        posx.extend(model, "./ahead.py", LONG)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", ["cohere", "gemma2", "gpt2"])
def test_a_model_that_posx_cannot_reproduce_is_left_as_it_was(saved, family):
    model = loaded(saved(family)).train()
    ids = torch.randint(1, 600, (1, 20))
    before = deepcopy(model).eval()(ids).logits
    with pytest.raises(InputError, match="can't reproduce"):
        posx.extend(model, "yarn", LONG)
    assert all(module.training for module in model.modules())
    assert torch.equal(model.eval()(ids).logits, before)


def scored(folder, extend=()):
    task = {"name": "text", "path": "corpus.txt"}
    scoring = {"lengths": "2x", "examples": 2, "extend": list(extend)}
    config = {"model": {"pretrained": str(folder)}, "task": task, "eval": scoring}
    return posx.sweep(config, device="cpu", workers=1, figures=False)


@pytest.mark.parametrize("family", ["qwen3", "gpt_neox"])
def test_the_printed_settings_give_the_logits_that_posx_scores(saved, cli, family):
    folder = saved(family)
    run = posx.load_run(scored(folder).run[0])
    for method in ("yarn", "linear(factor=3)", "ntk(factor=3)", "dynamic(factor=3)", "llama3"):
        settings = json.loads(cli("export", run.name, "--extend", method).out)
        assert settings == posx.export(run.name, extend=method)
        ids = torch.randint(1, 600, (2, LONG))
        ours = with_method(run.model, run.config, method, LONG)(ids)
        close(loaded(folder, **settings)(ids).logits, ours, 1e-3)
    words = shlex.split(cli("export", run.name, "--extend", "yarn(factor=4)", "--to", "vllm").out)
    assert words[::2] == ["--hf-overrides", "--max-model-len"] and words[3] == "256"
    assert json.loads(words[1]) == posx.export(run.name, "yarn(factor=4)")


def test_with_no_method_the_best_that_a_config_can_express_is_exported(saved, cli):
    methods = ["yarn(factor=2)", "linear(factor=2)", "ntk", "rerope"]
    table = scored(saved(), methods)
    bits = table.set_index(["length", "variant"]).bits_per_byte
    best = bits[LONG][methods[:3]].idxmin()
    shown = cli("export", table.run[0])
    assert json.loads(shown.out) == posx.export(table.run[0], best)
    lines = {line.split()[0]: line.split()[1:] for line in shown.err.splitlines()}
    cost = bits[LENGTH]["rerope"] - bits[LENGTH]["plain"]
    assert lines["rerope"] == [f"{bits[LONG]['rerope']:.3f}", f"{cost:.3f}", "no"]
    assert lines["ntk"][1:] == ["not", "scored", "yes"]  # its factor was 1 there


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--extend", "jet_long"], "posx.extend"),
        (["--extend", "./grouped.py"], "posx.extend"),
        (["--extend", "dynamic", "--to", "vllm"], "one base at every length"),
        (["--extend", "yarn(factor=x)"], "factor"),
        (["--to", "vlm"], "did you mean 'vllm'"),
    ],
)
def test_export_refuses_before_it_opens_the_run(cli, words, advice):
    assert advice in cli("export", "absent", *words, expect=2).err


def test_a_scaling_that_a_config_cannot_take_is_refused(saved):
    rope = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    trained = saved(rope_parameters={**rope, "original_max_position_embeddings": 16})
    for folder in (trained, saved("phi3")):
        with pytest.raises(InputError, match=r"posx\.extend"):
            posx.export(scored(folder).run[0], "yarn(factor=4)")
