# Unique copy with learned positions and a random offset, after lacoco-lab/length_generalization
# A string of n symbols takes 2n + 2 tokens. docs/records.md lists how the set-ups differ.
# yaml-language-server: $schema=./posx.schema.json
recipe: 1  # it was tuned on this one
encoding: {name: learned, random_offset: 304, init_std: 0.02}
task: {name: copy, vocab: 150, unique: true, end_token: true}
model: {layers: 2, width: 64, heads: 1, init_std: 0.02}
train:
  length: 102
  length_skew: 2
  steps: 18000
  batch_size: 32
  lr: 0.003
  muon_ratio: 5
  weight_decay: 0
  decay_share: 1
eval:
  # Strings of 51 to 100, then of 101 to 150, in steps of 7
  lengths: [104, 118, 132, 146, 160, 174, 188, 202, 204, 218, 232, 246, 260, 274, 288, 302]
  examples: 512
grid:
  seed: [0, 1, 2]
