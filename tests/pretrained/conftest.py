"""Tiny random models of each family, saved as transformers saves them. Nothing is downloaded."""

import argparse
from functools import cache
from pathlib import Path

import pytest
import torch

TEXT = Path(argparse.__file__).read_text()
LENGTH = 64
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LENGTH,
    "initializer_range": 0.3,  # so that positions matter
}
_GROUPED = {**_SIZES, "num_key_value_heads": 2}
FAMILIES = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 24},
    "qwen2": {**_GROUPED, "use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": {**_GROUPED, "head_dim": 16},
    "gpt_neox": {**_SIZES, "rotary_pct": 0.5},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": LENGTH},
}
ROPE_FAMILIES = [family for family in FAMILIES if family != "gpt2"]
_OTHERS = {
    "falcon": _SIZES,
    "gemma2": {**_GROUPED, "head_dim": 8, "attn_logit_softcapping": 1.0},
    "gemma3_text": {**_GROUPED, "head_dim": 8, "sliding_window_pattern": 2},
    "gptj": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "rotary_dim": 4},
    "llama4_text": {**_GROUPED, "head_dim": 8, "intermediate_size_mlp": 48},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 4, "max_seq_len": LENGTH},
    "xglm": {**_SIZES, "ffn_dim": 48},
}


@cache
def tokenizer(bos):
    import tokenizers as t
    from transformers import PreTrainedTokenizerFast

    made = t.Tokenizer(t.models.BPE())
    made.pre_tokenizer = t.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = t.decoders.ByteLevel()
    letters = t.pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<s>"], "initial_alphabet": letters, "show_progress": False}
    made.train_from_iterator([TEXT], t.trainers.BpeTrainer(vocab_size=600, **options))
    made.post_processor = (
        t.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        if bos
        else t.processors.ByteLevel(trim_offsets=True)
    )
    return PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<s>")


@pytest.fixture
def saved():
    """Saves a model in ./NAME, and returns that folder. The Llama's tokenizer adds a BOS."""
    import transformers

    def save(family="llama", name=None, seed=0, **changes):
        sizes = {**(FAMILIES | _OTHERS).get(family, _GROUPED), "vocab_size": 608, **changes}
        marks = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
        config = transformers.AutoConfig.for_model(family, **sizes, **marks)
        torch.manual_seed(seed)
        folder = Path(name or f"tiny-{family}").resolve()
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer(bos=family == "llama").save_pretrained(folder)
        return folder

    return save
