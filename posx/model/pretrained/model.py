"""A pretrained model behind the call of posx's own: a task's tokens in, and their logits out."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from posx.config.pretrained import ModelCard
from posx.errors import InputError
from posx.model.attention import context
from posx.model.pretrained import files
from posx.model.pretrained.attention import layers_of
from posx.model.pretrained.tokens import TokenizedNeedle, TokenizedText, first_tokens, symbol_tokens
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
        # It counts towards the length, so that 1x is what the model was trained at.
        self.prefix = first_tokens(self.tokenizer)
        self.register_buffer("symbols", None)
        if not isinstance(task, Text | Needle):
            self.symbols = torch.tensor(symbol_tokens(self.tokenizer, task.vocab_size))
            self.network.set_output_embeddings(_head_for(self.network, self.symbols))
        for layer in layers_of(self.network):
            layer.register_forward_hook(_report_progress)

    def in_its_tokens(self, task: Task) -> Task:
        if isinstance(task, Needle):
            return TokenizedNeedle(task, self.tokenizer)
        return TokenizedText(task, self.tokenizer) if isinstance(task, Text) else task

    def forward(self, tokens: Tensor, *, positions: None = None, last: int | None = None) -> Tensor:
        """tokens [B, T] -> logits [B, last, vocab], in float32."""
        ids = self.ids(tokens)
        if self._rope_type() == "dynamic":
            # It keeps the frequencies of the longest input so far, until it sees a short one.
            self.logits(ids[:1, :1], 1)
        return self.logits(ids, last or tokens.shape[1])

    def next_logits(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """[B, 1, vocab] after tokens [B, T], and the cache to give with one more token."""
        if self._rope_type() in ("dynamic", "longrope"):  # whose earlier keys change with length
            return self(tokens, last=1), None
        ids = self.ids(tokens)
        output = self._run(ids if cache is None else ids[:, -1:], 1, cache=cache, use_cache=True)
        return output.logits[:, -1:].float(), output.get("cache")

    def ids(self, tokens: Tensor) -> Tensor:
        """[B, T] -> what transformers' model reads, which starts with the tokenizer's prefix."""
        ids = tokens if self.symbols is None else self.symbols[tokens]
        ids = torch.cat([ids.new_tensor(self.prefix).expand(len(ids), -1), ids], dim=1)
        self.card.check_length(ids.shape[1])
        return ids

    def logits(self, ids: Tensor, last: int, **more: Any) -> Tensor:
        return self._run(ids, last, use_cache=False, **more).logits[:, -last:].float()

    def _run(self, ids: Tensor, last: int, **more: Any) -> Any:
        if "logits_to_keep" in inspect.signature(self.network.forward).parameters:
            more["logits_to_keep"] = last  # all of a long input's would take gigabytes
        with _KeysForEachHead():
            return self.network(input_ids=ids, **more)

    def _rope_type(self) -> Any:
        return getattr(getattr(self.network.base_model, "rotary_emb", None), "rope_type", None)


Model = Transformer | PretrainedModel  # what a run holds


class _KeysForEachHead(TorchFunctionMode):
    """In float32 on CUDA, only the kernel that holds all T x T scores takes grouped heads."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.scaled_dot_product_attention and kwargs.pop("enable_gqa", False):
            q, k, v, *others = args
            shared = q.shape[1] // k.shape[1]
            args = (q, k.repeat_interleave(shared, 1), v.repeat_interleave(shared, 1), *others)
        return func(*args, **kwargs)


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
