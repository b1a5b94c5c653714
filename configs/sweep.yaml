# The main table: six encodings on copy and recall, 3 seeds
# yaml-language-server: $schema=./posx.schema.json
train: {length: 64}
eval: {lengths: [64, 128, 256, 512, 1024, 2048, 4096]}
grid:
  seed: [0, 1, 2]
  task: [copy, recall]
  encoding: [sinusoidal, learned, shaw, t5, rope, alibi]
