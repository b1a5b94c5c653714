import errno
import json
import os
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import posx
from posx import devices
from posx.encodings.methods import built_in_methods
from posx.errors import PosxWarning
from posx.model.build import new_model
from posx.study import load_study
from posx.training.batches import held_out_batch, training_batch
from posx.training.optimizer import _NEWTON_SCHULZ, orthogonalize
from posx.training.trainer import Trainer
from tests.helpers import SPECS, close, interrupt_at, python, tiny, weights, write_config

CPU = torch.device("cpu")


def config_of(**changes):
    return load_study(tiny(**changes)).cells[0]


def test_a_real_run_beats_chance_by_a_wide_margin(device):
    config = {"encoding": "alibi", "train": {"length": 24, "steps": 600}, "eval": {"examples": 64}}
    posx.train(config, device=device)
    short, long = posx.evaluate(lengths="2x", device=device).itertuples()
    assert short.chance == 1 / 64
    assert short.token_accuracy > 0.95 and short.exact_match > 0.6
    assert long.length == 48 and long.token_accuracy > 0.6


@pytest.mark.parametrize("name", ["t5", "shaw", "learned"])
def test_two_threads_give_the_same_weights_each_time(name):
    config = {
        "encoding": name,
        "train": {"length": 128, "min_length": 128, "steps": 3, "batch_size": 4},
    }
    for out in "abc":
        posx.train(config, {"eval.examples": 1}, out=out, threads=2, device="cpu")
    assert weights("a") == weights("b") == weights("c") != {}


def test_encodings_share_their_backbone_and_batches_and_seeds_do_not():
    first, other_seed = config_of(encoding="nope"), config_of(encoding="nope", seed=1)
    backbone, batch = new_model(first).state_dict(), training_batch(first, first.build_task(), 3)
    for name in SPECS:
        options = name if isinstance(name, dict) else {"name": name}
        reads_ids = options["name"] in ("sinusoidal", "learned")
        config = config_of(encoding={**options, "random_offset": 99 if reads_ids else None})
        state = new_model(config).state_dict()
        assert all(torch.equal(state[key], value) for key, value in backbone.items())
        assert torch.equal(training_batch(config, config.build_task(), 3).tokens, batch.tokens)
    assert not torch.equal(new_model(other_seed).head.weight, backbone["head.weight"])
    assert not torch.equal(training_batch(other_seed, first.build_task(), 3).tokens, batch.tokens)


def test_init_std_sets_the_backbone_and_leaves_the_norms_and_the_encoding():
    usual, small = (
        new_model(config_of(encoding="learned", model={"init_std": std})) for std in (None, 0.02)
    )
    for name, weight in small.state_dict().items():
        if name.startswith("encoding.") or "norm" in name:
            assert torch.equal(weight, usual.state_dict()[name])
        else:
            assert weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert torch.equal(small.head.weight, small.embedding.weight)


def test_a_fixed_log_scale_stays_through_training_and_follows_its_formula():
    run = posx.load_run(posx.train(tiny(encoding={"name": "nope", "fixed_log_scale": 0.3})).path[0])
    q, k, v = torch.randn(3, 1, 2, 50, 8)
    gain = 0.3 * torch.arange(2, 52).log()[:, None]
    expected = torch.nn.functional.scaled_dot_product_attention(q * gain, k, v, is_causal=True)
    close(posx.attend(q, k, v, run.model.encoding, layer=1), expected)


NOISY = {"name": "nope", "logit_noise": 0.5, "layers": [1]}


@pytest.mark.parametrize(
    ("spec", "deviation"),
    [
        (NOISY, 0.5),
        ({"name": "mix", "parts": ["nope", NOISY]}, 0.5),
        ({"name": "mix", "layers": [1], "logit_noise": 1.2, "parts": [NOISY]}, 1.3),
    ],
)
def test_logit_noise_has_its_deviation_and_only_in_training(spec, deviation):
    encoding = posx.build_encoding(spec, 2, 1, 2, 32).train()
    zeros, one_hot = torch.zeros(20_000, 1, 2, 2), torch.eye(2).expand(20_000, 1, 2, 2)

    def gaps(layer):
        """Between the second query's two logits."""
        return posx.attend(zeros, zeros, one_hot, encoding, layer)[:, 0, 1].log().diff()

    assert gaps(1).std() == pytest.approx(deviation * 2**0.5, rel=0.03)
    assert not gaps(0).any()
    with torch.no_grad():
        assert not gaps(1).any()
    encoding.eval()
    assert not gaps(1).any()


