# Two-token recall (MQMTAR) at up to 16,384 tokens after training on 64, on 3 seeds
# yaml-language-server: $schema=./posx.schema.json
recipe: 2
encoding:
  name: mix
  fixed_log_scale: 0.24
  parts: [{name: conv, kernel: 8}, {name: shaw, clip: 13, window: 13, layers: [0]}]
task: mqmtar
model: {layers: 2, width: 128, heads: 1, ff_ratio: 1, qk_norm: true}
train:
  min_length: 20
  start_length: 20
  length_skew: 10
  steps: 3000
  batch_size: 24
  lr: 0.03
  muon_ratio: 0.33
  decay_share: 0.6
eval: {lengths: [64, 4096, 16384], examples: 256}
grid:
  seed: [0, 1, 2]
