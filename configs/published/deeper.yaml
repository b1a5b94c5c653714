# The main table's cells at 4 layers, with the control, on 3 seeds
# yaml-language-server: $schema=../posx.schema.json
model: {layers: 4}
eval: {lengths: [64, 128, 256, 512]}
grid:
  seed: [0, 1, 2]
  task: [copy, recall]
  encoding: [sinusoidal, learned, shaw, t5, rope, alibi, nope]
