# Two-token recall (MQMTAR) at 65,536 tokens after training on 64, on 3 seeds
# yaml-language-server: $schema=./posx.schema.json
task: mqmtar
model: {layers: 2, width: 256, heads: 1, ff_ratio: 1, qk_norm: true}
# On a CPU that has no bf16 in hardware, float32 is much faster.
train: {batch_size: 24, muon_ratio: 0.5, length_skew: 10, precision: bf16}
eval: {examples: 256}
x-seeds: &seeds [3, 4, 5]
x-conv: &conv {name: conv, kernel: 8}
x-local: &local {name: shaw, clip: 13, window: 13, fixed_log_scale: 0.24, layers: [0]}
grid:
  # With noise from the start, models learn to match only the first of a key's two tokens.
  - seed: *seeds
    label: first
    encoding:
      name: mix
      parts: [*conv, *local, {name: nope, entmax: 1.5, fixed_log_scale: 0.1, layers: [1]}]
    train: {steps: 1500, lr: 0.015, min_length: 20, start_length: 20, growth_share: 0.5, decay_share: 0.4}
    eval.lengths: [[64]]
  - seed: *seeds
    label: record
    encoding:
      name: mix
      parts: [*conv, *local, {name: nope, entmax: 1.5, fixed_log_scale: 0.2, logit_noise: 0.8, layers: [1]}]
    train: {init_from: first, steps: 2700, lr: 0.012, min_length: 58, start_length: 58, decay_share: 0.8}
    eval.lengths: [[64, 4096, 65536]]
