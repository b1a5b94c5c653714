model: {layers: 2, width: 8, heads: 2}
train: {length: 28, steps: 20, batch_size: 4, warmup_steps: 5, log_every: 5}
eval: {lengths: [40], examples: 16}
grid:
  - {encoding: [{name: ./kerple.py, decay: 2}], task: [./first.py]}
  - {encoding: [learned], eval.extend: [[clamp, interpolate]]}
  - {encoding: [rope], task: [recall], eval.extend: [[yarn]], eval.task: [{pairs: 4}]}
  - {encoding: [alibi], task: [flipflop, {name: copy, vocab: 20, unique: true}]}