def test_logit_noise_follows_the_seed_across_a_stop_and_never_reaches_a_score(cli, monkeypatch):
    train = ("train", "--config", write_config(tiny(encoding=NOISY)))
    cli(*train, "--out", "whole")
    cli(*train, "--out", "quiet", "--set", "encoding={name: nope}")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 3)
        cli(*train, expect=130)
    cli(*train)
    assert weights("results") == weights("whole")

    noisy, quiet = (posx.load_run(*weights(out), out=out) for out in ("results", "quiet"))
    assert not torch.equal(noisy.model.head.weight, quiet.model.head.weight)
    quiet.model.load_state_dict(noisy.model.state_dict())
    row = cli("eval", "--lengths", 40, "--json").json[-1]
    batch = held_out_batch(quiet.config, quiet.config.build_task(), 40, ("test", 0), 8)
    logits = quiet.model(batch.tokens, last=batch.targets.shape[1])
    loss = torch.nn.functional.cross_entropy(logits.mT, batch.targets)
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_training_mixes_lengths_and_never_passes_its_own():
    config = config_of(steps=3000)
    batches = [training_batch(config, config.build_task(), step) for step in range(3000)]
    lengths = {batch.tokens.shape[1] for batch in batches}
    assert set(range(8, 29)) <= lengths <= set(range(4, 29))
    assert all(batch.positions is None and batch.tokens.numel() <= 2 * 28 for batch in batches)


@pytest.mark.parametrize("option", ["random_offset", "randomized"])
def test_position_options_cover_their_range(option):
    config = config_of(encoding={"name": "learned", option: 50})
    task = config.build_task()
    batches = [training_batch(config, task, step).positions for step in range(300)]
    assert {int(position) for batch in batches for position in batch.flatten()} == set(range(50))
    gaps = torch.cat([batch.diff().flatten() for batch in batches])
    assert gaps.min() == 1 and (gaps.max() > 1) == (option == "randomized")
    in_scoring = held_out_batch(config, task, 40, ("test", 0), 2).positions
    assert (in_scoring is not None) == (option == "randomized")
    assert len(new_model(config).encoding.table) == 50


def test_orthogonalize_is_near_the_polar_factor():
    x = torch.randn(3, 32, 64)
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize(x) - u @ vh, ord=2).max() < 0.3


def test_muon_matches_a_loop_over_singular_values():
    trainer = Trainer(config_of(train={**tiny()["train"], "clip": 0}), CPU, "float32")
    matrix = trainer.model.layers[1].up.weight  # 32 x 16
    expected, momentum = matrix.detach().clone(), 0
    for _ in range(3):
        matrix.grad = torch.randn_like(matrix)
        momentum = 0.9 * momentum + matrix.grad
        u, s, vh = torch.linalg.svd(matrix.grad + 0.9 * momentum, full_matrices=False)
        s = s / s.norm()
        for a, b, c in _NEWTON_SCHULZ:
            s = a * s + b * s**3 + c * s**5
        expected = (1 - 0.01 * 0.1) * expected - 0.01 * 2**0.5 * (u * s) @ vh
        trainer.optimizer.step(0.01)
    close(matrix, expected)


def test_adamw_matches_torchs():
    settings = {"optimizer": "adamw", "weight_decay": 0.1, "clip": 0.5}
    config = config_of(train={**tiny()["train"], **settings})
    ours, model = Trainer(config, CPU, "float32"), new_model(config)
    groups = [
        {"params": [p], "weight_decay": 0.1 * (name.startswith("layers") and p.ndim == 2)}
        for name, p in model.named_parameters()
    ]
    theirs = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.99))
    for _ in range(3):
        for mine, other in zip(ours.model.parameters(), model.parameters(), strict=True):
            other.grad = torch.randn_like(other)
            mine.grad = other.grad.clone()
        ours.optimizer.step(0.01)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        theirs.step()
    for mine, other in zip(ours.model.parameters(), model.parameters(), strict=True):
        close(mine, other)


