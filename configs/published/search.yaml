# The search that chose the defaults which follow the training length, and its checks
# `eval.every` scores on validation examples, and only those decide. docs/results.md has the rule.
# yaml-language-server: $schema=../posx.schema.json
x-candidates: &candidates
  - {name: shaw, clip: 4}
  - {name: shaw, clip: 8}
  - {name: shaw, clip: 12}
  - {name: shaw, clip: 16}
  - {name: shaw, clip: 32}
  - {name: t5, max_distance: 4, buckets: 4}
  - {name: t5, max_distance: 8, buckets: 8}
  - {name: t5, max_distance: 12, buckets: 12}
  - {name: t5, max_distance: 16, buckets: 16}
  - {name: t5, max_distance: 32, buckets: 16}
  - {name: fire, threshold: 4}
  - {name: fire, threshold: 8}
  - {name: fire, threshold: 12}
  - {name: fire, threshold: 16}
  - {name: fire, threshold: 32}
  - {name: cope, positions: 4}
  - {name: cope, positions: 8}
  - {name: cope, positions: 12}
  - {name: cope, positions: 16}
  - {name: cope, positions: 32}
# At half the length: each leading candidate halved and unchanged, and the default of 0.3.0.
x-shorter: &shorter
  - {name: shaw, clip: 2}
  - {name: shaw, clip: 4}
  - {name: shaw, clip: 6}
  - {name: shaw, clip: 12}
  - {name: shaw, clip: 16}
  - {name: t5, max_distance: 6, buckets: 6}
  - {name: t5, max_distance: 12, buckets: 12}
  - {name: t5, max_distance: 16, buckets: 8}
  - {name: cope, positions: 2}
  - {name: cope, positions: 4}
  - {name: cope, positions: 8}
eval: {every: 1200}
grid:
  - {seed: [100, 101, 102], task: copy, encoding: *candidates, eval.lengths: [[2x, 4x]]}
  - {seed: 100, task: recall, encoding: *candidates, eval.lengths: [[4x, 8x]]}
  - {seed: [100, 101], task: copy, encoding: *shorter, train.length: 32, eval.lengths: [[2x, 4x]]}
  - {seed: 100, task: recall, encoding: *shorter, train.length: 32, eval.lengths: [[4x, 8x]]}
  - seed: 100
    task: text
    encoding:
      - {name: shaw, clip: 4}
      - {name: shaw, clip: 12}
      - {name: shaw, clip: 32}
      - {name: t5, max_distance: 12, buckets: 12}
      - {name: t5, max_distance: 32, buckets: 16}
      - {name: cope, positions: 4}
      - {name: cope, positions: 8}
      - {name: cope, positions: 16}
    eval.lengths: [[2x, 4x]]
