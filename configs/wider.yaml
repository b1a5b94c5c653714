# The other encodings and the extensions on copy and recall, and the six on the other tasks
# yaml-language-server: $schema=./posx.schema.json
eval: {lengths: [64, 128, 256, 512, 1024]}
grid:
  - task: [copy, recall]
    encoding: [rope]
    eval.extend: [[linear, ntk, yarn]]
    seed: [0, 1, 2]
  - task: [copy, recall]
    encoding: [learned]
    eval.extend: [[clamp, interpolate]]
    seed: [0, 1, 2]
  - task: [copy, recall]
    encoding: [xl, binary, nape, hard_alibi, fire, fox, conv, {name: rope, fraction: 0.5}]
    seed: [0, 1, 2]
  # Keys of one token are easier, and 512 of them fill the longest test.
  - task: [reverse, flipflop, mqar, {name: mqar, key_tokens: 1, keys: 512}]
    encoding: [sinusoidal, learned, shaw, t5, rope, alibi]
    seed: [0, 1, 2]
