recipe: 2
model: {layers: 2, width: 8, heads: 2}
train: {length: 28, steps: 20, batch_size: 4, warmup_steps: 5, log_every: 5}
eval: {lengths: [40], examples: 16}
grid:
  - {seed: [0, 1], label: base, encoding: rope, eval.extend: [[yarn, rerope, window, ./grouped.py]]}
  - {encoding: rope, train: {init_from: base, extend: linear, length: 36, steps: 10}}
  - {encoding: {name: mix, parts: [{name: rope, layers: [0]}, {name: ./fading.py, decay: 2}]}}
  - {encoding: alibi, task: {name: text, path: corpus.txt, scored: 8}}
  - {encoding: t5, task: ./first.py}
