# The main table's encodings with normalised queries and keys, 1 seed
# yaml-language-server: $schema=./posx.schema.json
recipe: 2
model: {qk_norm: true}
eval: {lengths: [64, 128, 256, 512, 1024]}
grid:
  task: [copy, recall]
  encoding: [sinusoidal, learned, shaw, t5, rope, alibi]
