# sweep.yaml under the first recipe, with the control
# yaml-language-server: $schema=../posx.schema.json
recipe: 1
eval: {lengths: [64, 128, 256, 512, 1024, 2048]}
grid:
  seed: [0, 1, 2]
  task: [copy, recall]
  encoding: [sinusoidal, learned, shaw, t5, rope, alibi, nope]
