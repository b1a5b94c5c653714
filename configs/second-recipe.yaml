# The main table's encodings under a second recipe: queries and keys normalised, 1 seed
model: {qk_norm: true}
eval: {lengths: [64, 128, 256, 512, 1024], examples: 256}
grid:
  task: [copy, recall]
  encoding: [sinusoidal, learned, shaw, t5, rope, alibi]
