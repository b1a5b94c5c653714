# Parity with no scratchpad at 2,048 tokens after training on 64: one recurrent layer, 3 seeds
# yaml-language-server: $schema=./posx.schema.json
# Every 1 must be the same exact reflection of the memory. So no neighbour changes its key,
# nothing decays, and its step reaches 2.
encoding: {name: gated_delta, kernel: 1, decay: false, beta: clipped}
task: {name: parity, scratchpad: false}
model: {layers: 1, width: 32}
train: {length_skew: 1}
eval: {lengths: [64, 256, 1024, 2048, 8192], examples: 512}
grid:
  seed: [0, 1, 2]
