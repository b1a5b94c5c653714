"""A pretrained model behind the call of posx's own: a task's tokens in, and their logits out."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from posx.config.pretrained import ModelCard
from posx.errors import InputError
from posx.model.attention import context
from posx.model.pretrained import files
from posx.model.pretrained.tokens import TokenizedNeedle, TokenizedText, symbol_tokens
from posx.model.transformer import Transformer
from posx.tasks.base import Task
from posx.tasks.needle import Needle
from posx.tasks.text import Text


class PretrainedModel(nn.Module):
    """Runs transformers' model as it is. For a task of symbols, it chooses among those only."""

    symbols: Tensor | None  # the model's token for each of the task's

    def __init__(self, card: ModelCard, task: Task, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.card = card
        self.network, self.tokenizer = files.load(card, dtype)
        bos = self.tokenizer.bos_token_id
        # It counts towards the length, so that 1x is what the model was trained at.
        self.prefix = [bos] if self.tokenizer("a")["input_ids"][:1] == [bos] else []
        self.register_buffer("symbols", None)
        if not isinstance(task, Text | Needle):
            self.symbols = torch.tensor(symbol_tokens(self.tokenizer, task.vocab_size))
            self.network.set_output_embeddings(_head_for(self.network, self.symbols))
        from transformers.modeling_layers import GradientCheckpointingLayer as Layer

        self.layers = [module for module in self.network.modules() if isinstance(module, Layer)]
        for layer in self.layers:
            layer.register_forward_hook(_report_progress)

    def in_its_tokens(self, task: Task) -> Task:
        if isinstance(task, Needle):
            return TokenizedNeedle(task, self.tokenizer)
        return TokenizedText(task, self.tokenizer) if isinstance(task, Text) else task

    def forward(self, tokens: Tensor, *, positions: None = None, last: int | None = None) -> Tensor:
        """tokens [B, T] -> logits [B, last, vocab], in float32."""
        ids = self.ids(tokens)
        rotary = getattr(self.network.base_model, "rotary_emb", None)
        if getattr(rotary, "rope_type", None) == "dynamic":
            # It keeps the frequencies of the longest input so far, until it sees a short one.
            self.logits(ids[:1, :1], 1)
        return self.logits(ids, last or tokens.shape[1])

    def ids(self, tokens: Tensor) -> Tensor:
        """[B, T] -> what transformers' model reads, [B, T] or with a BOS [B, T + 1]."""
        ids = tokens if self.symbols is None else self.symbols[tokens]
        ids = torch.cat([ids.new_tensor(self.prefix).expand(len(ids), -1), ids], dim=1)
        self.card.check_length(ids.shape[1])
        return ids

    def logits(self, ids: Tensor, last: int, **more: Any) -> Tensor:
        if "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            more["logits_to_keep"] = last  # all of a long input's would take gigabytes
        return self.network(input_ids=ids, use_cache=False, **more).logits[:, -last:].float()


Model = Transformer | PretrainedModel  # what a run holds


def _head_for(network: Any, ids: Tensor) -> nn.Linear:
    whole = network.get_output_embeddings()
    if not isinstance(whole, nn.Linear):
        raise InputError("this model's output layer is not linear, so score it on `task: text`")
    head = nn.Linear(whole.in_features, len(ids), whole.bias is not None, device="meta")
    for name, parameter in whole.named_parameters():
        setattr(head, name, nn.Parameter(parameter[ids]))
    return head


def _report_progress(layer: nn.Module, inputs: Any, output: Any) -> None:
    hidden = output if isinstance(output, Tensor) else output[0]
    context.current().on_block(hidden.shape[1] ** 2 // 2)
