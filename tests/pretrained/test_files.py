import json
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from posx import devices
from posx.errors import FileError, InputError
from posx.model.pretrained.files import describe, load
from tests.pretrained.conftest import FAMILIES, LENGTH

pytestmark = pytest.mark.slow


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.fixture
def hub(saved, monkeypatch):
    """A hub with one model, which arrives as the real one's do. Gives the model's cache folder."""
    remote, cached = saved(), Path("snapshots/abc123").resolve()
    cached.mkdir(parents=True)

    def download(name, revision, allow_patterns, **_):
        assert name == "someone/tiny"
        if revision not in (None, "abc123", "refs/pr/1"):
            raise errors.RevisionNotFoundError("404", response=Mock(headers={}))
        for pattern in allow_patterns:
            for path in remote.glob(pattern):
                shutil.copy(path, cached)
        return cached

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return cached


@pytest.mark.parametrize("family", FAMILIES)
def test_a_card_describes_the_model(saved, family):
    folder = saved(family)
    card = describe(folder)
    assert card.parameters == sum(
        t.numel() for t in load_file(folder / "model.safetensors").values()
    )
    assert (card.layers, card.width, card.heads, card.length) == (2, 32, 4, LENGTH)
    assert (card.has_position_table, card.rope) == (family == "gpt2", family != "gpt2")


def test_a_model_is_known_by_its_files_and_not_by_where_they_lie(saved, hub):
    card, folder = describe("someone/tiny"), saved(name="elsewhere")
    (folder / "README.md").write_text("Notes.")
    assert (card.revision, card.label, card.hash) == ("abc123", "tiny", describe(folder).hash)
    others = [saved(name="seed", seed=1), saved(name="config", rms_norm_eps=0.1)]
    assert len({card.hash, *(describe(other).hash for other in others)}) == 3


def test_a_name_can_end_in_a_revision(hub):
    card = describe("someone/tiny@refs/pr/1")
    assert (card.label, card.revision) == ("tiny@refs/pr/1", "abc123")
    assert type(load(card, torch.float32)[0]).__name__ == "LlamaForCausalLM"
    with pytest.raises(InputError, match="a revision that the model lacks"):
        describe("someone/tiny@step7")


@pytest.mark.parametrize("name", [Path("tiny-llama"), "someone/tiny"])
@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_is_refused_by_name(hub, name, alone):
    Path("tiny-llama/adapter_config.json").write_text('{"peft_type": "LORA"}')
    if alone:
        Path("tiny-llama/config.json").unlink()
    with pytest.raises(InputError, match="an adapter such as LoRA"):
        describe(name)


def test_other_weights_in_the_same_folder_are_refused(saved):
    card = describe(saved())
    saved(seed=1)
    with pytest.raises(FileError, match="no longer holds the model"):
        load(card, torch.float32)


def test_a_model_that_cannot_fit_is_not_downloaded(hub, monkeypatch):
    monkeypatch.setattr(devices, "usable_memory", lambda device: 1000)
    with pytest.raises(InputError, match="even in bf16"):
        describe("someone/tiny")
    assert not list(hub.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (errors.GatedRepoError("403", response=Mock(headers={})), "accept its terms"),
        (errors.RepositoryNotFoundError("404", response=Mock(headers={})), "check the name"),
        (errors.LocalEntryNotFoundError("no connection"), "can't be reached"),
    ],
)
def test_what_the_hub_raises_becomes_advice(monkeypatch, error, advice):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=advice):
        describe("someone/tiny")


def test_without_transformers_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"\.\[pretrained\]"):
        describe("someone/tiny")


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"model_type": "bert"}, "not a causal language model"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs"),
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantized"),
        ({"transformers_weights": "adapter_model.bin"}, "never loads a pickle"),
        ({"num_hidden_layers": 3}, "has no weights for model.layers.2"),
    ],
)
def test_a_model_that_posx_cannot_score_is_refused(saved, changes, advice):
    edit_config(folder := saved(), **changes)
    with pytest.raises(InputError, match=advice):
        load(describe(folder), torch.float32)


def test_code_that_comes_with_a_known_model_is_not_run(saved):
    folder, own = saved(), {"AutoConfig": "own.Own", "AutoModelForCausalLM": "own.Own"}
    (folder / "own.py").write_text("raise SystemExit('ran')")
    edit_config(folder, auto_map=own, attn_implementation="someone/kernel")
    assert type(load(describe(folder), torch.float32)[0]).__name__ == "LlamaForCausalLM"


def test_pickled_weights_are_refused(saved):
    weights = saved() / "model.safetensors"
    tensors, pickle = load_file(weights), weights.with_name("pytorch_model.bin")
    torch.save(tensors, pickle)
    weights.unlink()
    with pytest.raises(InputError, match="never loads a pickle"):
        describe(weights.parent)
    save_file(tensors, weights.with_name("model-1.safetensors"))
    index = {"weight_map": dict.fromkeys(tensors, pickle.name)}
    weights.with_name("model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="never loads a pickle"):
        describe(weights.parent)


@pytest.mark.parametrize("lost", ["config.json", "tokenizer*", "model.safetensors"])
def test_a_damaged_folder_is_named(saved, lost):
    for path in (folder := saved("gpt2")).glob(lost):
        path.unlink() if lost == "tokenizer*" else path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(InputError, match="tiny-gpt2"):
        load(describe(folder), torch.float32)
