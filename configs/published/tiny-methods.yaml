# Tiny RoPE runs on recall under the methods of pretrained.yaml, on 5 seeds
# yaml-language-server: $schema=../posx.schema.json
encoding: rope
task: recall
eval:
  lengths: [1x, 2x, 4x]
  examples: 256
  extend: [yarn(factor=4), dynamic(factor=4), rerope, self_extend, jet_long, window(sinks=4)]
grid:
  seed: [0, 1, 2, 3, 4]
