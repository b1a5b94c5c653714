"""Windows, layers, mixes, subclasses and test-time methods, as users write them."""

import importlib
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import posx
from posx.model.attention import fast_paths
from posx.model.attention.reference import attend_plainly, open_block
from posx.model.build import new_model
from posx.study import load_study
from tests.helpers import SPECS, close, documented, encoding_of, tiny, write_config

SMALL = ("--set", "model={width: 16, heads: 2}", "--set", "train.length=16")


def from_docs(page, name):
    Path(name).write_text(documented(page, name))
    return name


def test_the_docs_replacement_of_the_softmax_passes_the_checks_and_trains(cli):
    cli("check", from_docs("plugins.md", "sigmoid.py"), *SMALL)
    (q, k, v), encoding = torch.randn(3, 1, 2, 2, 8), encoding_of("sigmoid.py")
    weights = torch.sigmoid((q[..., 1:, :] * k).sum(-1) / 8**0.5 - torch.tensor([2.0, 1]).log())
    close(posx.attend(q, k, v, encoding)[:, :, 1], (weights[..., None] * v).sum(2))
    assert posx.train(tiny(encoding="sigmoid.py")).status[0] == "ok"


def test_the_docs_mix_stores_its_plugin_and_is_extended(cli):
    plugin, config = from_docs("plugins.md", "fading.py"), from_docs("encodings.md", "mixed.yaml")
    quick = ("--set", "train.steps=3", "--set", "eval.examples=4", "--lengths", 128)
    rows = cli(
        "sweep", "--config", config, *quick, "--extend", "yarn,rerope", "--tables-only", "--json"
    ).json
    assert {row["label"] for row in rows} == {
        "mix(rope(window=8, layers=[0]), alibi(layers=[1]), fading)"
    }
    losses = {row["variant"]: row["loss"] for row in rows if row["length"] == 128}
    # Within a window of 8, no distance reaches ReRoPE's cap.
    assert losses["yarn"] != losses["plain"] == pytest.approx(losses["rerope"], 1e-5)
    Path(plugin).write_text(Path(plugin).read_text() + "# edited\n")
    assert load_study(config, quick[1:2]).cells[0].name != rows[0]["run"]
    Path(plugin).unlink()
    assert {row["status"] for row in cli("eval", "--all", "--lengths", 70, "--json").json} == {"ok"}
    assert len(cli("show", rows[0]["run"], "--length", 70, "--json").json["files"]) == 3


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mix", "list its parts"),
        (
            {"name": "mix", "parts": ["rope", {"name": "t5", "bucket": 3}]},
            "parts.1.bucket: unknown",
        ),
        ({"name": "mix", "parts": [{"name": "mix", "parts": ["rope"]}]}, "can't hold a mix"),
        ({"name": "mix", "entmax": True, "parts": ["stick_breaking"]}, "replace the softmax"),
        ({"name": "mix", "parts": [{"name": "rope", "randomized": 99}]}, "set this on the mix"),
        ({"name": "mix", "parts": ["pope", "shaw"]}, "can't share layer 0"),
        ({"name": "rope", "layers": [2]}, "0 to 1"),
        ({"name": "learned", "layers": [1]}, "include layer 0"),
        ({"name": "stick_breaking", "entmax": 1.5}, "already replaces"),
        ({"name": "alibi", "base": 5}, "(for alibi)"),
        ("p-RoPE", "proportion: 0.75"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(cli, spec, message):
    assert message in cli("train", "--config", write_config(tiny(encoding=spec)), expect=2).err


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "t5", "max_distance": 128, "buckets": 32}, r"buckets 21\.\.31 stay untrained"),
        ({"name": "mix", "parts": [{"name": "shaw", "clip": 40}]}, r"parts\.0\.clip: distances 28"),
        ({"name": "conv", "kernel": 40}, r"distances 28\.\.39 stay untrained"),
        ({"name": "cope", "positions": 40}, r"counts 29\.\.39 stay untrained"),
        ({"name": "fire", "threshold": 512}, "never passed in training"),
        ({"name": "rope", "layers": [0, 1]}, "all of the model's layers"),
        ({"name": "nope", "layers": [0]}, "does nothing in any layer"),
        ({"name": "learned", "layers": [0]}, "which reach all layers"),
        ({"name": "mix", "parts": ["rope", "nope"]}, "nope does nothing"),
    ],
)
def test_a_row_that_would_not_show_what_its_label_says_is_refused(spec, message):
    with pytest.raises(posx.PosxError, match=message):
        load_study(tiny(encoding=spec))


