# Copies 2,048 tokens after training on 64: one wide head over a convolution, 3 seeds
# For one seed: posx train --config record.yaml --set seed=1
# yaml-language-server: $schema=./posx.schema.json
recipe: 1  # it was tuned on this one
encoding: {name: conv, fixed_log_scale: 0.22}
task: {name: copy, vocab: 64}
model: {layers: 1, width: 64, heads: 1, ff_ratio: 1, qk_norm: true}
train:
  length: 64
  min_length: 48
  growth_share: 0
  steps: 6000
  batch_size: 48
  lr: 0.06
  muon_ratio: 0.2
  weight_decay: 0
  decay_share: 0.9
eval: {lengths: [64, 128, 256, 512, 1024, 2048, 4096, 8192], examples: 512}
grid:
  seed: [1, 2, 3]
