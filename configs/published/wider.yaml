# The other encodings on copy and recall, and the six on the other tasks, on 3 seeds
# yaml-language-server: $schema=../posx.schema.json
x-seeds: &seeds [0, 1, 2]
x-six: &six [sinusoidal, learned, shaw, t5, rope, alibi]
x-recent: &recent [coupled, rope_2d, gated_delta, {name: gated_delta, layers: [0]}]
x-pointers: &pointers [pointer, {name: mix, parts: [{name: pointer, layers: [0]}, {name: rope, layers: [1]}]}]
x-repetitive: &repetitive {name: copy, repetitive: true}
eval: {lengths: [64, 128, 256, 512]}
grid:
  # The main table's model, so that these rows can stand beside it.
  - seed: *seeds
    task: [copy, recall]
    encoding:
      - xl
      - binary
      - nape
      - hard_alibi
      - fire
      - fox
      - conv
      - kerple
      - stick_breaking
      - cope
      - pope
      - path
      - {name: rope, fraction: 0.5}
      - {name: rope, proportion: 0.75}
      - {name: rope, window: 8, layers: [0]}
  - seed: *seeds
    task: [copy, recall]
    encoding: learned
    eval.extend: [[clamp, interpolate]]
  - seed: *seeds
    task: [copy, *repetitive, recall]
    encoding: *recent
  - seed: *seeds
    task: [copy, *repetitive, recall]
    encoding: *pointers
  - seed: *seeds
    task: [copy, *repetitive, recall]
    encoding: nope
    model.canon: true
  - seed: *seeds
    task: [*repetitive]
    encoding: [t5, conv]
  # The other tasks need 4 layers, and some need easier options than their defaults.
  - seed: *seeds
    task: [flipflop, {name: zoology, vocab: 256}]
    encoding: *six
    model.layers: 4
    train.length: 32
    eval.lengths: [[32, 64, 128, 256]]
  # Keys of several tokens need larger batches and a lower rate.
  - seed: *seeds
    task: [mqar, {name: mqmtar, queries: 1}]
    encoding: *six
    model.layers: 4
    train: {length: 32, steps: 2000, batch_size: 48, lr: 0.01}
    eval.lengths: [[32, 64, 128, 256]]
  - &algorithmic
    seed: *seeds
    task: [reverse, {name: sort, vocab: 10}, addition, parity]
    encoding: *six
    model.layers: 4
    train.length: 16
    eval.lengths: [[16, 32, 64, 128]]
  - {<<: *algorithmic, encoding: *recent}
  - {<<: *algorithmic, encoding: nope, model.canon: true}