@pytest.mark.parametrize("option", ["randomized", "random_offset"])
@pytest.mark.parametrize("spec", SPECS, ids=str)
@torch.no_grad()
def test_random_positions_are_refused_exactly_where_they_change_nothing(spec, option):
    model = new_model(load_study(tiny(encoding=spec), {"model.heads": 4}).cells[0])
    for parameter in model.encoding.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    tokens = torch.randint(9, (2, 12))
    ids = 2 * torch.arange(12) if option == "randomized" else 13 + torch.arange(12)
    same = torch.allclose(model(tokens, positions=ids), model(tokens), atol=1e-4)
    with pytest.raises(posx.PosxError, match="changes nothing") if same else nullcontext():
        load_study(tiny(encoding=spec), {f"encoding.{option}": 99})


def test_a_stored_run_with_settings_that_are_now_refused_still_scores(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("posx.study.refuse_misleading", lambda *_: None)
        posx.train(tiny(encoding={"name": "shaw", "clip": 40, "random_offset": 99}))
    rows = posx.evaluate(lengths=50)
    assert set(rows.status) == {"ok"}
    (stored,) = Path("results").glob("runs/*/config.yaml")
    assert load_study(stored).cells[0].name == rows.run[0]


def test_each_layer_keeps_its_own_fast_path_and_a_window_reads_only_its_keys(monkeypatch):
    kernel, pairs = fast_paths.F.scaled_dot_product_attention, []

    def counting(q, k, v, **options):
        pairs.append(0 if options.get("is_causal") else q.shape[2] * k.shape[2])
        return kernel(q, k, v, **options)

    monkeypatch.setattr(fast_paths.F, "scaled_dot_product_attention", counting)
    encoding = encoding_of(
        {"name": "mix", "parts": [{"name": "alibi", "window": 8, "layers": 0}, "rope"]}
    )
    q, k, v = torch.randn(3, 1, 2, 4096, 8)
    with torch.no_grad():
        posx.attend(q, k, v, encoding, 1)
        assert pairs == [0]
        posx.attend(q, k, v, encoding, 0)
    assert sum(pairs) <= 4096 * 80


def test_a_plugin_that_declares_a_common_option_again_is_refused():
    Path("old.py").write_text(
        "import posx\n"
        "class Old(posx.Encoding):\n"
        "    class Options(posx.Encoding.Options):\n"
        "        window: int = 2\n"
    )
    with pytest.raises(posx.PosxError, match="declares `window`"):
        encoding_of("old.py")


BY_CONTENT = (
    "    def score(self, block): return super().score(block) * block.q[..., :1].sigmoid()\n"
)


@pytest.mark.parametrize(
    ("base", "source"),
    [
        ("alibi", f"class E(posx.ALiBi):\n{BY_CONTENT}"),
        ("alibi", f"class Mixin:\n{BY_CONTENT}class E(Mixin, posx.ALiBi): pass"),
        (
            "alibi",
            f"class A(posx.ALiBi):\n{BY_CONTENT}class B(posx.ALiBi): distance_only = True\n"
            "class E(B, A): pass",
        ),
        (
            "shaw",
            "class Mixin:\n"
            "    def score(self, block): return super().score(block) - block.distance / 9\n"
            "class E(Mixin, posx.Shaw): pass",
        ),
        (
            "coupled",
            "class Mixin:\n    def score(self, block): pass\nclass E(Mixin, posx.Coupled): pass",
        ),
    ],
)
@torch.no_grad()
def test_a_claim_holds_only_for_the_code_that_made_it(base, source):
    Path("sub.py").write_text(f"import posx\n{source}\n")
    encoding = encoding_of("sub.py")
    q, k, v = torch.randn(3, 1, 2, 200, 8)
    tokens = torch.randint(9, (1, 200))
    (plan, _) = encoding.plans
    expected = attend_plainly(open_block(q, k, plan, tokens=tokens), v, plan)
    close(posx.attend(q, k, v, encoding, tokens=tokens), expected, 1e-4)
    assert encoding_of(base).plans[0].path != plan.path == "blocks"


@torch.no_grad()
def test_a_method_has_options_beside_the_encodings():
    class Slower(posx.RoPE):
        class Options(posx.Options):
            by: float = 1

        def rates_and_gain(self, device):
            rates, gain = super().rates_and_gain(device)
            return rates / self.options.by, gain

    rope = encoding_of({"name": "rope", "base": 50})
    q, k, v = torch.randn(3, 1, 2, 40, 8)
    slower = rope.extended(Slower, 40, by=4)
    close(posx.attend(q, k, v, slower), posx.attend(q, k, v, rope.extended("linear", 128)))
    with pytest.raises(posx.PosxError, match="bye: unknown option; did you mean 'by'"):
        rope.extended(Slower, 40, bye=4)
    with pytest.raises(posx.PosxError, match="under a method already"):
        slower.extended("yarn", 64)
    with pytest.raises(posx.PosxError, match="yarn does not apply to this ALiBi"):
        encoding_of("alibi").extended("yarn", 64)


def test_a_class_stands_for_its_file_and_one_with_none_gets_advice(monkeypatch):
    Path("my_task.py").write_text("import posx\nclass Mine(posx.Copy): pass\n")
    monkeypatch.syspath_prepend(".")
    task = importlib.import_module("my_task").Mine
    row = posx.train(tiny(encoding={"name": posx.RoPE, "base": 50}, task=task))
    assert (row.label[0], row.task[0]) == ("rope(base=50)", "my_task")
    in_a_cell = type("Idea", (posx.Encoding,), {"__module__": "__main__"})
    with pytest.raises(posx.PosxError, match="%%writefile mine"):
        posx.train(tiny(encoding=in_a_cell))


@pytest.mark.parametrize("spec", ["alibi", {"name": "rope", "layers": 0}, "stick_breaking"])
@torch.no_grad()
def test_the_window_extension_is_a_mask_in_every_layer(spec):
    encoding, (q, k, v) = encoding_of(spec, train_length=10), torch.randn(3, 1, 2, 40, 8)
    for layer in (0, 1):
        ours = posx.attend(q, k, v, encoding.extended("window", 40), layer)[:, :, -1:]
        close(ours, posx.attend(q[:, :, -1:], k[:, :, -10:], v[:, :, -10:], encoding, layer), 1e-4)


def test_the_docs_test_time_method_gives_a_row_of_its_own_with_no_training(cli, swept):
    method, ask = from_docs("plugins.md", "grouped.py"), ("eval", "--all", "--json", "--extend")
    reply = cli(*ask, f"window,./{method}")
    assert "does not apply to alibi" in reply.err
    rows = [row for row in reply.json if row["run"].startswith("rope-copy-s0")]
    (name,) = {row["variant"] for row in rows} - {"plain", "window"}
    loss = {(row["variant"], row["length"]): row["loss"] for row in rows}
    assert loss[name, 28] == loss["plain", 28] and loss[name, 40] != loss["plain", 40]
    assert name.startswith("grouped@") and f"rope + {name}" in (swept / "report.md").read_text()
    Path(method).write_text(Path(method).read_text().replace("// size", "// (size + 1)"))
    assert name not in {row["variant"] for row in cli(*ask, method).json}
    assert len(list(swept.glob("runs/rope-copy-s0-*/extend/*.py"))) == 2


@torch.no_grad()
@pytest.mark.slow
def test_a_method_for_any_encoding_builds_on_the_trained_hooks_in_workers_too():
    class Steeper(posx.Encoding):
        def score(self, block):
            return super().score(block) * block.key_positions.ge(0) * 2

    (q, k, v), t5 = torch.randn(3, 1, 2, 40, 8), encoding_of("t5")
    ours = posx.attend(q, k, v, t5.extended(Steeper, 40))
    t5.table *= 2
    close(ours, posx.attend(q, k, v, t5))
    Path("cold.py").write_text(
        "import posx\nclass Cold(posx.Encoding):\n"
        "    def adjust_logits(self, block, logits): return 3 * logits\n"
    )
    rows = posx.sweep(tiny(encoding={"name": "rope", "layers": 0}), extend="cold.py")
    assert set(rows.status) == {"ok"} and rows.loss.nunique() == 4
