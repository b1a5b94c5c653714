# Copy, reverse, addition and parity at 65,536 tokens after training on 64, on 3 seeds
# yaml-language-server: $schema=./posx.schema.json
model: {layers: 1, width: 32}
train: {decay_share: 0.6}
x-runs: &runs
  task: [{name: copy, repetitive: true}, reverse, addition, parity]
  seed: [0, 1, 2]
grid:
  # The first two entries score the same runs.
  - <<: *runs
    encoding: coupled
    eval: {lengths: [1048576], examples: 8}
  - <<: *runs
    encoding: coupled
    eval: {lengths: [64, 256, 1024, 4096, 65536], examples: 128}
  # Without the band the cost is quadratic, so these tests are shorter.
  - <<: *runs
    encoding: {name: coupled, band: false}
    eval: {lengths: [64, 256, 1024, 4096], examples: 32}
