"""x-transformers, set up as the same model that posx trains."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from x_transformers import Decoder, TransformerWrapper

from benchmarks.timing import fastest, in_turns
from posx import devices
from posx.training.batches import training_batch

ENCODINGS = ["sinusoidal", "learned", "t5", "rope", "alibi"]  # it has no Shaw


@dataclass(frozen=True)
class Setting:
    flash: bool
    precision: str

    def __str__(self):
        return f"{'flash' if self.flash else 'no flash'}, {self.precision}"


def settings(config, device):
    """Its eager settings. It refuses flash with T5, and emulated bf16 is never the fastest."""
    native = device.type == "cuda"
    if device.type == "cpu":
        native = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return [
        Setting(flash, precision)
        for flash in ([False] if config.encoding.name == "t5" else [True, False])
        for precision in (["float32", "bf16"] if native else ["float32"])
    ]


class Peer:
    def __init__(self, config, device, setting, max_length=64, lr=3e-3):
        name = config.encoding.name
        sizes = config.sizes
        options = config.encoding.options
        extra = {}
        if name == "rope":
            extra = {"rotary_pos_emb": True, "rotary_emb_dim": sizes.head_width, "verbose": False}
        elif name == "alibi":
            extra = {"alibi_pos_bias": True}
        elif name == "t5":
            extra = {
                "rel_pos_bias": True,
                "rel_pos_num_buckets": options.buckets,
                "rel_pos_max_distance": options.max_distance,
            }
        torch.manual_seed(config.seed)
        self.device = device
        self.setting = setting
        self.model = TransformerWrapper(
            num_tokens=config.build_task().vocab_size,
            max_seq_len=max_length,
            use_abs_pos_emb=name in ("learned", "sinusoidal"),
            scaled_sinu_pos_emb=name == "sinusoidal",
            attn_layers=Decoder(
                dim=sizes.width,
                depth=sizes.layers,
                heads=sizes.heads,
                attn_dim_head=sizes.head_width,
                attn_flash=setting.flash,
                ff_mult=config.model.ff_ratio,
                ff_custom_activation=torch.nn.ReLU(),
                ff_no_bias=True,
                **extra,
            ),
        ).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=lr, fused=True)

    def logits(self, batch):
        with devices.autocast(self.setting.precision, self.device):
            return self.model(batch.tokens)[:, -batch.targets.shape[1] :]

    def step(self, batch):
        F.cross_entropy(
            self.logits(batch).flatten(0, 1).float(), batch.targets.flatten()
        ).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()


def fastest_setting(config, device):
    batch = training_batch(config, config.build_task(), config.train.steps - 1).to(device)
    options = settings(config, device)
    steps = {setting: partial(Peer(config, device, setting).step, batch) for setting in options}
    return fastest(in_turns(steps, device, 15), options)


def steps(config, device, first, count):
    """The work of these steps at its fastest setting, on batches that are made beforehand."""
    rival = Peer(config, device, fastest_setting(config, device))
    task = config.build_task()
    batches = [training_batch(config, task, first + step).to(device) for step in range(count)]
    return lambda: [rival.step(batch) for batch in batches]