def test_resuming_in_a_new_process_gives_the_same_weights_and_curve():
    config = write_config(tiny(encoding="t5", train={**tiny()["train"], "log_every": 2}))
    posx.train(config, out="whole", threads=2, device="cpu")
    python(
        "import signal, sys, posx.cli, posx.training.trainer as t\n"
        "advance = t.Trainer.advance\n"
        "t.Trainer.advance = lambda s: (advance(s), s.step == 3 and signal.raise_signal(2))\n"
        "assert posx.cli.run(sys.argv[1:]) == 130",
        *("train", "--config", config, "--threads", 2, "--device", "cpu"),
    )
    assert weights("results") == {}
    run = Path(posx.train(config, threads=1, device="cpu").path[0])
    assert weights("results") == weights("whole")
    assert json.loads((run / "run.json").read_text())["provenance"]["threads"] == 2
    curve = (run / "curve.jsonl").read_text()
    assert curve == (Path("whole/runs") / run.name / "curve.jsonl").read_text()
    assert [json.loads(line)["step"] for line in curve.splitlines()] == [2, 4, 6]


def test_a_full_disk_names_the_file_and_keeps_the_last_checkpoint(cli, monkeypatch):
    config, fsync, saves = write_config(tiny(steps=30)), os.fsync, []

    def fill_up(descriptor):
        saves.extend(Path("results").glob("runs/*/.checkpoint*"))
        if len(saves) == 2:
            saves.append(None)
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill_up)
        assert (
            "checkpoint.safetensors: No space left"
            in cli("train", "--config", config, expect=1).err
        )
    assert not list(Path("results").rglob("*.tmp"))
    assert "resuming from step 10" in cli("train", "--config", config).err


def test_a_divergence_is_named_and_not_repeated(cli):
    arguments = ("train", "--config", write_config(tiny(steps=60)), "--set", "train.lr=1e30")
    assert "lower train.lr" in cli(*arguments, expect=1).err
    before = {path: path.stat().st_mtime_ns for path in Path("results").glob("runs/*/run.json")}
    assert "lower train.lr" in cli(*arguments, expect=1).err
    assert before == {path: path.stat().st_mtime_ns for path in before}
    rows = cli("report", "--json", "--tables-only").json
    assert {(row["status"], row["exact_match"], row["solved"]) for row in rows} == {
        ("diverged", None, False)
    }


class OnOneDevice(TorchDispatchMode):
    """A CPU tensor beside a meta one passes silently in matmul, embedding and gather."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.ndim]
        assert len({x.device for x in tensors}) <= 1, operation
        if operation is torch.ops.aten._fused_adamw_.tensor_lr:  # which has no meta kernel
            assert kwargs["lr"].is_cpu
            operation, kwargs = torch.ops.aten._fused_adamw_.default, {**kwargs, "lr": 0.0}
        return operation(*args, **(kwargs or {}))


def test_the_device_guard_catches_what_meta_lets_through():
    with OnOneDevice(), pytest.raises(AssertionError):
        torch.ones(2, 2) @ torch.ones(2, 2, device="meta")


@pytest.mark.parametrize("spec", [*SPECS, {"name": "learned", "randomized": 99, "log_scale": True}])
def test_a_step_keeps_to_its_device_and_never_reads_from_it(spec):
    # A meta tensor has no values, so anything that would make the host wait for a GPU raises.
    meta = torch.device("meta")
    trainer = Trainer(config_of(encoding=spec), meta, "float32")
    tokens, encoding = torch.zeros(1, 70, dtype=torch.long, device=meta), trainer.model.encoding
    with OnOneDevice():
        trainer.advance()
        methods = built_in_methods(type(encoding), encoding.options, 2)
        for variant in [encoding, *(encoding.extended(how, 70) for how in methods)]:
            trainer.model.encoding = variant
            with torch.no_grad():
                assert trainer.model(tokens, last=30, block_size=16).shape == (1, 30, 68)


@pytest.mark.parametrize("name", ["rope", "t5", "shaw", "fox"])
def test_bf16_trains_with_masks_of_the_queries_type(name, device, monkeypatch):
    attention = torch.nn.functional.scaled_dot_product_attention

    def checked(q, k, v, attn_mask=None, **options):
        assert attn_mask is None or (attn_mask.dtype == q.dtype and attn_mask.ndim == 4)
        return attention(q, k, v, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", checked)
    (row,) = posx.train(
        tiny(encoding=name), {"train.precision": "bf16"}, device=device
    ).itertuples()
    assert (row.status, row.precision) == ("ok", "bf16")


def test_a_gpu_box_with_a_cpu_build_gets_a_word(monkeypatch, tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: a mock'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.warns(PosxWarning, match="has a GPU.*CPU build"):
        assert devices.choose_device("auto") == CPU
