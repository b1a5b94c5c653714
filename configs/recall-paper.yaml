# Two-token recall (MQMTAR) in its paper's layout, at 1,000 times the training length, on 3 seeds
# yaml-language-server: $schema=./posx.schema.json
task: {name: mqmtar, layout: paper}
model: {layers: 1, width: 128, heads: 1, ff_ratio: 1, qk_norm: true}
# The questions and the answer add 25 tokens to the paper's lengths of 64, 4,096 and 65,536.
train: {length: 89, batch_size: 18, muon_ratio: 0.5, length_skew: 10}
eval: {examples: 256}
x-seeds: &seeds [3, 4, 5]
# With four queries, each answer comes 13 tokens after its question. Training examples of under
# 48 tokens would have fewer queries.
x-conv: &conv {name: conv, kernel: 14}
grid:
  # The second stage adds noise, as in recall-record.yaml.
  - seed: *seeds
    label: first
    encoding:
      name: mix
      parts: [*conv, {name: nope, entmax: 1.5, fixed_log_scale: 0.14}]
    train: {steps: 1500, lr: 0.015, min_length: 48, start_length: 48, growth_share: 0.5, decay_share: 0.4}
    eval.lengths: [[89]]
  - seed: *seeds
    label: record
    encoding:
      name: mix
      parts: [*conv, {name: nope, entmax: 1.5, fixed_log_scale: 0.28, logit_noise: 1.2}]
    train: {init_from: first, steps: 5000, lr: 0.012, min_length: 85, start_length: 85, decay_share: 0.8}
    eval.lengths: [[89, 4121, 65561]]
