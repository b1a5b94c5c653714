recipe: 2
model: {width: 16, heads: 2}
train: {length: 28, steps: 20, batch_size: 2, checkpoint_every: 10, log_every: 5}
eval: {lengths: [40], examples: 8}
grid:
  - {encoding: rope, label: base, eval.extend: [[yarn, rerope, window, ./grouped.py]]}
  - {encoding: rope, train: {init_from: base, extend: linear, length: 36}}
  - {encoding: ./head_gate.py, task: ./first.py}
  - encoding: {name: mix, parts: [{name: gated_delta, layers: [0]}, {name: shaw, clip: 14, layers: [1]}]}
    task: {name: copy, repetitive: true}
  - {encoding: coupled, task: addition, model: {canon: true, gate: true, sink: true}}
