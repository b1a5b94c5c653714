# For a GPU box: training length 256, 5 seeds and 3 learning rates, 210 runs
# Afterwards: posx report --config gpu.yaml --best train.lr
# yaml-language-server: $schema=./posx.schema.json
model: {layers: 2, width: 128, heads: 8}
train: {length: 256, steps: 10000, batch_size: 32}
eval: {lengths: [1x, 2x, 4x, 8x, 16x, 32x, 64x]}
grid:
  seed: [0, 1, 2, 3, 4]
  train.lr: [0.005, 0.01, 0.02]
  task: [copy, recall]
  encoding: [sinusoidal, learned, shaw, t5, rope, alibi, nope]
