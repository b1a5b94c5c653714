"""The files that `posx init` writes for a new study."""

from pathlib import Path

from posx.config.load import SCHEMA_FILE, preset_files
from posx.store import files
from posx.store.folders import Results

_MAKEFILE = """\
# `make sweep` uses the GPUs if there are any. CONFIG names another sweep, and ARGS adds flags.
CONFIG ?= sweep.yaml
POSX ?= posx

.PHONY: sweep demo report
sweep:
\t$(POSX) sweep --config "$(CONFIG)" $(ARGS)

demo:
\t$(POSX) sweep --config demo.yaml --out results/demo $(ARGS)

report:
\t$(POSX) report $(ARGS)
"""
_IGNORED = """\
# results.csv holds every score, and `posx report` can rebuild the tables from it.
/results/*
!/results/results.csv
__pycache__/
"""
_PLUGIN = '''\
"""Your own encoding. Try `posx check mine.py`, and then `make sweep CONFIG=mine.yaml`."""

import torch

import posx


class Mine(posx.Encoding):
    """Subtracts strength[head] x distance^power from each score."""

    class Options(posx.Encoding.Options):
        power: float = 0.5

    point = "score"
    relative = True
    learned = True

    def __init__(self, options, sizes):
        super().__init__(options, sizes)
        self.log_strength = torch.nn.Parameter(torch.linspace(0, -3, sizes.heads))

    def score(self, block):
        # block.distance is [B or 1, 1, Q, K], and the result must broadcast to [B, H, Q, K].
        return -self.log_strength.exp()[:, None, None] * block.distance**self.options.power

    # The other hooks:
    #   on the input       embed, embed_tokens, before_sublayer
    #   before the scores  query_key, prepare
    #   on the scores      replace_product, sparse_score, adjust_logits, replace_softmax
    #   on the output      value, adjust_output
    # replace_attention takes the place of attention itself, and advance_state makes it recurrent.
'''
_PLUGIN_SWEEP = """\
# Your own encoding, beside two baselines
# yaml-language-server: $schema=./posx.schema.json
grid:
  seed: [0, 1, 2]
  task: [copy, recall]
  encoding: [../mine.py, rope, alibi]
report: {baseline: alibi}
"""


def init(folder: str | Path = ".") -> dict[str, list[str]]:
    """Write the presets and a Makefile for a new study. Returns the files `written` and `kept`."""
    folder = Path(folder)
    Results(folder / "configs").check_usable()
    contents = {
        folder / "configs" / path.name: path.read_text("utf-8")
        for path in [*preset_files(), SCHEMA_FILE]
    }
    contents |= {folder / "Makefile": _MAKEFILE, folder / ".gitignore": _IGNORED}
    contents |= {folder / "mine.py": _PLUGIN, folder / "configs" / "mine.yaml": _PLUGIN_SWEEP}
    kept = [path for path in contents if path.exists()]
    written = [path for path in contents if path not in kept]
    for path in written:
        files.write_atomically(path, contents[path])
    return {"written": list(map(str, written)), "kept": list(map(str, kept))}
