# sweep.yaml on 10 seeds, with RoPE's test-time extensions and a fine-tune
# yaml-language-server: $schema=../posx.schema.json
x-seeds: &seeds [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
grid:
  - seed: *seeds
    task: [copy, recall]
    encoding: [sinusoidal, learned, shaw, t5, rope, alibi]
    eval.lengths: [[64, 128, 256, 512, 1024, 2048, 4096]]
  - seed: *seeds
    task: [copy, recall]
    encoding: rope
    eval: {lengths: [128, 256, 512], extend: [linear, ntk, yarn, rerope]}
  - seed: *seeds
    task: [copy, recall]
    encoding: rope
    train: {init_from: rope, extend: linear, length: 256, steps: 600, batch_size: 4, lr: 0.01}
    eval.lengths: [[64, 128, 256, 512]]
report: {baseline: rope}
