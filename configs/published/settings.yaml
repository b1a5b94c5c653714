# How far each of the six encodings reaches against its main setting
# yaml-language-server: $schema=../posx.schema.json
x-searched: &searched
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
x-relative: &relative
  - {name: rope, base: 10}
  - {name: rope, base: 100}
  - rope
  - {name: rope, base: 1000000}
  - {name: alibi, slope_scale: 0.25}
  - alibi
  - {name: alibi, slope_scale: 4}
  - {name: alibi, slope_scale: 16}
x-absolute: &absolute
  - {name: sinusoidal, base: 100}
  - sinusoidal
  - {name: sinusoidal, base: 1000000}
  - {name: learned, init_std: 0.01}
  - learned
  - {name: learned, init_std: 1}
eval: {lengths: [64, 128, 256, 512, 1024, 2048]}
grid:
  # These two entries are runs of search.yaml.
  - {seed: [100, 101, 102], task: copy, encoding: *searched}
  - {seed: 100, task: recall, encoding: *searched}
  - {seed: [0, 1, 2], task: copy, encoding: *relative}
  - {seed: 0, task: recall, encoding: *relative}
  - {seed: 0, task: [copy, recall], encoding: *absolute}
