# Tiny RoPE runs under the methods of pretrained.yaml, on 5 seeds
# yaml-language-server: $schema=../posx.schema.json
recipe: 2
encoding: rope
eval: {lengths: [1x, 2x, 4x], extend: [linear, ntk, yarn, rerope, window]}
grid:
  seed: [0, 1, 2, 3, 4]
  task: [text, recall]
