# Copies strings of 4,096 symbols after training on 32 to 64, on 3 seeds
# A string of n symbols is an example of 2n + 2 tokens.
# yaml-language-server: $schema=./posx.schema.json
encoding: {name: conv, kernel: 10, fixed_log_scale: 0.22}
task: {name: copy, vocab: 32, end_token: true}
model: {layers: 1, width: 64, heads: 1, ff_ratio: 1, qk_norm: true}
train:
  length: 130
  min_length: 66
  start_length: null
  growth_share: 0
  steps: 3000
  batch_size: 24
  lr: 0.06
  muon_ratio: 0.2
  weight_decay: 0
  decay_share: 0.9
eval: {lengths: [130, 1026, 4098, 8194], examples: 256}
grid:
  seed: [0, 1, 2]
